package api

import (
	"context"

	"github.com/perch/perch/internal/wait"
)

// A reader is the connection that is attached to a mailbox. A mailbox has at most one.
type reader struct {
	mailbox *mailbox
	ctx     context.Context // ends with the mailbox, or when another reader takes over
	cancel  context.CancelFunc
	wake    wait.Signal
}

// A batch is what a reader is to write next.
type batch struct {
	frames []frame
	last   uint64         // the number of the last frame that the reader has taken
	ending *closedMessage // set when nothing will follow these frames
}

// attach returns a reader that begins after message number seen, or nil if that
// is no longer possible. It displaces any current reader: a client often knows
// that its connection is dead long before the server does.
func (m *mailbox) attach(seen uint64) *reader {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.filters == nil || !m.backlog.rewind(seen) {
		return nil
	}
	if m.reader != nil {
		m.reader.cancel()
	}
	m.reader = &reader{mailbox: m, wake: wait.NewSignal()}
	m.reader.ctx, m.reader.cancel = context.WithCancel(m.ctx)
	return m.reader
}

// getReplayBytes returns how much a reader that begins after seen would be sent again.
func (m *mailbox) getReplayBytes(seen uint64) (size int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	frames, _ := m.backlog.history.ItemsAfter(seen)
	for _, f := range frames {
		size += f.getSize()
	}
	return size
}

// wakeReader requires the mailbox's lock.
func (m *mailbox) wakeReader() {
	if m.reader != nil {
		m.reader.wake.Raise()
	}
}

// detach removes the reader, and reports whether that leaves an open mailbox without a reader.
func (r *reader) detach() bool {
	r.cancel()
	m := r.mailbox
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.reader != r {
		return false
	}
	m.reader = nil
	return true
}

// take returns about maxBytes of the next frames, reusing dst.
func (r *reader) take(dst []frame, maxBytes int64) (b batch) {
	m := r.mailbox
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.reader != r {
		return b
	}
	b.frames, b.last = m.backlog.take(dst[:0], maxBytes)
	if m.backlog.isDrained() {
		b.ending = m.ending
	}
	if !m.backlog.isWindowFull() {
		m.windowOpen.Broadcast()
	}
	return b
}

// trimHistory gives up the ability to replay messages up to and including that number.
func (r *reader) trimHistory(through uint64) {
	m := r.mailbox
	m.mu.Lock()
	defer m.mu.Unlock()
	m.backlog.trimHistory(through)
}
