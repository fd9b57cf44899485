package socket

import (
	"errors"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// maxTasks is how many COUNT and NEG-* messages of one connection may be in
// progress. Beyond it the reader waits, which slows the client and refuses nothing.
const maxTasks = 16

// dispatch turns a message into a call on the session. Before anything that
// may wait, it flushes the corked answers.
func (c *conn) dispatch(data []byte, limits *edge.Limits) {
	m, err := nostr.ParseClientMessage(data, limits.Parsing())
	if err != nil {
		c.refuseMalformed(m, nostr.Refusal{Prefix: nostr.PrefixInvalid, Detail: err.Error()})
		return
	}
	switch m.Verb {
	case nostr.VerbReq:
		c.outbox.cork()
		err = c.session.Subscribe(m.Sub, m.Filters)
	case nostr.VerbFeed:
		err = c.session.Follow(m.Sub, m.Cursor)
	case nostr.VerbClose:
		c.session.Unsubscribe(m.Sub)
	case nostr.VerbEvent:
		c.publish(m.Event)
	case nostr.VerbAuth:
		// On the reader, so that a REQ sent right behind it is authenticated.
		c.outbox.uncork()
		c.queueOK(m.Event.ID, c.session.Authenticate(c.ctx, m.Event))
	case nostr.VerbCount:
		c.count(m)
	default:
		c.sync(m)
	}
	if err != nil {
		c.refuse(m, nostr.AsRefusal(err))
	}
}

func (c *conn) publish(e *nostr.Event) {
	c.outbox.uncork()
	c.verdicts.Add(1)
	c.session.Publish(e, func(verdict nostr.Verdict) {
		c.queueOK(e.ID, verdict)
		c.verdicts.Done()
	})
}

func (c *conn) count(m nostr.ClientMessage) {
	c.spawn(func() {
		count, approximate, err := c.session.Count(c.ctx, m.Filters)
		if err != nil {
			c.refuse(m, nostr.AsRefusal(err))
			return
		}
		c.queuePayload(nostr.AppendCount(nil, m.Sub, count, approximate))
	})
}

func (c *conn) sync(m nostr.ClientMessage) {
	c.spawnInOrder(func() {
		var answer []byte
		var err error
		switch m.Verb {
		case nostr.VerbNegOpen:
			answer, err = c.session.OpenSync(c.ctx, m.Sub, m.Filters[0], m.Payload)
		case nostr.VerbNegMsg:
			answer, err = c.session.ContinueSync(c.ctx, m.Sub, m.Payload)
		default:
			c.session.CloseSync(m.Sub)
			return
		}
		if err != nil {
			c.failSync(m.Sub, nostr.AsRefusal(err))
			return
		}
		c.outbox.sendLarge(nostr.AppendNegMsg(nil, m.Sub, answer))
	})
}

func (c *conn) failSync(sub string, why nostr.Refusal) {
	c.session.CloseSync(sub)
	c.queueMessage(nostr.VerbNegErr, sub, why.Error())
}

// spawn runs a task off the reader.
func (c *conn) spawn(task func()) {
	c.outbox.uncork()
	c.tasks.Go(func() error {
		task()
		return nil
	})
}

// spawnInOrder runs a task after the one that it was last given, so that a
// NEG-CLOSE never overtakes its NEG-OPEN.
func (c *conn) spawnInOrder(task func()) {
	previous, done := c.lastSync, make(chan struct{})
	c.lastSync = done
	c.spawn(func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		task()
	})
}

// refuse answers in the form that the client waits for, as far as m shows it.
// CLOSED and NEG-ERR end whatever had that id before.
func (c *conn) refuse(m nostr.ClientMessage, why nostr.Refusal) {
	switch {
	case m.EventID != nostr.ID{}:
		c.queueOK(m.EventID, why.Verdict())
	case m.Sub == "" || m.Verb == nostr.VerbClose || m.Verb == nostr.VerbNegClose:
		c.queueMessage(nostr.VerbNotice, why.Error())
	case m.Verb == nostr.VerbNegOpen || m.Verb == nostr.VerbNegMsg:
		c.spawnInOrder(func() { c.failSync(m.Sub, why) })
	case m.Verb == nostr.VerbCount:
		c.Closed(m.Sub, why)
	default:
		c.session.Unsubscribe(m.Sub)
		c.Closed(m.Sub, why)
	}
}

func (c *conn) refuseMalformed(m nostr.ClientMessage, why nostr.Refusal) {
	c.refuse(m, why)
	c.chargeMalformed()
}

// chargeMalformed counts work that no verb is charged for against the rate limit.
func (c *conn) chargeMalformed() {
	if err := c.session.ChargeMalformed(); err != nil {
		c.Disconnect(err.Error())
	}
}

// refuseDiscarded answers a message of which only the head was kept.
func (c *conn) refuseDiscarded(m message, limits *edge.Limits) {
	head, _ := nostr.ParseClientMessage(m.payload, limits.Parsing()) // fails, having read the id if it is there
	if errors.Is(m.discarded, errNoBudget) {
		c.server.node.RecordRefusal(refusal.NoRoomForMessage)
		c.refuse(head, nostr.Refuse(nostr.PrefixRateLimited, "too many large messages are arriving at once; try again"))
		return
	}
	c.server.node.RecordRefusal(refusal.MessageTooLarge)
	c.refuseMalformed(head, nostr.Refuse(nostr.PrefixInvalid,
		"message: is larger than the limit of %d bytes (max-message)", limits.MaxMessage))
}
