package archiveclient

import (
	"slices"

	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
)

// Unstated limits of relays on one filter. The first two are strfry's.
const (
	maxTagNames     = 3
	maxTagValue     = 255
	maxKeysPerChunk = 1000
	maxIDsPerChunk  = 500
	maxLiveFilters  = 10
	// maxConditionBytes bounds the lists, other than the keys, that go with every chunk.
	maxConditionBytes = 32 << 10
	// envelopeBytes is reserved for the rest of a REQ.
	envelopeBytes = 1024
	hexValueBytes = 67
)

// Widen returns a filter that includes f and that any NIP-01 relay accepts, and reports
// whether it selects the same events.
func Widen(f *nostr.Filter) (wide nostr.Filter, exact bool) {
	wide = *f
	if f.IDs != nil { // without other conditions, so that the answer serves every filter that lists them
		wide = nostr.ByIDs()
		wide.IDs, wide.Since, wide.Until, wide.Limit = f.IDs, f.Since, f.Until, f.Limit
		return wide, true
	}
	wide.AllOf = nil
	isUnindexed := func(t nostr.TagValues) bool { return !isIndexedTag(t.Name) }
	if len(f.AllOf) > 0 || slices.ContainsFunc(f.Tags, isUnindexed) {
		wide.Tags = slices.Clone(f.Tags)
		for _, t := range f.AllOf { // an event with all of the values has the first
			if !slices.ContainsFunc(f.Tags, func(other nostr.TagValues) bool { return other.Name == t.Name }) {
				wide.Tags = append(wide.Tags, nostr.TagValues{Name: t.Name, Values: t.Values[:min(1, len(t.Values))]})
			}
		}
		wide.Tags = slices.DeleteFunc(wide.Tags, isUnindexed)
	}
	if len(wide.Tags) > 0 || len(wide.Kinds) > maxKeysPerChunk {
		dropOversizedConditions(&wide)
	}
	return wide, wide.Values() == f.Values() && len(f.AllOf) == 0
}

// IsPortable reports whether any relay can apply all of f.
func IsPortable(f *nostr.Filter) bool {
	_, exact := Widen(f)
	return exact
}

// isIndexedTag reports whether NIP-01 lets a filter name the tag.
func isIndexedTag(name string) bool {
	return len(name) == 1 && name[0]|0x20 >= 'a' && name[0]|0x20 <= 'z'
}

// HasEmptyD reports whether f lists "" for #d. Relays differ in whether an event without a d tag matches that.
func HasEmptyD(f *nostr.Filter) bool { return slices.ContainsFunc(f.Tags, listsEmptyD) }

func listsEmptyD(condition nostr.TagValues) bool {
	return condition.Name == "d" && len(condition.Values) > 0 && condition.Values[0] == "" // Values is sorted
}

// Matches is f.Match(e), except that a #d condition that lists "" accepts any event; see HasEmptyD.
func Matches(f *nostr.Filter, e *nostr.Event) bool {
	if !HasEmptyD(f) {
		return f.Match(e)
	}
	relaxed := *f
	relaxed.Tags = slices.DeleteFunc(slices.Clone(f.Tags), listsEmptyD)
	return relaxed.Match(e)
}

// dropOversizedConditions keeps the keys, and as many other conditions as a relay accepts.
func dropOversizedConditions(f *nostr.Filter) {
	split, freeBytes := coverage.Split(f), maxConditionBytes
	reserve := func(bytes int) bool {
		if bytes <= freeBytes {
			freeBytes -= bytes
			return true
		}
		return false
	}
	if len(f.Kinds) > maxKeysPerChunk {
		f.Kinds = nil
	}
	if split != coverage.Authors && !reserve(len(f.Authors)*hexValueBytes) {
		f.Authors = nil
	}
	nameCount := 0
	if split >= 0 {
		nameCount = 1
	}
	tags := f.Tags
	for i := len(tags) - 1; i >= 0; i-- {
		if coverage.Dimension(i) == split {
			continue
		}
		bytes, unportable := 0, false
		for _, value := range tags[i].Values {
			isEmptyD := tags[i].Name == "d" && value == "" // only the archive can evaluate it
			bytes, unportable = bytes+len(value)+3, unportable || (isUnportableValue(tags[i].Name, value) && !isEmptyD)
		}
		if nameCount++; unportable || nameCount > maxTagNames || !reserve(bytes) {
			f.Tags = slices.Delete(slices.Clone(f.Tags), i, i+1)
		}
	}
}

// isUnportableValue reports whether a relay may refuse a whole filter for this value.
func isUnportableValue(name, value string) bool {
	if name == "e" || name == "p" {
		_, err := nostr.ParseID(value)
		return err != nil
	}
	return value == "" || len(value) > maxTagValue
}

// MaxIDs returns the largest number of ids in one request.
func (p Profile) MaxIDs() int {
	return max(1, min(maxIDsPerChunk, p.MaxLimit, (p.MaxMessage-envelopeBytes)/hexValueBytes))
}

// SplitByKeys splits a result of Widen along its keys into filters within the archive's limits.
// Unportable values get their own filters, so that a refusal affects only them.
func (a *Archive) SplitByKeys(f *nostr.Filter) (filters []nostr.Filter) {
	split, profile := coverage.Split(f), a.Profile()
	withoutKeys := split.Pick(f, nil)
	freeBytes, maxKeys := profile.MaxMessage-envelopeBytes-len(withoutKeys.AppendJSON(nil)), maxKeysPerChunk
	if split == coverage.IDs {
		maxKeys = profile.MaxIDs()
	}
	type chunk struct {
		indexes []int
		bytes   int
	}
	var portable, unportable chunk
	flush := func(c *chunk) {
		if len(c.indexes) > 0 {
			filters = append(filters, split.Pick(f, c.indexes))
		}
		*c = chunk{}
	}
	for i := range split.Len(f) {
		c, bytes := &portable, hexValueBytes
		if split >= 0 {
			tag := &f.Tags[split]
			if bytes = len(nostr.AppendString(nil, tag.Values[i])) + 1; isUnportableValue(tag.Name, tag.Values[i]) {
				c = &unportable
			}
		}
		if len(c.indexes) == maxKeys || c.bytes+bytes > freeBytes {
			flush(c)
		}
		c.indexes, c.bytes = append(c.indexes, i), c.bytes+bytes
	}
	flush(&portable)
	flush(&unportable)
	return filters
}

// LiveRequests returns REQs that the archive accepts, and that deliver at least the
// filters' new events and no stored ones.
func (a *Archive) LiveRequests(filters []nostr.Filter) (requests [][]nostr.Filter) {
	profile, freeBytes := a.Profile(), 0
	for i := range filters {
		wide, _ := Widen(&filters[i])
		wide.Limit = 0
		for _, chunk := range a.SplitByKeys(&wide) {
			size := len(chunk.AppendJSON(nil))
			if freeBytes -= size; freeBytes < 0 || len(requests[len(requests)-1]) == maxLiveFilters {
				requests, freeBytes = append(requests, nil), profile.MaxMessage-envelopeBytes-size
			}
			requests[len(requests)-1] = append(requests[len(requests)-1], chunk)
		}
	}
	return requests
}
