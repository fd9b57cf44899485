package query_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func makePubKey(n int) nostr.PubKey { return nostr.PubKey{0xab, byte(n >> 8), byte(n)} }

// makeEvent returns an unsigned event. tags alternates names and values.
func makeEvent(author int, kind nostr.Kind, createdAt int64, tags ...string) *nostr.Event {
	draft := nostr.Draft{Kind: kind, CreatedAt: createdAt, Tags: slices.Collect(slices.Chunk(tags, 2))}
	return draft.Unsigned(makePubKey(author))
}

// makeNotes returns count events of kind 1 with created_at from 0 up.
func makeNotes(author, count int, tags ...string) (notes []*nostr.Event) {
	for createdAt := range int64(count) {
		notes = append(notes, makeEvent(author, 1, createdAt, tags...))
	}
	return notes
}

func startSearch(s *query.Search, index *scanIndex, request query.Request) *query.Search {
	s.Reset(index)
	s.Request = request
	return s
}

// readAll reads to the end in batches of batchLength, and calls afterBatch after each.
func readAll(s *query.Search, index *scanIndex, batchLength int, afterBatch func()) (events []*nostr.Event) {
	for done := false; !done; afterBatch() {
		var slots []uint32
		slots, done = s.NextBatch(index.getState(), batchLength)
		for _, slot := range slots {
			events = append(events, index.events[slot-1])
		}
	}
	return events
}

func countAll(s *query.Search, index *scanIndex, counted *query.SlotSet) (total int) {
	for {
		count, done := s.CountBatch(index.getState(), counted)
		if total += count; done {
			return total
		}
	}
}

func scanMatches(index *scanIndex, r *query.Request) (matches []*nostr.Event) {
	for i, e := range index.events {
		if r.Filter.Match(e) && !index.hidden[uint32(i+1)] && (!r.Private.Has(e.Kind) || e.Involves(r.Keys)) {
			matches = append(matches, e)
		}
	}
	slices.SortFunc(matches, nostr.NewestFirst)
	return matches
}

// generator draws events and requests from ranges small enough that they often match.
type generator struct {
	*rand.Rand
	timeRange int64
}

func drawList[T any](g generator, draw func() T) (values []T) {
	for range []int{1, 2, 20}[g.IntN(3)] {
		values = append(values, draw())
	}
	return values
}

func (g generator) drawPubKey() nostr.PubKey { return makePubKey(g.IntN(15)) }
func (g generator) drawKind() nostr.Kind     { return []nostr.Kind{1, 1, 4, 7}[g.IntN(4)] }
func (g generator) drawTopic() string        { return strconv.Itoa(min(g.IntN(10), g.IntN(10))) }

func (g generator) drawIndex() *scanIndex {
	index := newScanIndex()
	for i := range 200 {
		tags := []string{"t", g.drawTopic(), "t", g.drawTopic(), "p", g.drawPubKey().String(), "nonce", strconv.Itoa(i)}
		index.events = append(index.events, makeEvent(g.IntN(15), g.drawKind(), g.Int64N(g.timeRange), tags...))
	}
	for range g.IntN(3) * 10 {
		index.hidden[1+g.Uint32N(200)] = true
	}
	return index
}

func (g generator) drawRequest(index *scanIndex) query.Request {
	r := query.Request{Filter: nostr.All(), ExpectedCount: g.IntN(4)}
	f := &r.Filter
	for range g.IntN(5) {
		switch g.IntN(9) {
		case 0:
			f.IDs = drawList(g, func() nostr.ID { return index.events[g.IntN(len(index.events))].ID })
		case 1:
			f.Authors = drawList(g, g.drawPubKey)
		case 2:
			f.Kinds = drawList(g, g.drawKind)
		case 3:
			f.Tags = []nostr.TagValues{{Name: "t", Values: drawList(g, g.drawTopic)}}
		case 4:
			f.AllOf = []nostr.TagValues{{Name: "t", Values: []string{g.drawTopic(), g.drawTopic()}}}
		case 5:
			f.Since = g.Int64N(g.timeRange)
		case 6:
			f.Until = g.Int64N(g.timeRange)
		case 7:
			r.Private.All = true
		case 8:
			r.Private.Kinds, r.Keys = []nostr.Kind{4}, drawList(g, g.drawPubKey)
		}
	}
	f.Normalize()
	return r
}

func TestSearchAndCountAgreeWithAScan(t *testing.T) {
	s := new(query.Search)
	for seed := range uint64(30) {
		g := generator{rand.New(rand.NewPCG(seed, 0)), []int64{2, 40, 1 << 30}[seed%3]}
		index := g.drawIndex()
		for range 10 {
			counted, distinctCount, distinct := new(query.SlotSet), 0, map[nostr.ID]bool{}
			for range 3 {
				request := g.drawRequest(index)
				expected := scanMatches(index, &request)
				actual := readAll(startSearch(s, index, request), index, 1+g.IntN(50), func() {})
				count := countAll(startSearch(s, index, request), index, nil)
				if !slices.Equal(actual, expected) || count != len(expected) {
					t.Fatalf("seed %d, %+v: %d events and count %d, expected %d", seed, request, len(actual), count, len(expected))
				}
				distinctCount += countAll(startSearch(s, index, request), index, counted)
				for _, e := range expected {
					distinct[e.ID] = true
				}
			}
			if distinctCount != len(distinct) {
				t.Fatalf("seed %d: %d distinct matches, expected %d", seed, distinctCount, len(distinct))
			}
		}
	}
}

func TestSearchResumesAtItsPositionAfterTheIndexChanges(t *testing.T) {
	index, request := newScanIndex(), query.Request{Filter: nostr.All()}
	for author := range 20 {
		index.events = append(index.events, makeEvent(author, 1, 100))
	}
	expected, older := scanMatches(index, &request), makeEvent(0, 1, 99)
	added := []*nostr.Event{makeEvent(0, 1, 101), older, makeEvent(0, 1, 102)}
	actual := readAll(startSearch(new(query.Search), index, request), index, 3, func() {
		if len(added) > 0 {
			index.events, added = append(index.events, added[0]), added[1:]
		}
	})
	if expected = append(expected, older); !slices.Equal(actual, expected) {
		t.Fatalf("read %.3v, expected %.3v", fixture.IDs(actual), fixture.IDs(expected))
	}
}

func TestIntersectionSkipsBlocksAndLoadsNoEvent(t *testing.T) {
	index := newScanIndex(append(makeNotes(1, 3000, "t", "common")[1:], makeEvent(2, 1, 5000), makeEvent(2, 1, 0, "t", "common"))...)
	request := query.Request{Filter: fixture.Filter(`{"authors":["%s"],"#t":["common"]}`, makePubKey(2))}
	actual := readAll(startSearch(new(query.Search), index, request), index, 10, func() {})
	if len(actual) != 1 || index.readCount > 1 || index.loadCount > 0 {
		t.Fatalf("%d matches from %d blocks and %d events, expected 1 from 1 and 0", len(actual), index.readCount, index.loadCount)
	}
}

func TestAuthorListsAreOpenedOnlyIfRecentEventsMismatch(t *testing.T) {
	request := query.Request{Filter: nostr.All(), ExpectedCount: 5}
	for author := range 100 {
		request.Filter.Authors = append(request.Filter.Authors, makePubKey(author))
	}
	for _, otherCount := range []int{0, 200} {
		index := newScanIndex(append(makeNotes(1, 10), makeNotes(1000, otherCount)...)...)
		actual := readAll(startSearch(new(query.Search), index, request), index, 5, func() {})
		if !slices.Equal(actual, scanMatches(index, &request)) || index.openedAuthors != (otherCount > 0) {
			t.Errorf("with %d other events: %d matches, author lists opened: %t", otherCount, len(actual), index.openedAuthors)
		}
	}
}

func TestABatchEndsAfterMaxBatchSteps(t *testing.T) {
	index := newScanIndex(makeNotes(1, query.MaxBatchSteps+1)...)
	s := startSearch(new(query.Search), index, query.Request{Filter: nostr.All()})
	if slots, done := s.NextBatch(index.getState(), math.MaxInt); len(slots) != query.MaxBatchSteps || done {
		t.Fatalf("%d matches and done = %t, expected %d and false", len(slots), done, query.MaxBatchSteps)
	}
}

func TestCountOfOneTermReadsNoBlock(t *testing.T) {
	index := newScanIndex(makeNotes(1, 100)...)
	count := countAll(startSearch(new(query.Search), index, query.Request{Filter: nostr.All()}), index, nil)
	if count != 100 || index.readCount > 0 {
		t.Fatalf("count %d from %d blocks, expected 100 from 0", count, index.readCount)
	}
}
