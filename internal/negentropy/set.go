// Package negentropy is both sides of range-based set reconciliation, as NIP-77 specifies it
// (Negentropy protocol V1). It does no I/O, and its messages are binary: hex is the caller's job.
package negentropy

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"iter"
	"math/bits"
	"slices"
	"sort"

	"github.com/perch/perch/nostr"
)

// sumStride is the number of items between stored prefix sums: a byte of memory per item buys
// any range's fingerprint in at most twice that many additions.
const sumStride = 32

// Item is all that reconciliation knows of an event.
type Item struct {
	CreatedAt int64
	ID        nostr.ID
}

// Set is an immutable snapshot of items. It is safe for concurrent use.
type Set struct {
	items []Item  // oldest first, then by id
	sums  []idSum // sums[k] covers items[:k*sumStride]
}

// NewSet takes ownership of items, which may repeat and be in any order. Input that is ordered by
// time, either way, is not sorted again. The protocol has no negative times: they count as 0.
func NewSet(items []Item) *Set {
	for i := range items {
		items[i].CreatedAt = max(items[i].CreatedAt, 0)
	}
	sortItems(items)
	items = slices.Compact(items)
	if cap(items)-len(items) > len(items)/8 {
		items = slices.Clone(items) // a set may be held for long: let go of append's slack
	}

	sums := make([]idSum, len(items)/sumStride+1)
	for k := 1; k < len(sums); k++ {
		sums[k] = sums[k-1].plus(items[(k-1)*sumStride : k*sumStride])
	}
	return &Set{items: items, sums: sums}
}

// CollectSet returns the set of the events, of which there are about sizeHint.
func CollectSet(events iter.Seq[*nostr.Event], sizeHint int) *Set {
	items := make([]Item, 0, sizeHint+min(sizeHint, 1024)) // with room for concurrent writes
	for e := range events {
		items = append(items, Item{CreatedAt: e.CreatedAt, ID: e.ID})
	}
	return NewSet(items)
}

// Len returns the number of distinct items.
func (s *Set) Len() int { return len(s.items) }

func sortItems(items []Item) {
	if len(items) > 0 && items[0].CreatedAt > items[len(items)-1].CreatedAt {
		slices.Reverse(items)
	}
	slices.SortFunc(items, func(a, b Item) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) }) // linear if sorted
	for len(items) > 0 {
		tied := 1
		for tied < len(items) && items[tied].CreatedAt == items[0].CreatedAt {
			tied++
		}
		if second := items[:tied]; tied > 1 {
			if bytes.Compare(second[0].ID[:], second[tied-1].ID[:]) > 0 {
				slices.Reverse(second)
			}
			slices.SortFunc(second, func(a, b Item) int { return bytes.Compare(a.ID[:], b.ID[:]) })
		}
		items = items[tied:]
	}
}

// seek returns the index of the first item, from start on, that is not below the bound.
func (s *Set) seek(start int, b *bound) int {
	return start + sort.Search(len(s.items)-start, func(i int) bool {
		item := &s.items[start+i]
		return b.compare(uint64(item.CreatedAt), &item.ID) <= 0
	})
}

// boundBefore returns the shortest bound that separates items[i-1] from items[i].
func (s *Set) boundBefore(i int) bound {
	previous, next := &s.items[i-1], &s.items[i]
	b := bound{time: uint64(next.CreatedAt)}
	if previous.CreatedAt == next.CreatedAt {
		for previous.ID[b.length] == next.ID[b.length] {
			b.length++
		}
		b.length++
		copy(b.prefix[:], next.ID[:b.length])
	}
	return b
}

// fingerprint digests items[start:end].
func (s *Set) fingerprint(start, end int) [fingerprintSize]byte {
	upTo, before := s.sumBefore(end), s.sumBefore(start)
	input := make([]byte, 0, idSize+maxVarintSize)
	var borrow uint64
	for i := range upTo {
		var word uint64
		word, borrow = bits.Sub64(upTo[i], before[i], borrow)
		input = binary.LittleEndian.AppendUint64(input, word)
	}
	hash := sha256.Sum256(appendVarint(input, uint64(end-start)))
	return [fingerprintSize]byte(hash[:])
}

func (s *Set) sumBefore(i int) idSum {
	return s.sums[i/sumStride].plus(s.items[i-i%sumStride : i])
}

// idSum is a sum of ids, as little-endian integers modulo 2^256.
type idSum [4]uint64

func (s idSum) plus(items []Item) idSum {
	for i := range items {
		id := &items[i].ID
		var carry uint64
		s[0], carry = bits.Add64(s[0], binary.LittleEndian.Uint64(id[0:]), 0)
		s[1], carry = bits.Add64(s[1], binary.LittleEndian.Uint64(id[8:]), carry)
		s[2], carry = bits.Add64(s[2], binary.LittleEndian.Uint64(id[16:]), carry)
		s[3], _ = bits.Add64(s[3], binary.LittleEndian.Uint64(id[24:]), carry)
	}
	return s
}
