package socket

import (
	"cmp"
	"time"
	"unsafe"

	"github.com/gobwas/ws"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/nostr"
)

const (
	// progressSize is how much a slow reader must read to count as reading.
	progressSize = 16 << 10
	// Buffers and queues that one outlier has enlarged are not pooled.
	maxPooledBuffer = 4 * netconn.ChunkBytes
	maxPooledItems  = 1024
)

// sendStored writes part of a stored answer, waiting for the client as needed.
func (o *outbox) sendStored(sub string, events []*nostr.Event, end *edge.End) {
	o.lockWrites()
	open := o.encodePending()
	for i := 0; open && i < len(events); i++ {
		o.getBuffer().addEvent(sub, events[i])
		if o.isFull() {
			open = o.encodePending()
		}
	}
	if open && end != nil {
		o.getBuffer().addEOSE(sub, o.conn.filterHints(end.Hints))
	}
	if o.isCorked.Load() {
		o.unlockWrites()
		return
	}
	o.flushAndUnlock()
}

// sendLarge writes a message that may be too large for the queue, waiting for
// the client as needed.
func (o *outbox) sendLarge(payload []byte) {
	o.lockWrites()
	if o.encodePending() {
		o.getBuffer().addText(payload)
	}
	o.flushAndUnlock()
}

// sendLast writes what a sealed outbox still holds and then the close frame,
// if there is one. It reports whether all of that went out.
func (o *outbox) sendLast(closeBody []byte) bool {
	o.lockWrites()
	defer o.unlockWrites()
	defer o.discardAll()
	if closeBody != nil {
		o.encodePending()
		o.getBuffer().add(ws.OpClose, closeBody)
		o.writeAll()
	}
	return closeBody != nil && !o.isBroken
}

// The methods below require the write lock.

// encodePending encodes all that was queued before the call, and leaves the buffer
// with room. It reports whether the client is still to be written to.
func (o *outbox) encodePending() bool {
	for range 2 { // the queue that is partly encoded, then the newer one
		for more := !o.isBroken; more; more = o.encoding != nil && !o.isBroken {
			o.encodeQueued()
			if o.isFull() {
				o.writeAll()
			}
		}
	}
	return !o.isBroken && !o.isSealed.Load()
}

// encodeQueued moves items of one queue to the buffer until that is full.
func (o *outbox) encodeQueued() {
	if o.encoding == nil && o.budget.Used() > 0 {
		o.mu.Lock()
		o.encoding, o.queue = o.queue, nil
		o.mu.Unlock()
	}
	if o.encoding == nil {
		return
	}
	out, position := o.getBuffer(), o.encoding.LastRemoved()
	for items := o.encoding.Items(); len(items) > 0 && !o.isFull(); items, position = items[1:], position+1 {
		if it := items[0]; it.event != nil {
			out.addEvent(it.text, it.event)
		} else {
			out.add(it.op, []byte(it.text))
		}
	}
	if o.encoding.RemoveThrough(position); o.encoding.Len() == 0 {
		o.recycleQueue(&o.encoding)
	}
}

func (o *outbox) getBuffer() *frames {
	if o.out == nil {
		o.out = o.conn.server.frames.Get()
		o.out.codec, o.out.isMemoryShort = o.codec, o.conn.server.node.Memory().IsShort()
	}
	return o.out
}

func (o *outbox) isFull() bool { return o.out != nil && len(o.out.bytes) >= o.out.getChunkSize() }

// flushAndUnlock writes the buffer and releases the lock, without waiting: if the socket is
// full, a goroutine takes over both. sendLast waits for it by taking the lock.
func (o *outbox) flushAndUnlock() {
	if rest := o.writeNonblocking(); len(rest) > 0 {
		go func() {
			o.writeBlocking(rest)
			o.recycleBuffer()
			o.unlockWrites()
		}()
		return
	}
	o.recycleBuffer()
	o.unlockWrites()
}

func (o *outbox) writeAll() {
	o.writeBlocking(o.writeNonblocking())
	o.recycleBuffer()
}

// writeNonblocking returns the part of the buffer that the socket has no room for.
func (o *outbox) writeNonblocking() (rest []byte) {
	for more := o.out != nil && !o.isBroken; more; more = len(rest) == 0 && o.out.refill() {
		o.conn.server.metrics.sent.Add(float64(len(o.out.bytes)))
		if rest = o.out.bytes[o.conn.wire.tryWrite(o.out.bytes):]; len(rest) == 0 && len(o.out.rest) > 1 {
			o.writeUncopied()
		}
	}
	return rest
}

// writeUncopied writes as much of a large event as the socket takes, directly from
// the event's memory. It leaves the last byte, for refill to end the frame with.
func (o *outbox) writeUncopied() {
	body := o.out.rest
	n := o.conn.wire.tryWrite(unsafe.Slice(unsafe.StringData(body), len(body)-1))
	o.conn.server.metrics.sent.Add(float64(n))
	o.out.rest = body[n:]
}

// writeBlocking writes what writeNonblocking has left, and whatever follows that in the buffer.
func (o *outbox) writeBlocking(p []byte) {
	defer o.writeTimer.stop()
	if len(p) > 0 && o.blockedSince.Load() == nil {
		o.blockedSince.Store(new(cmp.Or(o.requestedAt, time.Now())))
	}
	for len(p) > 0 {
		o.writeTimer.start()
		n, err := o.conn.wire.Write(p[:min(len(p), progressSize)])
		if err != nil {
			o.isBroken = true
			netconn.DiscardUnsent(o.conn.wire.Conn)
			o.conn.end(closeSilently)
			return
		}
		if p = p[n:]; len(p) == 0 && o.out.refill() {
			p = o.writeNonblocking()
		}
		if o.conn.wire.raw != nil {
			// Room in a full socket shows that the peer is alive, although the
			// ping may be far back in the queue.
			o.conn.readTimer.extend()
		}
	}
}

func (o *outbox) recycleBuffer() {
	if o.out != nil && cap(o.out.bytes) <= maxPooledBuffer {
		o.out.bytes, o.out.rest = o.out.bytes[:0], ""
		o.conn.server.frames.Put(o.out)
	}
	o.out = nil
}
