package query

import (
	"bytes"
	"encoding/binary"
	"sort"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// A seek may move every cursor of a union. With more than maxSeekLists of them it
// is cheaper to test the event itself, unless that means reading the tags of an
// event longer than maxTestedBytes.
const (
	maxSeekLists   = 8
	maxTestedBytes = 2048
)

// union merges the lists of one term. A list costs only its first posting until
// the merge reaches it.
type union struct {
	heads   []head // a heap in result order
	cursors []posting.Cursor
	events  posting.Events
	size    int // postings in range: exact without since and until, else an upper bound
	term    Term
}

// head is a cursor's current posting, copied so that heap comparisons read no cursor.
type head struct {
	time        int64
	slot        uint32
	cursorIndex uint32
}

func (h *head) getPosting() posting.Posting { return posting.Posting{Time: h.time, Slot: h.slot} }

func (u *union) isEmpty() bool { return len(u.heads) == 0 }

func (u *union) first() posting.Posting { return u.heads[0].getPosting() }

// precedes reports whether u has a posting that sorts before all of other's.
func (u *union) precedes(other *union) bool {
	return !u.isEmpty() && (other.isEmpty() || u.first().Precedes(other.first(), u.events))
}

func (u *union) add(c *posting.Cursor, length uint32) {
	u.heads = append(u.heads, head{c.Current().Time, c.Current().Slot, uint32(len(u.cursors))})
	u.cursors = append(u.cursors, *c)
	u.size += int(length)
}

func (u *union) buildHeap() {
	for i := len(u.heads)/2 - 1; i >= 0; i-- {
		u.siftDown(i)
	}
}

func (u *union) siftDown(i int) {
	heads := u.heads
	moving := heads[i]
	for child := 2*i + 1; child < len(heads); child = 2*i + 1 {
		if child+1 < len(heads) {
			// The choice by time is unpredictable, so it is computed without a branch.
			left, right := &heads[child], &heads[child+1]
			child += int(uint64(left.time-right.time) >> 63)
			if left.time == right.time && right.getPosting().Precedes(left.getPosting(), u.events) {
				child++
			}
		}
		next := &heads[child]
		if next.time < moving.time || next.time == moving.time && !next.getPosting().Precedes(moving.getPosting(), u.events) {
			break
		}
		heads[i], i = *next, child
	}
	heads[i] = moving
}

// fixHeap restores the heap after its first cursor c has moved or ended.
func (u *union) fixHeap(c *posting.Cursor, hasPosting bool) {
	if hasPosting {
		u.heads[0].time, u.heads[0].slot = c.Current().Time, c.Current().Slot
	} else {
		last := len(u.heads) - 1
		u.heads[0], u.heads = u.heads[last], u.heads[:last]
	}
	if len(u.heads) > 1 {
		u.siftDown(0)
	}
}

// next drops the first posting. An event that is in two lists appears twice in a row.
func (u *union) next() {
	c := &u.cursors[u.heads[0].cursorIndex]
	u.fixHeap(c, c.Next())
}

// seek drops the postings before b, and returns how many cursors it moved.
func (u *union) seek(b posting.Bound) (moveCount int) {
	for ; !u.isEmpty() && u.first().Before(b, u.events); moveCount++ {
		c := &u.cursors[u.heads[0].cursorIndex]
		u.fixHeap(c, c.Seek(b, u.events))
	}
	return moveCount
}

// testEvent matches e against the term, if that is cheap.
func (t *Term) testEvent(e *nostr.Event) (matches, tested bool) {
	switch {
	case t.Field == FieldID:
		return containsSorted(t.IDs, &e.ID), true
	case t.Field == FieldAuthor:
		return containsSorted(t.PubKeys, &e.PubKey), true
	case t.Field == FieldTag && len(e.JSON) <= maxTestedBytes:
		return t.Tag.MatchAny(e), true
	}
	return false, false
}

func containsSorted[T ~[32]byte](sorted []T, value *T) bool {
	prefix := binary.BigEndian.Uint64((*value)[:8])
	i := sort.Search(len(sorted), func(i int) bool {
		if other := binary.BigEndian.Uint64(sorted[i][:8]); other != prefix {
			return other > prefix
		}
		return bytes.Compare(sorted[i][:], (*value)[:]) >= 0
	})
	return i < len(sorted) && sorted[i] == *value
}
