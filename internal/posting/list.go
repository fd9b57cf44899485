package posting

import (
	"iter"
	"slices"
	"sort"
	"unsafe"

	"github.com/perch/perch/nostr"
)

// List is a mutable posting list in memory. A change touches one block, or two
// adjacent ones. The zero value is empty.
type List struct {
	blocks []Block // oldest first, so that new events append
	Length uint32
	Kind   nostr.Kind // of its events; set by the owner
}

// countBlocksFrom counts the blocks that begin at or after b. The block at that
// index, if there is one, begins before b and may run past it.
func countBlocksFrom(blocks []Block, b Bound, events Events) int {
	if n := len(blocks); n == 0 || !blocks[n-1].first().Before(b, events) {
		return n
	}
	return sort.Search(len(blocks)-1, func(i int) bool { return blocks[i].first().Before(b, events) })
}

// Bytes returns the memory that the list has allocated.
func (l *List) Bytes() int64 { return l.measureBytes(0, len(l.blocks)) }

// measureBytes returns the memory of l.blocks, and of the deltas of blocks[from:to].
func (l *List) measureBytes(from, to int) int64 {
	size := cap(l.blocks) * int(unsafe.Sizeof(Block{}))
	for i := max(from, 0); i < min(to, len(l.blocks)); i++ {
		size += cap(l.blocks[i].Deltas)
	}
	return int64(size)
}

// Insert adds p at its position, and returns the change of Bytes.
func (l *List) Insert(p Posting, position Bound, events Events) (growth int64) {
	l.Length++
	i := countBlocksFrom(l.blocks, position, events)
	if i == len(l.blocks) {
		before := l.measureBytes(i-1, i)
		if i > 0 && l.blocks[i-1].Count < maxBlockLength {
			l.blocks[i-1].prepend(p)
		} else {
			l.blocks = append(l.blocks, NewBlock(p))
		}
		return l.measureBytes(i-1, i+1) - before
	}
	before, end := l.measureBytes(i, i+1), i+1
	if l.blocks[i].insert(p, position, events); l.blocks[i].Count > maxBlockLength {
		older := l.blocks[i].split()
		l.blocks = slices.Insert(l.blocks, i, older)
		end++
	}
	return l.measureBytes(i, end) - before
}

// Remove deletes the posting of slot at its position, and returns the change of Bytes.
func (l *List) Remove(slot uint32, position Bound, events Events) (growth int64) {
	l.Length--
	i := countBlocksFrom(l.blocks, position, events)
	if i > 0 && l.blocks[i-1].Slot == slot {
		i--
	}
	b := &l.blocks[i]
	before, end := l.measureBytes(i-1, i+1), i
	switch {
	case b.Count == 1:
		l.removeBlock(i)
	case i > 0 && b.Count+l.blocks[i-1].Count <= maxBlockLength/2:
		b.remove(slot)
		b.join(l.blocks[i-1])
		l.removeBlock(i - 1)
	default:
		b.remove(slot)
		end++
	}
	return l.measureBytes(i-1, end) - before
}

func (l *List) removeBlock(i int) {
	if l.blocks = slices.Delete(l.blocks, i, i+1); len(l.blocks) < cap(l.blocks)/3 {
		l.blocks = slices.Clone(l.blocks)
	}
}

// After yields the postings later than time, oldest first.
func (l *List) After(time int64) iter.Seq[Posting] {
	return func(yield func(Posting) bool) {
		var buf [maxBlockLength]Posting
		for _, b := range l.blocks[countBlocksFrom(l.blocks, Bound{Time: time}, nil):] {
			later := append(buf[:0], b.first())
			for b.next() && b.Time > time {
				later = append(later, b.first())
			}
			for _, p := range slices.Backward(later) {
				if !yield(p) {
					return
				}
			}
		}
	}
}

// Cursor returns a cursor at the start of the list, which must not be empty. It
// is valid until the list changes.
func (l *List) Cursor() Cursor {
	last := len(l.blocks) - 1
	return Cursor{block: l.blocks[last], older: l.blocks[:last]}
}
