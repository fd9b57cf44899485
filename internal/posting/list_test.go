package posting

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
)

// eventSlice holds the event of slot i at index i-1.
type eventSlice []*nostr.Event

func (s eventSlice) GetEvent(slot uint32) *nostr.Event { return s[slot-1] }

// pagedSource returns pageLength blocks for each call, and skips none.
type pagedSource struct {
	blocks     []Block
	pageLength int
}

func (s *pagedSource) ReadBlocks(Bound) (page []Block) {
	start := max(0, len(s.blocks)-s.pageLength)
	s.blocks, page = s.blocks[:start], s.blocks[start:]
	return page
}

// buildList inserts and removes random postings with times below timeRange. It
// returns the remaining ones in result order.
func buildList(t *testing.T, random *rand.Rand, timeRange int64) (list *List, events eventSlice, expected []Posting) {
	list = new(List)
	var allocatedBytes int64
	for step := range 3000 {
		if isShrinking := step > 2000; len(expected) > 0 && (random.IntN(10) == 0) != isShrinking {
			i := random.IntN(len(expected))
			allocatedBytes += list.Remove(expected[i].Slot, expected[i].GetBound(events), events)
			expected = slices.Delete(expected, i, i+1)
			continue
		}
		e := &nostr.Event{ID: nostr.ID{byte(random.Uint32()), byte(step), byte(step >> 8)}, CreatedAt: random.Int64N(timeRange)}
		events = append(events, e)
		p := Posting{e.CreatedAt, uint32(len(events))}
		allocatedBytes += list.Insert(p, p.GetBound(events), events)
		expected = append(expected, p)
	}
	if int(list.Length) != len(expected) || list.Bytes() != allocatedBytes {
		t.Fatalf("length %d in %d bytes, expected %d in %d", list.Length, list.Bytes(), len(expected), allocatedBytes)
	}
	slices.SortFunc(expected, func(a, b Posting) int { return nostr.NewestFirst(events.GetEvent(a.Slot), events.GetEvent(b.Slot)) })
	return list, events, expected
}

func TestCursorsAgreeWithASortedSlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, timeRange := range []int64{3, 500, 1 << 52} {
		list, events, expected := buildList(t, random, timeRange)
		for pageLength := range 4 {
			openCursor := func() Cursor {
				if pageLength == 0 {
					return list.Cursor()
				}
				last := len(list.blocks) - 1
				return NewCursor(list.blocks[last], &pagedSource{list.blocks[:last], pageLength})
			}
			for start, p := range expected {
				cursor := openCursor()
				if !cursor.Seek(p.GetBound(events), events) || cursor.Current() != p {
					t.Fatalf("page length %d: Seek stopped at %v, expected %v", pageLength, cursor.Current(), p)
				}
				since, expectedCount := random.Int64N(timeRange), 0
				for _, later := range expected[start:] {
					if later.Time >= since {
						expectedCount++
					}
				}
				estimate := int(cursor.EstimateSince(since, list.Length))
				if count := cursor.CountSince(since); count != expectedCount || estimate < count {
					t.Fatalf("page length %d: count %d and estimate %d, expected %d", pageLength, count, estimate, expectedCount)
				}
			}
			var actual []Posting
			for cursor, more := openCursor(), true; more; more = cursor.Next() {
				actual = append(actual, cursor.Current())
			}
			if cursor := openCursor(); !slices.Equal(actual, expected) || cursor.Seek(Bound{Time: -1}, nil) {
				t.Fatalf("page length %d: read %d of %d postings, or Seek passed the end", pageLength, len(actual), len(expected))
			}
		}
	}
}

func TestAfterYieldsLaterPostingsOldestFirst(t *testing.T) {
	list, _, expected := buildList(t, rand.New(rand.NewPCG(3, 4)), 1<<52)
	slices.SortFunc(expected, func(a, b Posting) int { return cmp.Compare(a.Time, b.Time) })
	for i, p := range expected {
		if actual := slices.Collect(list.After(p.Time)); !slices.Equal(actual, expected[i+1:]) {
			t.Fatalf("After(%d) yielded %d postings, expected %d", p.Time, len(actual), len(expected)-i-1)
		}
	}
}
