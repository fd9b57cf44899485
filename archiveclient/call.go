package archiveclient

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/perch/perch/nostr"
)

// receiver gets the messages that carry one subscription id. Its methods are called one at a time.
type receiver interface {
	receive(*nostr.RelayMessage)
	markLoss()  // an event may have been skipped
	fail(error) // nothing follows
}

// call is a REQ, FEED, COUNT or NEG-OPEN that has not ended.
type call struct {
	verb         nostr.Verb
	receiver     receiver
	ended        atomic.Bool
	size         atomic.Int64 // of its latest message
	answered     atomic.Bool
	echoText     string // see extractEchoText
	isQuery      bool   // it is a page or a count
	isPersistent bool   // it is meant to stay open after its EOSE
	isolated     bool   // it is the only query on its connection

	// Set when it is opened.
	id              string
	number          uint64
	depth           int // the subscriptions open on the connection, this one included
	depthWithCounts int // the same with counts, which use a subscription slot on some relays
}

// open gives the call an id and sends the message that encode makes for it.
func (c *Conn) open(ctx context.Context, k *call, encode func(id string) []byte) error {
	k.number = c.lastCall.Add(1)
	k.id = strconv.FormatUint(k.number, 36)
	return c.sendRequest(ctx, k, encode(k.id))
}

// openFilters opens a REQ or COUNT.
func (c *Conn) openFilters(ctx context.Context, k *call, filters ...nostr.Filter) error {
	k.echoText = extractEchoText(filters)
	return c.open(ctx, k, func(id string) []byte { return nostr.AppendRequest(nil, k.verb, id, filters...) })
}

// sendRequest sends a call's first message, or a further one.
func (c *Conn) sendRequest(ctx context.Context, k *call, message []byte) error {
	if limit := c.limits().message; len(message) > limit {
		return fmt.Errorf("%w: message size %d exceeds archive limit %d", ErrTooLarge, len(message), limit)
	}
	if err := c.lockWithCapacity(ctx); err != nil {
		return err
	}
	defer c.mu.Unlock()
	if k.ended.Load() {
		return nil // its receiver gets the cause
	}
	if c.calls[k.id] == nil {
		if c.calls[k.id] = k; k.isPersistent {
			c.persistent.Add(1)
		}
		k.depth = c.countCalls(nostr.VerbReq)
		k.depthWithCounts = k.depth + c.countCalls(nostr.VerbCount)
	}
	if k.echoText != "" {
		c.echoDeadline = time.Now().Add(c.archive.cfg.getStepTimeout())
	}
	k.size.Store(int64(len(message)))
	k.answered.Store(false)
	c.enqueue(message)
	return nil
}

// countCalls is called with mu held.
func (c *Conn) countCalls(verb nostr.Verb) (n int) {
	for _, k := range c.calls {
		if k.verb == verb {
			n++
		}
	}
	return n
}

func (c *Conn) isOpen(id string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls[id] != nil
}

func (c *Conn) openCalls() []*call {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.calls))
}

// finish ends the call, and reports whether it was still open. With sendClose, the archive is asked to end it too.
func (c *Conn) finish(k *call, sendClose bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.ended.Swap(true) || c.calls[k.id] == nil {
		return false
	}
	if delete(c.calls, k.id); k.isPersistent {
		c.persistent.Add(-1)
	}
	if sendClose {
		verb := nostr.VerbClose
		if k.verb == nostr.VerbNegOpen {
			verb = nostr.VerbNegClose
		}
		c.enqueue(nostr.AppendMessage(nil, verb, k.id)) // needs no capacity: there is at most one for each call
	}
	return true
}

func (c *Conn) deliver(k *call, notify func()) {
	c.delivering.Lock()
	defer c.delivering.Unlock()
	if !k.ended.Load() {
		notify()
	}
}

// abort ends the call and passes cause to its receiver.
func (c *Conn) abort(k *call, cause error) { c.deliver(k, func() { c.failCall(k, cause, true) }) }

// failCall is finish, and passes cause to the receiver. For a Subscription, the caller holds delivering.
func (c *Conn) failCall(k *call, cause error, sendClose bool) {
	if c.finish(k, sendClose) {
		k.receiver.fail(cause)
	}
}

// replies is the receiver of a call that gets one message for each that it sends.
type replies struct {
	verb    nostr.Verb
	next    chan nostr.RelayMessage
	failure chan error
}

func newReplyReceiver(verb nostr.Verb) *replies {
	return &replies{verb: verb, next: make(chan nostr.RelayMessage, 1), failure: make(chan error, 1)}
}

func (r *replies) receive(m *nostr.RelayMessage) {
	if m.Verb == r.verb && len(r.next) == 0 {
		r.next <- *m
	}
}

func (r *replies) markLoss() {}

func (r *replies) fail(err error) {
	if len(r.failure) == 0 { // the calls of one roundTrip share r
		r.failure <- err
	}
}

// waitForReply waits on a call whose receiver is a *replies.
func (c *Conn) waitForReply(ctx context.Context, k *call) (m nostr.RelayMessage, err error) {
	r := k.receiver.(*replies)
	select {
	case m = <-r.next:
	case err = <-r.failure:
	case <-ctx.Done():
		err = c.reportContextError(ctx)
	}
	return m, err
}
