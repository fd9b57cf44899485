package api

import (
	"context"
	"log/slog"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// storedWindowBytes is how much of the stored answers may be queued before the next part waits.
const storedWindowBytes = 256 << 10

// A target is what an SSE request asks for. A resumption must repeat it.
type target struct {
	isChannel bool
	query     string // a stream's query string
}

// A mailbox is what a stream or a channel is between connections: a session,
// and the numbered messages that it has produced. It is the session's edge.Sink.
type mailbox struct {
	// Fixed before openMailbox registers the mailbox.
	target
	token   string
	addr    netip.Addr
	node    *edge.Node
	log     *slog.Logger
	session *edge.Session
	ctx     context.Context // when it ends, removeMailbox closes the session
	cancel  context.CancelFunc

	graceTimer *time.Timer // runs while detached; guarded by API.mu

	mu         sync.Mutex
	windowOpen sync.Cond // signalled when a waiting Stored may be able to go on
	backlog    backlog
	filters    map[string]*filter // nil once the mailbox is closed
	lastFilter uint64
	reader     *reader        // nil while detached
	ending     *closedMessage // why a stream's only filter was closed
}

// A filter is one subscription of a mailbox. Its fields are guarded by the mailbox's lock.
type filter struct {
	label string // its filter_id; "" on a stream
	head  string // what precedes an event's JSON in its messages
	// known holds what the client has from the query's first answer, until eose.
	known map[nostr.ID]struct{}
	// isOpening is true while Session.Subscribe runs. A hit is delivered on that
	// goroutine, which may be the one that would drain the backlog, so it cannot wait.
	isOpening bool
}

// subscribe opens a filter whose messages leave out the known events, and returns its id.
func (m *mailbox) subscribe(filters []nostr.Filter, known []*nostr.Event) (string, error) {
	f := &filter{head: "data: ", isOpening: true, known: make(map[nostr.ID]struct{}, len(known))}
	for _, e := range known {
		f.known[e.ID] = struct{}{}
	}
	m.mu.Lock()
	if m.filters == nil {
		m.mu.Unlock()
		return "", nostr.Refuse(nostr.PrefixError, "the connection has just been closed")
	}
	m.lastFilter++
	id := strconv.FormatUint(m.lastFilter, 10)
	if m.isChannel {
		f.label, f.head = id, `data: {"filter_id":"`+id+`","event":`
	}
	m.filters[id] = f
	m.mu.Unlock()

	err := m.session.Subscribe(id, filters)

	m.mu.Lock()
	defer m.mu.Unlock()
	f.isOpening = false
	if err != nil {
		delete(m.filters, id)
	}
	return id, err
}

// unsubscribe ends a filter and reports whether it was open.
func (m *mailbox) unsubscribe(id string) bool {
	m.mu.Lock()
	_, open := m.filters[id]
	delete(m.filters, id)
	m.windowOpen.Broadcast() // first, since Unsubscribe waits for a Stored in progress
	m.mu.Unlock()
	if open {
		m.session.Unsubscribe(id)
	}
	return open
}

// Stored queues a part of a stored answer, once the reader has caught up with earlier ones.
func (m *mailbox) Stored(sub string, events []*nostr.Event, end *edge.End) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := m.filters[sub]
	for ; f != nil && !f.isOpening && m.backlog.isWindowFull(); f = m.filters[sub] {
		m.windowOpen.Wait()
	}
	if f == nil {
		return
	}
	now := time.Now()
	for _, e := range events {
		if _, known := f.known[e.ID]; !known {
			m.backlog.push(frame{text: f.head, event: e, storedAt: &now}, 0)
		}
	}
	m.wakeReader()
	if end != nil {
		f.known = nil
		m.push(newNamedFrame("eose", eoseMessage{f.label, Completeness{end.Complete(), end.Hints.Words()}}))
	}
}

// Live queues a new match.
func (m *mailbox) Live(sub string, e *nostr.Event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.filters[sub]; f != nil {
		if _, known := f.known[e.ID]; !known {
			m.push(frame{text: f.head, event: e})
		}
	}
}

// Position is never called: FEED is not offered over SSE.
func (m *mailbox) Position(string, string) {}

// Closed tells the client that a filter has ended. A stream ends with it.
func (m *mailbox) Closed(sub string, why nostr.Refusal) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := m.filters[sub]
	if f == nil {
		return
	}
	delete(m.filters, sub)
	m.windowOpen.Broadcast()
	message := closedMessage{FilterID: f.label, Status: mapStatus(why.Prefix), Message: why.Error()}
	if m.isChannel {
		m.push(newNamedFrame("closed", message))
		return
	}
	m.ending = &message
	m.wakeReader()
}

// Challenge passes a NIP-42 challenge down a channel. A stream has no way to answer one.
func (m *mailbox) Challenge(challenge, archiveURL string) {
	if m.isChannel {
		m.send(newNamedFrame("auth", authMessage{Challenge: challenge, Relay: m.node.PublicURL(), Archive: archiveURL}))
	}
}

// Disconnect ends the mailbox permanently: the client's next connection is told to reset.
func (m *mailbox) Disconnect(string) { m.close() }

// Abandon is Disconnect, which waits for nothing either.
func (m *mailbox) Abandon() { m.close() }

// Backlog counts what is retained for replay too.
func (m *mailbox) Backlog() budget.Backlog {
	m.mu.Lock()
	defer m.mu.Unlock()
	b := budget.Backlog{Stored: int(m.backlog.storedBudget.Used()), Since: m.backlog.getWaitStart()}
	b.Other = int(m.backlog.liveBudget.Used() + m.backlog.historyBudget.Used())
	if m.reader != nil && !b.Since.IsZero() {
		b.Unsent = netconn.MaxUnsentBytes
	}
	return b
}

func (m *mailbox) send(f frame) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.push(f)
}

// push queues a frame that cannot wait, or drops a slow consumer.
func (m *mailbox) push(f frame) {
	if m.filters == nil {
		return
	}
	if limit := m.node.Limits().MaxLiveQueue; !m.backlog.push(f, int64(limit)) {
		m.node.RecordRefusal(refusal.SlowReader)
		m.log.Debug("dropped a slow SSE consumer", "client", m.addr, "queued_bytes", m.backlog.liveBudget.Used(), "limit", limit)
		m.closeLocked()
		return
	}
	m.wakeReader()
}

func (m *mailbox) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closeLocked()
}

func (m *mailbox) closeLocked() {
	m.filters, m.reader = nil, nil
	m.backlog.clear()
	m.windowOpen.Broadcast()
	m.cancel()
}
