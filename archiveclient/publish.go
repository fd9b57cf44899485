package archiveclient

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// pendingVerdict is an event that has been sent and has no OK yet.
type pendingVerdict struct {
	event   *nostr.Event
	verb    nostr.Verb
	waiters int // guarded by the connection's mu
	done    chan struct{}
	verdict nostr.Verdict
}

// Publish sends an event and returns the archive's verdict. An error means that none came.
// An ephemeral event also counts as accepted once the archive broadcasts it.
func (c *Conn) Publish(ctx context.Context, e *nostr.Event) (nostr.Verdict, error) {
	return c.submit(ctx, nostr.VerbEvent, e)
}

// Authenticate sends the answer to a challenge and returns the archive's verdict.
func (c *Conn) Authenticate(ctx context.Context, e *nostr.Event) (nostr.Verdict, error) {
	c.authenticated.Store(true)
	return c.submit(ctx, nostr.VerbAuth, e)
}

// submit keeps one message in flight for each id, since an OK names nothing else.
// Callers with the very same event share its verdict. One with another signature
// waits, so that the refusal of a forged copy is not attributed to the valid event.
func (c *Conn) submit(ctx context.Context, verb nostr.Verb, e *nostr.Event) (nostr.Verdict, error) {
	ctx, cancel := c.archive.withDefaultTimeout(ctx)
	defer cancel()
	message := nostr.AppendPublish(nil, verb, e)
	if limit := c.archive.getInfo().Limitation.MaxMessageLength; limit > 0 && len(message) > limit {
		return nostr.Verdict{}, fmt.Errorf("%w: message size %d exceeds archive limit %d", ErrTooLarge, len(message), limit)
	}
	var echoed wait.Signal
	if verb == nostr.VerbEvent && e.Kind.Ephemeral() {
		var unregister func()
		echoed, unregister = c.archive.echoes.register(e)
		defer unregister()
	}
	for {
		if err := c.lockWithCapacity(ctx); err != nil {
			return nostr.Verdict{}, err
		}
		p := c.verdicts[e.ID]
		if p == nil {
			p = &pendingVerdict{event: e, verb: verb, done: make(chan struct{})}
			c.verdicts[e.ID] = p
			c.enqueue(message)
		}
		p.waiters++
		c.mu.Unlock()
		var err error
		select {
		case <-p.done:
		case <-echoed:
		case <-c.done:
			err = c.Err()
		case <-ctx.Done():
			err = c.reportContextError(ctx)
		}
		if !c.stopWaiting(p) {
			return nostr.Verdict{Accepted: err == nil}, err // without an error, it was echoed
		}
		if p.verb == verb && p.event.JSON == e.JSON {
			return p.verdict, nil
		}
	}
}

// stopWaiting removes one waiter from p, and reports whether p has its verdict.
func (c *Conn) stopWaiting(p *pendingVerdict) (hasVerdict bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	hasVerdict = c.verdicts[p.event.ID] != p
	if p.waiters--; p.waiters == 0 && !hasVerdict {
		delete(c.verdicts, p.event.ID)
	}
	return hasVerdict
}

func (c *Conn) recordVerdict(id nostr.ID, verdict nostr.Verdict) {
	if !verdict.Accepted {
		verdict = nostr.ParseRefusal(verdict.Message).Verdict() // with a prefix that clients can read
		if verdict.Prefix() == nostr.PrefixAuthRequired {
			c.archive.recordUsesAuth()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.verdicts[id]
	if p == nil {
		c.archive.meter.dropped(dropUnsolicited, 1)
		return
	}
	delete(c.verdicts, id)
	p.verdict = verdict
	close(p.done)
}

// echoRegistry notifies the publishers of an ephemeral event that the archive has broadcast it.
// Some relays send no OK for such an event. The key is the event's JSON, so that a copy
// with a forged signature is not accepted along with the original.
type echoRegistry struct {
	mu      sync.Mutex
	waiters map[string][]wait.Signal
}

// register returns a signal that is raised when the archive sends e on any connection.
func (r *echoRegistry) register(e *nostr.Event) (echoed wait.Signal, unregister func()) {
	echoed = wait.NewSignal()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiters[e.JSON] = append(r.waiters[e.JSON], echoed)
	return echoed, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.waiters[e.JSON] = slices.DeleteFunc(r.waiters[e.JSON], func(s wait.Signal) bool { return s == echoed })
		if len(r.waiters[e.JSON]) == 0 {
			delete(r.waiters, e.JSON)
		}
	}
}

func (r *echoRegistry) notify(e *nostr.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, echoed := range r.waiters[e.JSON] {
		echoed.Raise()
	}
}
