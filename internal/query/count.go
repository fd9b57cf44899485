package query

import (
	"math"

	"github.com/perch/perch/nostr"
)

// SlotSet is a bitmap of slots. The zero value is empty.
type SlotSet []uint64

// add reports whether slot was absent.
func (s *SlotSet) add(slot uint32) bool {
	index, bit := int(slot/64), uint64(1)<<(slot%64)
	if index >= len(*s) {
		*s = append(*s, make([]uint64, index+1-len(*s))...)
	}
	absent := (*s)[index]&bit == 0
	(*s)[index] |= bit
	return absent
}

// CountBatch counts the matches of the next batch, and reports whether they are
// the last. To count the distinct matches of several filters, pass the same
// counted to each search. For a single filter pass nil, which is faster.
func (s *Search) CountBatch(state IndexState, counted *SlotSet) (count int, done bool) {
	if !s.isPlanned && counted == nil {
		s.plan(state.Version)
		count = s.countPublic(state)
	}
	slots, done := s.NextBatch(state, math.MaxInt)
	for _, slot := range slots {
		if counted == nil || counted.add(slot) {
			count++
		}
	}
	return count, done
}

// countPublic counts the public stream from the lengths of its lists and ends it,
// if it is one union of disjoint lists. Otherwise it returns 0 and changes nothing.
func (s *Search) countPublic(state IndexState) (count int) {
	if len(s.streams) == 0 {
		return 0
	}
	f, st := &s.Filter, &s.streams[0]
	u := &s.unions[st.from]
	if st.isPrivate || st.to-st.from > 1 || st.authors != nil || len(u.term.Tag.Values) > 1 {
		return 0
	}
	if state.HasHidden {
		hiddenCount, ok := s.index.CountHidden(f, s.Private)
		if !ok {
			return 0
		}
		count = -hiddenCount
	}
	if f.Until == nostr.Forever && f.Since <= 0 {
		count += u.size
	} else {
		for i := range u.cursors {
			count += u.cursors[i].CountSince(f.Since)
		}
	}
	u.heads, s.isPublicCounted = u.heads[:0], true
	return count
}
