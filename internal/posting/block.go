package posting

import (
	"encoding/binary"
	"math"
	"math/bits"
	"slices"

	"github.com/perch/perch/varint"
)

// maxBlockLength is the most postings in a block, and so the most that a seek decodes.
const maxBlockLength = 64

// Block is a run of consecutive postings. The first is kept decoded, for seeking
// and merging. The others are encoded by AppendDelta.
//
// A copy of a block serves as its reader: next drops the first posting.
type Block struct {
	Time   int64  // of the first posting
	Slot   uint32 // of the first posting
	Count  uint32 // at least 1
	Deltas []byte
}

// NewBlock returns the block that has only p.
func NewBlock(p Posting) Block { return Block{Time: p.Time, Slot: p.Slot, Count: 1} }

func (b *Block) first() Posting { return Posting{b.Time, b.Slot} }

// next drops the first posting, unless it is the only one.
func (b *Block) next() bool { return b.skip(math.MaxInt64) }

// skip drops the first posting, and then those later than until. It keeps the
// last posting, and returns false if that should have been dropped too.
func (b *Block) skip(until int64) bool {
	time, count, rest := b.Time, b.Count, b.Deltas
	if count == 1 {
		return false
	}
	var age, slot uint64
	for more := true; more; more = time > until && count > 1 {
		// A posting nearly always fits in one word. Decoding the word at once
		// avoids an unpredictable branch for each byte.
		word := uint64(math.MaxUint64)
		if cap(rest) >= 8 {
			word = binary.LittleEndian.Uint64(rest[:8])
		}
		ends := ^word & 0x8080808080808080
		if later := ends & (ends - 1); later != 0 {
			both, ageBits := compactBits(word&(later^(later-1))), (bits.TrailingZeros64(ends)/8*7+7)&63
			age, slot, rest = both&(1<<ageBits-1), both>>ageBits, rest[bits.TrailingZeros64(later)/8+1:]
		} else {
			age, rest = varint.Cut(rest)
			slot, rest = varint.Cut(rest)
		}
		time, count = time-int64(age), count-1
	}
	b.Time, b.Slot, b.Count, b.Deltas = time, uint32(slot), count, rest
	return time <= until
}

// compactBits concatenates the low seven bits of each byte.
func compactBits(w uint64) uint64 {
	w = w&0x007f007f007f007f | w&0x7f007f007f007f00>>1
	w = w&0x00003fff00003fff | w&0x3fff00003fff0000>>2
	return w&0x000000000fffffff | w&0x0fffffff00000000>>4
}

// AppendDelta encodes p as two varints: previousTime minus its Time, and its Slot.
func AppendDelta(dst []byte, previousTime int64, p Posting) []byte {
	return varint.Append(varint.Append(dst, uint64(previousTime-p.Time)), uint64(p.Slot))
}

// getOffset returns how many bytes of b.Deltas reader has consumed.
func (b *Block) getOffset(reader *Block) int { return len(b.Deltas) - len(reader.Deltas) }

// splice replaces Deltas[from:to]. It reserves little spare capacity, since there
// are many blocks and most never fill.
func (b *Block) splice(from, to int, encoded []byte) {
	size := len(b.Deltas) - (to - from) + len(encoded)
	if size <= cap(b.Deltas) && size >= cap(b.Deltas)/3 {
		b.Deltas = slices.Replace(b.Deltas, from, to, encoded...)
		return
	}
	resized := slices.Grow([]byte(nil), size+size/8)
	b.Deltas = append(append(append(resized, b.Deltas[:from]...), encoded...), b.Deltas[to:]...)
}

func (b *Block) prepend(p Posting) {
	var buf [2 * varint.MaxLen]byte
	b.splice(0, 0, AppendDelta(buf[:0], p.Time, b.first()))
	b.Time, b.Slot, b.Count = p.Time, p.Slot, b.Count+1
}

// insert adds p, whose position is after the first posting.
func (b *Block) insert(p Posting, position Bound, events Events) {
	var buf [4 * varint.MaxLen]byte
	for reader := *b; ; {
		previous, from := reader.Time, b.getOffset(&reader)
		more := reader.next()
		if more && reader.first().Before(position, events) {
			continue
		}
		encoded := AppendDelta(buf[:0], previous, p)
		if more {
			encoded = AppendDelta(encoded, p.Time, reader.first())
		}
		b.splice(from, b.getOffset(&reader), encoded)
		b.Count++
		return
	}
}

// remove deletes the posting of slot, which must be present and not the only one.
func (b *Block) remove(slot uint32) {
	reader := *b
	b.Count--
	if b.Slot == slot {
		reader.next()
		b.Time, b.Slot = reader.Time, reader.Slot
		b.splice(0, b.getOffset(&reader), nil)
		return
	}
	var buf [2 * varint.MaxLen]byte
	for reader.Count > 1 {
		previous, from := reader.Time, b.getOffset(&reader)
		if reader.next(); reader.Slot == slot {
			encoded := buf[:0]
			if reader.next() {
				encoded = AppendDelta(encoded, previous, reader.first())
			}
			b.splice(from, b.getOffset(&reader), encoded)
			return
		}
	}
	panic("posting: the slot to remove is not in its block")
}

// split keeps the newer half and returns the older.
func (b *Block) split() Block {
	older := *b
	for older.Count > b.Count/2+1 {
		older.next()
	}
	kept := b.getOffset(&older)
	older.next()
	older.Deltas = slices.Clone(older.Deltas)
	b.Count, b.Deltas = b.Count-older.Count, slices.Clone(b.Deltas[:kept])
	return older
}

// join appends the block that follows b.
func (b *Block) join(older Block) {
	last := *b
	for last.Count > 1 {
		last.next()
	}
	var buf [2 * varint.MaxLen]byte
	b.Count, b.Deltas = b.Count+older.Count, slices.Concat(b.Deltas, AppendDelta(buf[:0], last.Time, older.first()), older.Deltas)
}
