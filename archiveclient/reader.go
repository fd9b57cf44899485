package archiveclient

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	// maxSkipped is how much of an oversized message is discarded before the connection is closed.
	maxSkipped = 256 << 20
	// eventEnvelopeBytes is what an EVENT adds to its event, so that MaxMessage means the same coming and going.
	eventEnvelopeBytes = 128
	// headLength is enough of a message to hold its verb and subscription id.
	headLength = 128
	// The head of a message of largeMessage bytes or more is parsed before the rest is read.
	largeMessage = 8 << 10
)

// read hands each message to whoever waits for it, until the connection ends.
func (c *Conn) read() error {
	meter := c.archive.meter
	received, events := meter.bytes.WithLabelValues(meter.archive), meter.events.WithLabelValues(meter.archive, string(c.link))
	for c.lifetime.Err() == nil {
		_, body, err := c.ws.Reader(context.Background())
		if err != nil {
			return err
		}
		m, size, fault, err := c.readMessage(body)
		if err != nil {
			return err
		}
		received.Add(float64(size))
		if m.Verb == nostr.VerbEvent {
			events.Inc()
		}
		c.inReceiver.Store(true)
		if fault != "" {
			c.markLoss(&m, fault)
		} else {
			c.dispatch(&m)
		}
		c.inReceiver.Store(false)
	}
	return nil
}

// readMessage parses one message. An invalid event yields a placeholder.
// With a fault, m holds whatever its beginning showed.
func (c *Conn) readMessage(body io.Reader) (m nostr.RelayMessage, size int64, fault dropReason, err error) {
	a := c.archive
	buffer := a.smallBuffers.Get().(*bytes.Buffer)
	defer a.smallBuffers.Put(buffer)
	buffer.Reset()
	limit := int64(a.cfg.MaxMessage + eventEnvelopeBytes)
	if size, err = buffer.ReadFrom(io.LimitReader(body, min(limit+1, largeMessage))); err != nil {
		return m, 0, "", err
	}
	// The rest of a truncated page still arrives, and parsing its events would only allocate.
	if size == largeMessage || (c.skipping && size > headLength) {
		m = parseHead(buffer.Bytes())
		if m.Verb == nostr.VerbEvent && m.Sub != "" && !c.isOpen(m.Sub) {
			skipped, err := skipRest(body)
			return m, size + skipped, dropUnsolicited, err
		}
		c.skipping = false
	}
	parseMessage := nostr.ParseRelayMessage
	if size == largeMessage {
		if c.link == linkDedicated {
			release, err := c.acquireLargeMessageSlot()
			if err != nil {
				return m, 0, "", err
			}
			defer release()
			parseMessage = a.parseCache.parseMessage
		}
		start := buffer
		buffer = a.largeBuffers.Get().(*bytes.Buffer)
		defer a.largeBuffers.Put(buffer)
		buffer.Reset()
		if size, err = buffer.ReadFrom(io.LimitReader(io.MultiReader(start, body), limit+1)); err != nil {
			return m, 0, "", err
		}
	}
	if size > limit {
		skipped, err := skipRest(body)
		return parseHead(buffer.Bytes()), size + skipped, dropOversized, err
	}
	m, unreadable := parseMessage(buffer.Bytes())
	if unreadable == nil {
		return m, size, "", nil
	}
	if m.Verb == nostr.VerbEvent && m.Sub != "" && m.Event == nil {
		if m.Event = parsePlaceholder(buffer.Bytes()); m.Event != nil {
			a.meter.dropped(dropInvalid, 1)
			return m, size, "", nil
		}
	}
	return m, size, dropUnreadable, nil
}

// acquireLargeMessageSlot keeps a large event that many clients listen for from being read on all their connections at once.
func (c *Conn) acquireLargeMessageSlot() (release func(), err error) {
	c.inReceiver.Store(true)
	defer c.inReceiver.Store(false)
	return c.archive.dedicatedLargeMessages.acquireLease(c.lifetime, c)
}

// parseHead returns what the beginning of a message shows.
func parseHead(message []byte) nostr.RelayMessage {
	m, _ := nostr.ParseRelayMessage(message[:headLength]) // truncated, so it always fails
	return m
}

func skipRest(body io.Reader) (skipped int64, err error) {
	switch skipped, err = io.CopyN(io.Discard, body, maxSkipped); {
	case err == nil:
		return skipped, fmt.Errorf("message size exceeds %d bytes", maxSkipped)
	case errors.Is(err, io.EOF):
		return skipped, nil
	}
	return skipped, err
}

// markLoss notifies the call that a dropped message belongs to. If the message
// has no readable subscription id, it may be an event of any call.
func (c *Conn) markLoss(m *nostr.RelayMessage, reason dropReason) {
	c.archive.meter.dropped(reason, 1)
	isUnattributed := m.Sub == "" && (m.Verb == "" || m.Verb == nostr.VerbEvent)
	for _, k := range c.openCalls() {
		switch {
		case k.id == m.Sub && m.Verb != nostr.VerbEvent:
			c.abort(k, fmt.Errorf("the archive's %q was %s", string(m.Verb), reason))
		case k.id == m.Sub || isUnattributed:
			c.deliver(k, k.receiver.markLoss)
		}
	}
}

func (c *Conn) dispatch(m *nostr.RelayMessage) {
	c.mu.Lock()
	c.firstTimeout = time.Time{}
	k := c.calls[m.Sub]
	c.mu.Unlock()
	if k != nil {
		k.answered.Store(true)
		c.largestAnswered.raiseTo(int(k.size.Load()))
	}
	if c.handshakeDeferred.Load() && (k != nil || m.Verb == nostr.VerbOK) {
		c.handshakeDeferred.Store(false)
	}
	if m.Event != nil && m.Event.Kind.Ephemeral() {
		c.archive.echoes.notify(m.Event)
	}
	switch {
	case m.Verb == nostr.VerbOK:
		c.recordVerdict(m.EventID, m.Verdict)
	case m.Verb == nostr.VerbAuth:
		c.handleChallenge(m.Text)
	case m.Verb == nostr.VerbNotice:
		c.handleNotice(m.Text)
	case k == nil:
		c.skipping = m.Verb == nostr.VerbEvent
		c.archive.meter.dropped(dropUnsolicited, 1)
	case m.Verb == nostr.VerbClosed || m.Verb == nostr.VerbNegErr:
		c.handleClosed(k, nostr.ParseRefusal(m.Text))
	default:
		c.deliver(k, func() { k.receiver.receive(m) })
	}
}

// parsePlaceholder returns the placeholder for the invalid event in an EVENT message, or nil if
// message is not JSON with an object as its third element. A placeholder occupies the event's slot
// in a page. Its ID is a hash of the event's text, since the claimed id may be that of a valid
// event, and its CreatedAt is nostr.Forever if created_at is unreadable.
func parsePlaceholder(message []byte) *nostr.Event {
	var elements []json.RawMessage
	var fields map[string]json.RawMessage
	if json.Unmarshal(message, &elements) != nil || len(elements) < 3 || json.Unmarshal(elements[2], &fields) != nil {
		return nil
	}
	placeholder := &nostr.Event{ID: sha256.Sum256(elements[2]), CreatedAt: nostr.Forever}
	_ = json.Unmarshal(fields["created_at"], &placeholder.CreatedAt) // unchanged on an error
	return placeholder
}

func isPlaceholder(e *nostr.Event) bool { return e.JSON == "" }
