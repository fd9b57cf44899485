package load

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"github.com/perch/perch/nostr"
)

// Query is a filter, encoded beforehand.
type Query struct {
	JSON  string
	Label string // begins the subscription's id
}

// Answer summarizes the response to a query.
type Answer struct {
	Events     int
	Bytes      int           // of the events' JSON; known only on a WebSocket
	WireBytes  int           // of all frames; likewise
	FirstEvent time.Duration // after the query was sent; likewise
	Incomplete bool
	Hit        bool // known only over HTTP
}

// RunQuery sends a REQ and reads up to its EOSE. Its CLOSE is sent with the next request.
func (c *Conn) RunQuery(q *Query) (Answer, error) {
	if c.open != "" {
		c.queueMessage(`["CLOSE","`, c.open, `"]`)
	}
	// Ids rotate, so that live events on their way to a closed subscription are not counted.
	c.queries++
	c.open = q.Label + "-" + strconv.Itoa(c.queries%8)
	c.queueMessage(`["REQ","`, c.open, `",`, q.JSON, `]`)
	sent, received := time.Now(), c.received
	if err := c.flush(); err != nil {
		return Answer{}, err
	}
	event, end := `["EVENT","`+c.open+`",`, `["EOSE","`+c.open+`"`
	var answer Answer
	for {
		message, err := c.readMessage()
		switch {
		case err != nil:
			return answer, err
		case hasPrefix(message, event):
			if answer.Events++; answer.Events == 1 {
				answer.FirstEvent = time.Since(sent)
			}
			answer.Bytes += len(message) - len(event) - len("]")
		case hasPrefix(message, end):
			answer.Incomplete = bytes.Contains(message[len(end):], []byte("incomplete"))
			answer.WireBytes = c.received - received
			return answer, nil
		case isRefusal(message):
			return answer, newRefusalError(message)
		}
	}
}

// Publish writes the events with up to window of them unanswered, and fails
// unless the relay accepts every one as new.
func (c *Conn) Publish(events []*nostr.Event, window int) error {
	for sent, answered := 0, 0; answered < len(events); answered++ {
		if c.in.Buffered() == 0 || sent == answered {
			for ; sent < len(events) && sent-answered < window; sent++ {
				c.queueEvent(events[sent])
			}
			if err := c.flush(); err != nil {
				return err
			}
		}
		if err := c.waitForOK(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) queueEvent(e *nostr.Event) { c.queueMessage(`["EVENT",`, e.JSON, `]`) }

func (c *Conn) waitForOK() error {
	message, err := c.waitForMessage(`["OK",`)
	if err == nil && (!bytes.Contains(message, []byte(`",true`)) || bytes.Contains(message, []byte("duplicate:"))) {
		return newRefusalError(message)
	}
	return err
}

// Count asks how many events match (NIP-45).
func (c *Conn) Count(q *Query) (int, error) {
	response, err := c.call(`["COUNT",`, `["COUNT","count",`, q.JSON, `]`)
	return int(response.Count), err
}

// Negotiate sends one NIP-77 message and returns the reply. A filter opens the exchange; nil continues it.
func (c *Conn) Negotiate(f *nostr.Filter, payload []byte) ([]byte, error) {
	message := nostr.AppendNegMsg(nil, "sync", payload)
	if f != nil {
		message = nostr.AppendNegOpen(nil, "sync", f, payload)
	}
	response, err := c.call(`["NEG-MSG",`, string(message))
	return response.Payload, err
}

func (c *Conn) call(replyPrefix string, request ...string) (nostr.RelayMessage, error) {
	c.queueMessage(request...)
	if err := c.flush(); err != nil {
		return nostr.RelayMessage{}, err
	}
	message, err := c.waitForMessage(replyPrefix)
	if err != nil {
		return nostr.RelayMessage{}, err
	}
	return nostr.ParseRelayMessage(message)
}

// waitForMessage skips messages until one has prefix or is a refusal.
func (c *Conn) waitForMessage(prefix string) ([]byte, error) {
	for {
		message, err := c.readMessage()
		switch {
		case err != nil || hasPrefix(message, prefix):
			return message, err
		case isRefusal(message):
			return nil, newRefusalError(message)
		}
	}
}

func hasPrefix(message []byte, prefix string) bool {
	return len(message) >= len(prefix) && string(message[:len(prefix)]) == prefix
}

func isRefusal(message []byte) bool {
	return hasPrefix(message, `["CLOSED"`) || hasPrefix(message, `["NOTICE"`) || hasPrefix(message, `["NEG-ERR"`)
}

func newRefusalError(message []byte) error { return fmt.Errorf("the relay answered %.300q", message) }
