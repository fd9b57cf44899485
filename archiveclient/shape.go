package archiveclient

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

// Relays fail, answer with nothing, or read only the start of a list, when a filter
// is too broad or a list is longer than an unstated limit. A page is therefore
// evidence only if the archive is known to support filters of its shape. A probe
// finds that out: a filter of the same shape that matches a known event, the canary.

const (
	// ShortList is a length up to which no relay is known to truncate a list.
	ShortList = 10
	// firstUnassignedKind begins the kinds that pad a probe.
	firstUnassignedKind = 40_000
)

// The lists of a filter.
const (
	listIDs = iota
	listAuthors
	listKinds
	listTags
	listCount
)

// shape is the length of each list of a filter. All tag values count as one list.
type shape [listCount]int

func getShape(f *nostr.Filter) shape {
	s := shape{len(f.IDs), len(f.Authors), len(f.Kinds)}
	for _, tag := range f.Tags {
		s[listTags] += len(tag.Values)
	}
	return s
}

// minimize returns the shape with one value in each list that it has.
func (s shape) minimize() shape {
	for list := range s {
		s[list] = min(s[list], 1)
	}
	return s
}

func (s shape) hasLongList() bool { return slices.Max(s[:]) > ShortList }

// listTooLongError says that the archive does not support the length of one list.
type listTooLongError struct{ list, length int }

func (e listTooLongError) Error() string {
	return fmt.Sprintf("the archive does not support a filter list of %d values", e.length)
}

func isListTooLong(err error) bool { return errors.As(err, new(listTooLongError)) }

// errUnconfirmed says that a page is the archive's answer, but no evidence for other filters.
var errUnconfirmed = errors.New("the archive is not known to support the shape of the filter")

// filterSupport is what is known of the shapes that an archive supports.
type filterSupport struct {
	probeLock *budget.Budget // one probe at a time

	mu                   sync.Mutex
	supported            map[shape]bool // by minimal shape; false if a probe failed
	longest              shape          // supported lengths
	tooLong              shape          // lengths that failed; 0 if none has
	failuresExpire       int64
	canary, taggedCanary *nostr.Event
}

// getStatus reports whether the shape is known to be supported. With known, a nil error means that it is.
func (s *filterSupport) getStatus(requested shape, now int64) (known bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failuresExpire != 0 && now >= s.failuresExpire {
		s.supported, s.tooLong, s.failuresExpire = map[shape]bool{}, shape{}, 0
	}
	supported, known := s.supported[requested.minimize()]
	if known && !supported {
		return true, errUnconfirmed
	}
	for list, length := range requested {
		if s.tooLong[list] != 0 && length >= s.tooLong[list] {
			return true, listTooLongError{list, length}
		}
		known = known && length <= s.longest[list]
	}
	return known, nil
}

// recordSuccess records that a filter returned events, and so that its lists are supported up to maxLength.
func (s *filterSupport) recordSuccess(requested shape, maxLength int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.supported[requested.minimize()] = true
	for list, length := range requested {
		s.longest[list] = max(s.longest[list], min(length, maxLength))
	}
}

// recordFailure records an unsupported shape: one list's length, or with list < 0 its minimal form.
func (s *filterSupport) recordFailure(requested shape, list int, expires int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failuresExpire = expires; list < 0 {
		s.supported[requested.minimize()] = false
	} else {
		s.tooLong[list] = requested[list]
	}
}

// OfferCanaries takes verified events that the archive serves to anonymous readers.
func (a *Archive) OfferCanaries(events []*nostr.Event) { a.support.offerCanaries(events, false) }

func (s *filterSupport) offerCanaries(events []*nostr.Event, replace bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if replace {
		s.canary, s.taggedCanary = nil, nil
	}
	for _, e := range events {
		if s.taggedCanary != nil {
			return
		}
		if _, hasTag := findPortableTag(e); hasTag && !e.Kind.Ephemeral() {
			s.canary, s.taggedCanary = e, e
		} else if s.canary == nil && !e.Kind.Ephemeral() {
			s.canary = e
		}
	}
}

func (s *filterSupport) getCanary(requested shape) (canary *nostr.Event, isArchiveEmpty bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if requested[listTags] > 0 {
		return s.taggedCanary, s.canary == nil
	}
	return s.canary, s.canary == nil
}

func findPortableTag(e *nostr.Event) (nostr.TagValues, bool) {
	for name, value := range e.Tags() {
		if isIndexedTag(name) && !isUnportableValue(name, value) {
			return nostr.TagValues{Name: name, Values: []string{value}}, true
		}
	}
	return nostr.TagValues{}, false
}

// buildProbe returns a filter of that shape that matches the canary. The padding
// of ids, authors and tag values sorts before the canary's value, to detect truncation.
func buildProbe(requested shape, canary *nostr.Event) nostr.Filter {
	probe := nostr.All()
	probe.Since, probe.Until, probe.Limit = canary.CreatedAt, canary.CreatedAt, sampleLimit
	makeHash := func(i int) (hash [32]byte) {
		binary.BigEndian.PutUint32(hash[28:], uint32(i))
		return hash
	}
	probe.IDs = padList(canary.ID, requested[listIDs], func(i int) nostr.ID { return makeHash(i) })
	probe.Authors = padList(canary.PubKey, requested[listAuthors], func(i int) nostr.PubKey { return makeHash(i) })
	probe.Kinds = padList(canary.Kind, requested[listKinds], func(i int) nostr.Kind { return nostr.Kind(firstUnassignedKind + i) })
	if tag, _ := findPortableTag(canary); requested[listTags] > 0 {
		tag.Values = padList(tag.Values[0], requested[listTags], func(i int) string { return nostr.ID(makeHash(i)).String() })
		probe.Tags = []nostr.TagValues{tag}
	}
	probe.Normalize()
	return probe
}

func padList[T any](value T, length int, makePadding func(int) T) (list []T) {
	for i := 1; i < length; i++ {
		list = append(list, makePadding(i))
	}
	if length > 0 {
		list = append(list, value)
	}
	return list
}

// confirmShape returns nil if the archive supports the shape, probing if that is not known.
func (a *Archive) confirmShape(ctx context.Context, requested shape) error {
	s, env := &a.support, a.cfg.Environment
	if known, err := s.getStatus(requested, env.Now()); known {
		return err
	}
	if err := s.probeLock.Reserve(ctx, 1); err != nil {
		return err
	}
	defer s.probeLock.Release(1)
	if known, err := s.getStatus(requested, env.Now()); known {
		return err
	}
	if passed, err := a.probeShape(ctx, requested); passed || err != nil {
		return err
	}
	// The canary may have been deleted since it was seen.
	sample, err := a.FetchSample(ctx)
	if err != nil {
		return err
	}
	s.offerCanaries(sample.Events, true)
	if passed, err := a.probeShape(ctx, requested); passed || err != nil {
		return err
	}
	return a.findUnsupportedPart(ctx, requested)
}

// findUnsupportedPart finds out why the probe of a shape failed: its minimal form, or one list.
func (a *Archive) findUnsupportedPart(ctx context.Context, requested shape) error {
	env := a.cfg.Environment
	for list := -1; list < listCount; list++ {
		part := requested.minimize()
		if list >= 0 {
			part[list] = requested[list]
		}
		if known, _ := a.support.getStatus(part, env.Now()); known {
			continue
		}
		if passed, err := a.probeShape(ctx, part); err != nil {
			return err
		} else if !passed {
			a.support.recordFailure(requested, list, env.Now()+int64(a.cfg.ObservationTTL))
			break
		}
	}
	if _, err := a.support.getStatus(requested, env.Now()); err != nil {
		return err
	}
	return errUnconfirmed
}

func (a *Archive) probeShape(ctx context.Context, requested shape) (passed bool, err error) {
	canary, isArchiveEmpty := a.support.getCanary(requested)
	if canary == nil { // no probe is possible, so only an empty archive or a short list is trusted
		if isArchiveEmpty || requested[listTags] <= ShortList {
			return true, nil
		}
		return false, errUnconfirmed
	}
	page, err := a.Fetch(ctx, buildProbe(requested, canary))
	if IsPermanent(err) || errors.Is(err, ErrQueryFailed) || errors.Is(err, ErrTooLarge) {
		return false, nil
	}
	if page.Sent > 0 {
		a.support.recordSuccess(requested, slices.Max(requested[:]))
	}
	return page.Sent > 0, err
}
