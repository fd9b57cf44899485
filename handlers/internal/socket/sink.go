package socket

import (
	"fmt"

	"github.com/gobwas/ws"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// Stored implements edge.Sink.
func (c *conn) Stored(sub string, events []*nostr.Event, end *edge.End) {
	c.outbox.sendStored(sub, events, end)
}

// filterHints returns the subset of hints that the client receives. Resumed
// occurs only in the response to FEED, and is part of that protocol.
func (c *conn) filterHints(hints nostr.Hints) nostr.Hints {
	if c.hintsEnabled {
		return hints
	}
	return hints & nostr.Resumed
}

// Live implements edge.Sink.
func (c *conn) Live(sub string, e *nostr.Event) { c.push(item{event: e, text: sub}) }

// Position implements edge.Sink.
func (c *conn) Position(sub, cursor string) { c.queueMessage(nostr.VerbPosition, sub, cursor) }

// Closed implements edge.Sink.
func (c *conn) Closed(sub string, why nostr.Refusal) {
	c.queueMessage(nostr.VerbClosed, sub, why.Error())
}

// Disconnect implements edge.Sink.
func (c *conn) Disconnect(reason string) {
	c.end(closeCause{code: ws.StatusPolicyViolation, text: reason})
}

// Backlog implements edge.Sink.
func (c *conn) Backlog() budget.Backlog {
	b := budget.Backlog{Other: int(c.outbox.budget.Used())}
	if since := c.outbox.blockedSince.Load(); since != nil {
		b.Since, b.Unsent, b.Other = *since, netconn.MaxUnsentBytes, b.Other+netconn.ChunkBytes
	}
	return b
}

// Abandon implements edge.Sink.
func (c *conn) Abandon() {
	c.end(closeSilently)
	c.abort()
}

// queueMessage queues a message whose arguments are all strings.
func (c *conn) queueMessage(verb nostr.Verb, texts ...string) {
	c.queuePayload(nostr.AppendMessage(make([]byte, 0, 256), verb, texts...))
}

func (c *conn) queueOK(id nostr.ID, verdict nostr.Verdict) {
	c.queuePayload(nostr.AppendOK(make([]byte, 0, 256), id, verdict))
}

func (c *conn) queuePayload(payload []byte) { c.push(item{op: ws.OpText, text: string(payload)}) }

func (c *conn) push(it item) {
	if limit := c.server.node.Limits().MaxLiveQueue; !c.outbox.push(it, int64(limit)) {
		c.end(closeCause{
			code:   ws.StatusPolicyViolation,
			text:   fmt.Sprintf("reading too slowly: more than %d bytes are waiting (max-live-queue)", limit),
			reason: refusal.SlowReader,
		})
	}
}
