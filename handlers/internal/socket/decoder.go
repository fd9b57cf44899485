package socket

import (
	"bytes"
	"errors"
	"io"
	"slices"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsflate"

	"github.com/perch/perch/handlers/internal/inbound"
)

// headSize is how much of a discarded message is kept, to find its id.
const headSize = 1 << 10

// Why a message was discarded. Neither ends the connection.
var (
	errTooLarge = errors.New("message too large")
	errNoBudget = errors.New("no room for the message")
)

// message is a whole data message, or a control frame.
type message struct {
	op         ws.OpCode
	payload    []byte // valid until the next call to decoder.next
	compressed bool
	discarded  error // if set, payload is only the message's head
}

// decoder turns a client's bytes, in whatever pieces they arrive, into
// messages. It holds memory only while a message is split across pieces or
// fragments, and only in proportion to the bytes that have arrived.
type decoder struct {
	state ws.State

	header     [ws.MaxHeaderSize]byte
	headerLen  int
	headerFrom bytes.Reader
	scratch    [ws.MaxHeaderSize]byte

	frame    ws.Header
	inFrame  bool
	received int64 // of frame's payload

	control     []byte              // may come between the fragments of partial
	partial     message             // op is zero between messages
	reservation inbound.Reservation // for partial, and then for the message that it became
}

// next consumes data, which it unmasks in place, up to the end of the first
// message. If data ends before that, ok is false. A data message longer than
// limit is discarded. An error is a violation of RFC 6455 and ends the stream.
func (d *decoder) next(data []byte, limit int) (m message, rest []byte, ok bool, err error) {
	for {
		if !d.inFrame {
			if data, err = d.readHeader(data); err != nil || !d.inFrame {
				return message{}, nil, false, err
			}
		}
		piece := data[:min(int64(len(data)), d.frame.Length-d.received)]
		data = data[len(piece):]
		ws.Cipher(piece, d.frame.Mask, int(d.received%4))
		d.received += int64(len(piece))
		d.inFrame = d.received < d.frame.Length
		last := d.frame.Fin && !d.inFrame

		switch {
		case d.frame.OpCode.IsControl():
			d.control = append(d.control, piece...)
			if last {
				m, d.control = message{op: d.frame.OpCode, payload: d.control}, nil
				return m, data, true, nil
			}
		case last && len(d.partial.payload) == 0 && d.partial.discarded == nil && len(piece) <= limit:
			d.partial.payload = piece
			return d.take(), data, true, nil
		default:
			d.appendPiece(piece, limit)
			if last {
				return d.take(), data, true, nil
			}
		}
		if d.inFrame {
			return message{}, nil, false, nil
		}
	}
}

// readHeader begins a frame, if data completes its header.
func (d *decoder) readHeader(data []byte) (rest []byte, err error) {
	if len(data) == 0 {
		return nil, nil
	}
	before := d.headerLen
	d.headerLen += copy(d.header[before:], data)
	d.headerFrom.Reset(d.header[:d.headerLen])
	h, err := ws.ReadHeaderBuffer(&d.headerFrom, d.scratch[:])
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	rest = data[d.headerLen-d.headerFrom.Len()-before:]
	d.headerLen = 0

	state := d.state | ws.StateServerSide
	if d.isMidMessage() {
		state |= ws.StateFragmented
	}
	var compressed bool
	if state.Extended() {
		if h, compressed, err = wsflate.UnsetBit(h); err != nil {
			return nil, err
		}
	}
	// No extension gives a meaning to the reserved bits that are left.
	if err := ws.CheckHeader(h, state.Clear(ws.StateExtended)); err != nil {
		return nil, err
	}
	if h.OpCode == ws.OpText || h.OpCode == ws.OpBinary {
		d.partial = message{op: h.OpCode, compressed: compressed}
	}
	d.frame, d.inFrame, d.received = h, true, 0
	return rest, nil
}

// appendPiece adds a piece to the unfinished message, or to its head once it is
// known to be unacceptable.
func (d *decoder) appendPiece(piece []byte, limit int) {
	m := &d.partial
	if m.discarded == nil {
		size, remaining := len(m.payload)+len(piece), d.frame.Length-d.received
		capacity := size
		if size > cap(m.payload) { // append's own growth would copy a large message five times
			capacity += int(min(3*int64(size), remaining))
		}
		switch {
		case remaining > int64(limit-size):
			m.discarded = errTooLarge
		case !d.reserve(capacity):
			m.discarded = errNoBudget
		default:
			m.payload = append(slices.Grow(m.payload, capacity-len(m.payload)), piece...)
			return
		}
		m.payload = slices.Clone(m.payload[:min(len(m.payload), headSize)])
		d.release()
	}
	m.payload = append(m.payload, piece[:min(len(piece), headSize-len(m.payload))]...)
}

// reserve charges a message of that size to the budget.
func (d *decoder) reserve(size int) bool { return d.reservation.Grow(size - inbound.FreeMessageBytes) }

// release ends the reservation. It is called once the message has been handled: a
// write that is queued takes as much memory as one that is unfinished.
func (d *decoder) release() { d.reservation.Release() }

func (d *decoder) take() message {
	m := d.partial
	d.partial = message{}
	return m
}

// isMidMessage reports whether a data message has begun and not ended.
func (d *decoder) isMidMessage() bool { return d.partial.op != 0 }
