package query_test

import (
	"slices"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
)

const blockLength = 3

// scanIndex is a query.Index that builds each list by scanning all events, and
// supplies its blocks one at a time, as an index on disk would.
type scanIndex struct {
	events []*nostr.Event // slot i is at index i-1
	hidden map[uint32]bool

	openedAuthors bool
	readCount     int // blocks returned by ReadBlocks
	loadCount     int // calls of GetEvent
}

func newScanIndex(events ...*nostr.Event) *scanIndex {
	return &scanIndex{events: events, hidden: map[uint32]bool{}}
}

func (x *scanIndex) getState() query.IndexState {
	return query.IndexState{Version: uint64(len(x.events)), HasHidden: len(x.hidden) > 0}
}

func (x *scanIndex) GetEvent(slot uint32) *nostr.Event {
	x.loadCount++
	return x.events[slot-1]
}

func (x *scanIndex) IsHidden(slot uint32) bool { return x.hidden[slot] }

func (x *scanIndex) CountHidden(f *nostr.Filter, excluded nostr.KindSet) (count int, ok bool) {
	for slot := range x.hidden {
		if e := x.events[slot-1]; f.Match(e) && !excluded.Has(e.Kind) {
			count++
		}
	}
	return count, len(x.hidden)%2 == 0 // either result must give the same total
}

func (x *scanIndex) OpenLists(term *query.Term, kinds []nostr.Kind, visit query.ListVisitor) {
	open := func(matches func(*nostr.Event) bool) { x.openMatching(matches, kinds, visit) }
	x.openedAuthors = x.openedAuthors || term.Field == query.FieldAuthor
	if term.Field == query.FieldNone {
		open(func(*nostr.Event) bool { return true })
	}
	for _, id := range term.IDs {
		open(func(e *nostr.Event) bool { return e.ID == id })
	}
	for _, key := range term.PubKeys {
		open(func(e *nostr.Event) bool {
			return e.PubKey == key || term.Field == query.FieldParticipant && e.Involves([]nostr.PubKey{key})
		})
	}
	for _, value := range term.Tag.Values {
		open((&nostr.TagValues{Name: term.Tag.Name, Values: []string{value}}).MatchAny)
	}
}

func (x *scanIndex) openMatching(matches func(*nostr.Event) bool, kinds []nostr.Kind, visit query.ListVisitor) {
	byKind := map[nostr.Kind][]posting.Posting{}
	for i, e := range x.events {
		if (kinds == nil || slices.Contains(kinds, e.Kind)) && matches(e) {
			byKind[e.Kind] = append(byKind[e.Kind], posting.Posting{Time: e.CreatedAt, Slot: uint32(i + 1)})
		}
	}
	for kind, postings := range byKind {
		slices.SortFunc(postings, func(a, b posting.Posting) int { return nostr.NewestFirst(x.events[a.Slot-1], x.events[b.Slot-1]) })
		source := &sliceSource{x, postings}
		visit(kind, posting.NewCursor(source.encodeBlock(), source), uint32(len(postings)))
	}
}

// sliceSource is a posting.BlockSource over decoded postings.
type sliceSource struct {
	index    *scanIndex
	postings []posting.Posting
}

func (s *sliceSource) ReadBlocks(from posting.Bound) []posting.Block {
	for len(s.postings) >= blockLength && s.postings[blockLength-1].Time > from.Time {
		s.postings = s.postings[blockLength:]
	}
	if len(s.postings) == 0 {
		return nil
	}
	s.index.readCount++
	return []posting.Block{s.encodeBlock()}
}

func (s *sliceSource) encodeBlock() posting.Block {
	block := posting.NewBlock(s.postings[0])
	for i := 1; i < min(blockLength, len(s.postings)); i++ {
		block.Count, block.Deltas = block.Count+1, posting.AppendDelta(block.Deltas, s.postings[i-1].Time, s.postings[i])
	}
	s.postings = s.postings[block.Count:]
	return block
}
