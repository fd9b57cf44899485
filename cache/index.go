package cache

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/varint"
)

// Most keys have a posting or two, and a few have millions. So a key's postings
// take one of three forms, by their number:
//
//   - inline: the slots are stored in the hash table's value;
//   - packed: one byte string, with a block for each kind;
//   - listed: a list for each kind.
const (
	maxInline = 2
	maxPacked = 32
	minListed = maxPacked / 2 // less than maxPacked, for hysteresis
)

// ref locates a key's postings. It is two slots, of which the upper may be 0, or one of these
// flags and an index into that form's table.
type ref uint64

const (
	refPacked ref = 1 << 63
	refListed ref = 1 << 62
)

const sliceBytes = int64(unsafe.Sizeof([]byte(nil)))

// entry is a posting with its kind.
type entry struct {
	posting.Posting
	kind nostr.Kind
}

// lists holds a key's list for each kind, in ascending order of kind.
type lists []posting.List

func (ls lists) find(kind nostr.Kind) (int, bool) {
	return slices.BinarySearchFunc(ls, kind, func(l posting.List, k nostr.Kind) int { return cmp.Compare(l.Kind, k) })
}

func (ls lists) getBytes() int64 { return int64(cap(ls)) * int64(unsafe.Sizeof(posting.List{})) }

func (ls lists) hasAtLeast(n uint32) bool {
	for i := range ls {
		if ls[i].Length >= n {
			return true
		}
		n -= ls[i].Length
	}
	return false
}

// index holds the postings of every key.
type index struct {
	records *records
	refs    hashTable[uint64, ref]
	packed  table[[]byte]
	listed  table[lists]
	bytes   int64 // of all but refs

	entries []entry // the writer's scratch space
	encoded []byte
}

func (x *index) getBytes() int64 { return x.bytes + x.refs.bytes }

func (x *index) getEntry(slot uint32) entry {
	r := x.records.get(slot)
	return entry{posting.Posting{Time: r.CreatedAt, Slot: slot}, r.Kind}
}

// add indexes the event in slot under keys, which must be distinct.
func (x *index) add(slot uint32, keys []uint64) {
	e := x.getEntry(slot)
	for _, key := range keys {
		location := x.refs.getOrInsert(key)
		switch {
		case *location&refListed != 0:
			x.insertListed(x.listed.getPointer(uint32(*location)), e)
		case *location>>32 == 0:
			*location = *location<<32 | ref(slot)
		default:
			entries := x.takeEntries(*location)
			i, _ := slices.BinarySearchFunc(entries, e, x.compare)
			x.entries = slices.Insert(entries, i, e)
			*location = x.storeEntries(x.entries)
		}
	}
}

// remove is the reverse of add.
func (x *index) remove(slot uint32, keys []uint64) {
	e := x.getEntry(slot)
	for _, key := range keys {
		location := x.refs.getOrInsert(key)
		if *location == ref(slot) {
			x.refs.delete(key)
			continue
		}
		if *location&refListed != 0 {
			ls := x.listed.getPointer(uint32(*location))
			if x.removeListed(ls, e); ls.hasAtLeast(minListed) {
				continue
			}
		}
		*location = x.storeEntries(slices.DeleteFunc(x.takeEntries(*location), func(other entry) bool { return other.Slot == slot }))
	}
}

func (x *index) insertListed(ls *lists, e entry) {
	i, found := ls.find(e.kind)
	if !found {
		x.bytes -= ls.getBytes()
		*ls = slices.Concat((*ls)[:i], lists{{Kind: e.kind}}, (*ls)[i:])
		x.bytes += ls.getBytes()
	}
	x.bytes += (*ls)[i].Insert(e.Posting, e.GetBound(x.records), x.records)
}

func (x *index) removeListed(ls *lists, e entry) {
	i, _ := ls.find(e.kind)
	l := &(*ls)[i]
	if x.bytes += l.Remove(e.Slot, e.GetBound(x.records), x.records); l.Length == 0 {
		x.bytes -= l.Bytes() + ls.getBytes()
		*ls = slices.Concat((*ls)[:i], (*ls)[i+1:])
		x.bytes += ls.getBytes()
	}
}

// compare orders distinct entries by kind, then in result order.
func (x *index) compare(a, b entry) int {
	switch {
	case a.kind != b.kind:
		return cmp.Compare(a.kind, b.kind)
	case a.Precedes(b.Posting, x.records):
		return -1
	}
	return 1
}

// takeEntries frees the postings at location, which must be few, and returns them sorted.
func (x *index) takeEntries(location ref) []entry {
	entries := x.entries[:0]
	x.open(location, nil, func(kind nostr.Kind, c posting.Cursor, _ uint32) {
		for more := true; more; more = c.Next() {
			entries = append(entries, entry{c.Current(), kind})
		}
	})
	switch {
	case location&refPacked != 0:
		x.bytes -= sliceBytes + int64(cap(x.packed.remove(uint32(location))))
	case location&refListed != 0:
		ls := x.listed.remove(uint32(location))
		x.bytes -= sliceBytes + ls.getBytes()
		for i := range ls {
			x.bytes -= ls[i].Bytes()
		}
	default:
		slices.SortFunc(entries, x.compare)
	}
	x.entries = entries
	return entries
}

// storeEntries encodes sorted entries in the form that suits their number.
func (x *index) storeEntries(entries []entry) (location ref) {
	switch {
	case len(entries) <= maxInline:
		for _, e := range entries {
			location = location<<32 | ref(e.Slot)
		}
		return location
	case len(entries) <= maxPacked:
		x.encoded = appendPacked(x.encoded[:0], entries)
		packed := slices.Clone(x.encoded)
		x.bytes += sliceBytes + int64(cap(packed))
		return refPacked | ref(x.packed.add(packed))
	}
	var ls lists
	for _, e := range slices.Backward(entries) {
		x.insertListed(&ls, e)
	}
	x.bytes += sliceBytes
	return refListed | ref(x.listed.add(ls))
}

// appendPacked writes five varints for each kind, and then the deltas of its block: the kind, the
// length of all that follows, the count, the first time and slot.
func appendPacked(dst []byte, entries []entry) []byte {
	var buf [(maxPacked + 1) * 2 * varint.MaxLen]byte
	for len(entries) > 0 {
		first, n := entries[0], 1
		for n < len(entries) && entries[n].kind == first.kind {
			n++
		}
		run := varint.Append(varint.Append(varint.Append(buf[:0], uint64(n)), uint64(first.Time)), uint64(first.Slot))
		for i := 1; i < n; i++ {
			run = posting.AppendDelta(run, entries[i-1].Time, entries[i].Posting)
		}
		dst = append(varint.Append(varint.Append(dst, uint64(first.kind)), uint64(len(run))), run...)
		entries = entries[n:]
	}
	return dst
}

// open visits a key's postings of the given kinds; nil is all kinds.
func (x *index) open(location ref, kinds []nostr.Kind, visit query.ListVisitor) {
	switch {
	case location&refListed != 0:
		x.listed.getPointer(uint32(location)).open(kinds, visit)
	case location&refPacked != 0:
		for packed := *x.packed.getPointer(uint32(location)); len(packed) > 0; {
			kind, rest := varint.Cut(packed)
			size, rest := varint.Cut(rest)
			if packed = rest[size:]; hasKind(kinds, nostr.Kind(kind)) {
				n, rest := varint.Cut(rest[:size])
				time, rest := varint.Cut(rest)
				slot, rest := varint.Cut(rest)
				block := posting.Block{Time: int64(time), Slot: uint32(slot), Count: uint32(n), Deltas: rest}
				visit(nostr.Kind(kind), posting.NewCursor(block, nil), block.Count)
			}
		}
	default:
		for ; location != 0; location >>= 32 {
			if e := x.getEntry(uint32(location)); hasKind(kinds, e.kind) {
				visit(e.kind, posting.NewCursor(posting.NewBlock(e.Posting), nil), 1)
			}
		}
	}
}

func (ls lists) open(kinds []nostr.Kind, visit query.ListVisitor) {
	if kinds != nil && len(kinds) < len(ls)/8 {
		for _, kind := range kinds {
			if i, found := ls.find(kind); found {
				visit(kind, ls[i].Cursor(), ls[i].Length)
			}
		}
		return
	}
	for i := range ls {
		if l := &ls[i]; hasKind(kinds, l.Kind) {
			visit(l.Kind, l.Cursor(), l.Length)
		}
	}
}

func hasKind(kinds []nostr.Kind, kind nostr.Kind) bool {
	if len(kinds) > 8 {
		_, found := slices.BinarySearch(kinds, kind)
		return found
	}
	return kinds == nil || slices.Contains(kinds, kind)
}
