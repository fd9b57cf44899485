package socket

import (
	"github.com/gobwas/ws"

	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/nostr"
)

// compressedBit is RSV1, which marks a message as deflated.
const compressedBit = 0b100

// frames is a pooled buffer of encoded frames on their way to one socket.
type frames struct {
	bytes []byte
	// rest and then closer end the event that has filled the buffer. A large event
	// is copied a chunk at a time, so that stalled readers share most of it.
	rest, closer  string
	isMemoryShort bool
	codec         *codec // nil if the client takes no compression

	// The start of an EVENT message, which a run of events shares.
	sub  string
	head []byte

	scratch []byte
	header  [ws.MaxHeaderSize]byte
}

// getChunkSize returns how much is encoded before it must be written.
func (f *frames) getChunkSize() int { return netconn.GetChunkSize(f.isMemoryShort) }

// Write appends p.
func (f *frames) Write(p []byte) (int, error) {
	f.bytes = append(f.bytes, p...)
	return len(p), nil
}

func (f *frames) begin(op ws.OpCode, rsv byte, length int) {
	_ = ws.WriteHeaderBuffer(f, ws.Header{Fin: true, Rsv: rsv, OpCode: op, Length: int64(length)}, f.header[:]) // f never fails
}

// add appends one uncompressed frame.
func (f *frames) add(op ws.OpCode, payload []byte) {
	f.begin(op, 0, len(payload))
	f.bytes = append(f.bytes, payload...)
}

// shouldCompress is false while memory is short: a reader keeps a compressed copy to itself.
func (f *frames) shouldCompress(size int) bool {
	return f.codec != nil && size >= minCompressed && !f.isMemoryShort
}

func (f *frames) addText(payload []byte) {
	var deflated string
	if f.shouldCompress(len(payload)) {
		deflated = f.codec.deflate(string(payload), "")
	}
	if deflated == "" {
		f.add(ws.OpText, payload)
		return
	}
	f.begin(ws.OpText, compressedBit, len(deflated))
	f.bytes = append(f.bytes, deflated...)
}

func (f *frames) addEOSE(sub string, hints nostr.Hints) {
	f.scratch = nostr.AppendEOSE(f.scratch[:0], sub, hints)
	f.add(ws.OpText, f.scratch)
}

func (f *frames) addEvent(sub string, e *nostr.Event) {
	if sub != f.sub || f.head == nil {
		f.sub, f.head = sub, nostr.AppendEventHead(f.head[:0], sub)
	}
	var tail string
	if f.shouldCompress(len(e.JSON)) {
		tail = f.codec.getEventTail(e)
	}
	if tail == "" {
		f.begin(ws.OpText, 0, len(f.head)+len(e.JSON)+1)
		f.bytes = append(f.bytes, f.head...)
		f.addBody(e.JSON, "]")
		return
	}
	f.begin(ws.OpText, compressedBit, storedBlockOverhead+len(f.head)+len(tail))
	f.bytes = appendStoredBlock(f.bytes, f.head)
	f.addBody(tail, "")
}

// addBody leaves a rest only if the buffer is full.
func (f *frames) addBody(body, closer string) {
	// A small event goes in whole, since its end would cost a write of its own.
	if room := max(f.getChunkSize()-len(f.bytes), 0); len(body) > room+f.getChunkSize()/8 {
		f.bytes, f.rest, f.closer = append(f.bytes, body[:room]...), body[room:], closer
		return
	}
	f.bytes = append(append(f.bytes, body...), closer...)
}

// refill replaces bytes that have been written with the next of the rest, if there is one.
func (f *frames) refill() bool {
	body := f.rest
	if body != "" {
		f.bytes, f.rest = f.bytes[:0], ""
		f.addBody(body, f.closer)
	}
	return body != ""
}
