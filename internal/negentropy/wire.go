package negentropy

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/bits"

	"github.com/perch/perch/nostr"
)

const (
	version         = 0x61 // V1; the protocol's versions are 0x6_
	infinity        = math.MaxUint64
	idSize          = len(nostr.ID{})
	fingerprintSize = 16
	maxVarintSize   = 10
	maxHeaderSize   = maxVarintSize + 1 + idSize + 1 // a range's bound and mode
)

// mode says what a range carries.
type mode uint64

const (
	modeSkip mode = iota
	modeFingerprint
	modeIDList
)

// bound is a range's exclusive upper end.
type bound struct {
	time   uint64
	prefix nostr.ID // zero past length
	length int
}

func (b *bound) compare(time uint64, id *nostr.ID) int {
	if b.time != time {
		return cmp.Compare(b.time, time)
	}
	return bytes.Compare(b.prefix[:], id[:])
}

// span is one range of a message. It starts where the one before it ends.
type span struct {
	upper   bound
	mode    mode
	payload []byte // a fingerprint, or ids end to end; part of the message
}

// appendVarint writes base-128 digits, the most significant first: the reverse of LEB128.
func appendVarint(dst []byte, v uint64) []byte {
	for shift := (bits.Len64(v) - 1) / 7 * 7; shift > 0; shift -= 7 {
		dst = append(dst, byte(v>>shift)|0x80)
	}
	return append(dst, byte(v)&0x7f)
}

// decoder reads the ranges that follow the version byte, without allocating.
type decoder struct {
	rest []byte
	span span  // the range last read
	err  error // the first fault
}

// next reads a range into d.span. It reports false at the end of the message or at a fault.
func (d *decoder) next() bool {
	if len(d.rest) == 0 {
		return false
	}
	d.span = span{upper: d.bound(), mode: mode(d.varint())}
	switch d.span.mode {
	case modeSkip:
	case modeFingerprint:
		d.span.payload = d.take(1, fingerprintSize)
	case modeIDList:
		d.span.payload = d.take(d.varint(), idSize)
	default:
		d.fail("unknown range mode")
	}
	return d.err == nil
}

func (d *decoder) bound() bound {
	lower := &d.span.upper
	b := bound{time: infinity}
	if encoded := d.varint(); encoded != 0 && lower.time != infinity {
		if b.time = lower.time + (encoded - 1); b.time < lower.time {
			d.fail("a timestamp exceeds 64 bits")
		}
	}
	length := d.varint()
	if length > uint64(idSize) {
		d.fail("an id prefix is longer than an id")
	}
	b.length = copy(b.prefix[:], d.take(length, 1))
	if b.compare(lower.time, &lower.prefix) < 0 {
		d.fail("ranges are out of order")
	}
	return b
}

func (d *decoder) varint() uint64 {
	var v uint64
	for i, digit := range d.rest {
		if i == maxVarintSize || v>>(64-7) != 0 {
			d.fail("a number exceeds 64 bits")
			return 0
		}
		v = v<<7 | uint64(digit&0x7f)
		if digit < 0x80 {
			d.rest = d.rest[i+1:]
			return v
		}
	}
	d.fail("it ends within a range")
	return 0
}

// take returns the next count values of size bytes each.
func (d *decoder) take(count uint64, size int) []byte {
	if count > uint64(len(d.rest)/size) {
		d.fail("it ends within a range")
		return nil
	}
	taken := d.rest[:int(count)*size]
	d.rest = d.rest[len(taken):]
	return taken
}

func (d *decoder) fail(cause string) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: %s", ErrMalformed, cause)
	}
	d.rest = nil
}

// encoder writes a message. A copy of it is a checkpoint to return to.
type encoder struct {
	message  []byte
	lastTime uint64
	skipping bool // skips merge, and one at the end is left out
	skipTo   bound
}

func newEncoder() encoder { return encoder{message: []byte{version}} }

func (e *encoder) skip(upper bound) { e.skipping, e.skipTo = true, upper }

func (e *encoder) fingerprint(upper bound, fingerprint [fingerprintSize]byte) {
	e.header(upper, modeFingerprint)
	e.message = append(e.message, fingerprint[:]...)
}

func (e *encoder) idList(upper bound, items []Item) {
	e.header(upper, modeIDList)
	e.message = appendVarint(e.message, uint64(len(items)))
	for i := range items {
		e.message = append(e.message, items[i].ID[:]...)
	}
}

func (e *encoder) header(upper bound, m mode) {
	if e.skipping {
		e.skipping = false
		e.header(e.skipTo, modeSkip)
	}
	var encodedTime uint64
	if upper.time != infinity {
		encodedTime = upper.time - e.lastTime + 1
	}
	e.lastTime = upper.time
	e.message = appendVarint(e.message, encodedTime)
	e.message = appendVarint(e.message, uint64(upper.length))
	e.message = append(e.message, upper.prefix[:upper.length]...)
	e.message = appendVarint(e.message, uint64(m))
}
