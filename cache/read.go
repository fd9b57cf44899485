package cache

import (
	"context"
	"iter"
	"math"

	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
)

// eachBatchLength is how many events Each finds between yields.
const eachBatchLength = 1024

// View selects the events that one reader may see. A nil *View selects all.
type View struct {
	// Events of Private kinds are visible only if one of Keys is the author or a p recipient.
	Private nostr.KindSet
	Keys    []nostr.PubKey
	// Archives, unless it is 0, selects only events that one of them served.
	Archives ArchiveSet
}

func getLimit(f *nostr.Filter) int {
	if f.Limit < 0 {
		return math.MaxInt - 1
	}
	return min(f.Limit, math.MaxInt-1)
}

// Query appends at most f.Limit matches to dst: newest first, and lowest id first within a second.
// more reports that the limit truncated the result. Each event returned counts as accessed. As in
// all reads, Filter.Extra is ignored and expired events are omitted.
func (s *Store) Query(dst []*nostr.Event, f *nostr.Filter, v *View) (events []*nostr.Event, more bool) {
	q := s.newSearch(f, v)
	defer s.releaseSearch(q)
	limit := getLimit(f)
	q.ExpectedCount = limit + 1
	for done := false; !done && len(q.found) <= limit; {
		done = s.searchBatch(q, limit+1-len(q.found))
	}
	result := q.found[:min(limit, len(q.found))]
	recordAccesses(result, q.now)
	for _, r := range result {
		dst = append(dst, &r.Event)
	}
	return dst, len(q.found) > limit
}

// Each yields what Query would return, without counting it as accessed. It holds no lock while it
// yields: an event that is stored throughout is yielded exactly once, and one that is added or
// removed meanwhile at most once.
func (s *Store) Each(f *nostr.Filter, v *View) iter.Seq[*nostr.Event] {
	return func(yield func(*nostr.Event) bool) {
		q := s.newSearch(f, v)
		defer s.releaseSearch(q)
		for remaining, done := getLimit(f), false; remaining > 0 && !done; {
			done = s.searchBatch(q, min(remaining, eachBatchLength))
			for _, r := range q.found {
				if !yield(&r.Event) {
					return
				}
			}
			remaining -= len(q.found)
			q.clearFound()
			q.now = s.now()
		}
	}
}

// Count returns how many distinct events match any of the filters, whatever
// their limits. It evaluates one filter at a time, so its cost is the sum of
// theirs. Between batches it releases the read lock and checks ctx.
func (s *Store) Count(ctx context.Context, filters []nostr.Filter, v *View) (total int, err error) {
	var counted *query.SlotSet
	if len(filters) > 1 {
		counted = new(query.SlotSet)
	}
	for i := range filters {
		q := s.newSearch(&filters[i], v)
		for done := false; !done; {
			if err := ctx.Err(); err != nil {
				return 0, err
			}
			s.mu.RLock()
			count, isLast := q.CountBatch(q.beginBatch(s.contents), counted)
			s.mu.RUnlock()
			total, done = total+count, isLast
		}
		s.releaseSearch(q)
	}
	return total, nil
}

// Get looks up one event, without counting it as accessed.
func (s *Store) Get(id nostr.ID) (Entry, bool) {
	now := s.now()
	s.mu.RLock()
	defer s.mu.RUnlock()
	if slot := s.contents.findSlotByID(&id); slot != 0 && !s.contents.records.get(slot).isExpired(now) {
		return s.contents.records.get(slot).toEntry(), true
	}
	return Entry{}, false
}

// Scan appends the next maxCount entries whose Seq is above afterSeq, without counting them as
// accessed.
func (s *Store) Scan(dst []Entry, afterSeq uint64, maxCount int) []Entry {
	s.scan(afterSeq, maxCount, func(r *record) { dst = append(dst, r.toEntry()) })
	return dst
}

// scan calls f, under the read lock, for the next maxCount records whose seq is above afterSeq.
func (s *Store) scan(afterSeq uint64, maxCount int, f func(*record)) {
	now := s.now()
	for more := true; more && maxCount > 0; {
		more = false
		stepCount := 0
		s.mu.RLock()
		for p := range s.contents.bySeq.After(int64(min(afterSeq, math.MaxInt64))) {
			r := s.contents.records.get(p.Slot)
			if afterSeq = r.seq; !r.isExpired(now) {
				f(r)
				maxCount--
			}
			if stepCount++; maxCount == 0 || stepCount == query.MaxBatchSteps {
				more = true
				break
			}
		}
		s.mu.RUnlock()
	}
}

// LastSeq returns the highest sequence number that has been committed.
func (s *Store) LastSeq() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.contents.lastSeq
}

// ReplayableFrom returns the lowest afterSeq from which Scan is complete. A reader with a lower
// one may have a version of a replaceable event whose successor has been stored and removed since.
func (s *Store) ReplayableFrom() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.contents.replayableFrom
}

// IsObsolete reports whether the event is known to be replaced, deleted or expired.
func (s *Store) IsObsolete(e *nostr.Event) bool {
	now := s.now()
	s.mu.RLock()
	defer s.mu.RUnlock()
	outcome := s.contents.classifyAt(e, now)
	return outcome == Superseded || outcome == Deleted || outcome == Expired
}
