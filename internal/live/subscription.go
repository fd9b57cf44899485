package live

import (
	"context"
	"slices"
	"sync"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// Subscription is one open REQ or FEED.
//
// It joins the index before its stored answer is read, and queues new events until
// that has been sent. So none is lost between the two, and the sent log drops those
// that are in both.
type Subscription struct {
	ID      string
	Filters []nostr.Filter

	client      *Client
	entry       Entry
	filterBytes int

	// sending is held while the sink takes a stored part, which may take long. It is taken before mu.
	sending sync.Mutex
	end     End // guarded by sending; a field, so that a hit does not allocate it

	mu      sync.Mutex
	phase   phase
	queued  budget.Queue[*nostr.Event]
	sent    sentLog
	tracker Tracker
	ctx     context.Context
	cancel  context.CancelFunc
}

type phase uint8

const (
	phaseStored     phase = iota
	phaseLive             // the stored answer has been sent
	phaseOverflowed       // it has lost new events, and is about to be closed
	phaseClosed
)

// Tracker is the state of a backend that can lose or repeat live events, for one subscription.
type Tracker interface {
	// StoredAnswerSent is called at the end of Finish.
	StoredAnswerSent()
}

// SetTracker must precede Finish. It also makes the subscription deduplicate live events.
func (sub *Subscription) SetTracker(tracker Tracker) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.tracker = tracker
}

// Tracker returns what was given to SetTracker, or nil.
func (sub *Subscription) Tracker() Tracker {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	return sub.tracker
}

// Context returns a context that ends when the subscription closes.
func (sub *Subscription) Context() context.Context {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.ctx == nil {
		if sub.ctx, sub.cancel = context.WithCancel(sub.client.hub.workers.Context); sub.phase == phaseClosed {
			sub.cancel()
		}
	}
	return sub.ctx
}

// Deliver takes an event from the index, if the client may receive it.
func (sub *Subscription) Deliver(e *nostr.Event) {
	if sub.client.access.MayReceive(e) {
		sub.Push(e)
	}
}

// ExpectDedicated says that events will also come by Push, which needs a longer sent log.
func (sub *Subscription) ExpectDedicated() {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.sent.hasDedicated = true
}

// Push sends a new event, or queues it until the stored answer has been sent.
func (sub *Subscription) Push(e *nostr.Event) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	switch hub := sub.client.hub; {
	case sub.phase == phaseLive:
		sub.sendLive(e)
	case sub.phase != phaseStored:
	case int(sub.queued.Bytes())+len(e.JSON) > hub.limits.Load().MaxQueueBytes:
		sub.phase = phaseOverflowed
		sub.queued.Clear()
		hub.refusals.Record(refusal.SlowReader)
		sub.client.sink.Disconnect("more new events wait for this connection than its limit (max-live-queue)")
	case sub.queued.Bytes() > budget.HeavyBytes && hub.memory.IsShort(): // it may be waiting for an archive, and not be slow
		sub.phase = phaseOverflowed
		sub.queued.Clear()
		hub.workers.Go(func() { sub.CloseWith(hub.memory.Refuse()) })
	default:
		sub.queued.ForcePush(e)
	}
}

// sendLive needs mu held.
func (sub *Subscription) sendLive(e *nostr.Event) {
	if sub.tracker != nil && sub.sent.addLive(e) {
		sub.sent.trim()
	} else if sub.tracker != nil || sub.sent.has(e) {
		return
	}
	sub.client.hub.liveEvents.Inc()
	sub.client.sink.Live(sub.ID, e)
}

// Send sends those of the stored events, newest first, that were not sent before.
func (sub *Subscription) Send(events []*nostr.Event) {
	sub.sending.Lock()
	defer sub.sending.Unlock()
	sub.sendStored(sub.recordStored(events), nil)
}

// Replay sends a feed's stored events. They are too many to record, and its follower tolerates duplicates.
func (sub *Subscription) Replay(events []*nostr.Event) {
	sub.sending.Lock()
	defer sub.sending.Unlock()
	if sub.Context().Err() == nil {
		sub.sendStored(events, nil)
	}
}

// SendEarly is Send for the start of an answer that is still being fetched. It never
// waits for the client: what it skips comes with the rest.
func (sub *Subscription) SendEarly(events []*nostr.Event) {
	send := func() {
		defer sub.sending.Unlock()
		sub.sendStored(sub.recordStored(events), nil)
	}
	if sub.sending.TryLock() && !sub.client.hub.workers.Go(send) {
		sub.sending.Unlock()
	}
}

// recordStored returns the events to send: those that are new, or none if the subscription is closed.
func (sub *Subscription) recordStored(events []*nostr.Event) []*nostr.Event {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.phase == phaseClosed {
		return nil
	}
	return sub.sent.addStored(events)
}

// sendStored needs sending held.
func (sub *Subscription) sendStored(events []*nostr.Event, end *End) {
	if c := sub.client; len(events) > 0 || end != nil {
		bytes := c.hub.RecordServed(events)
		c.sendingBytes.Add(bytes)
		c.sink.Stored(sub.ID, events, end)
		c.sendingBytes.Add(-bytes)
	}
}

// Finish sends the rest of the stored answer and its end, then the queued live events.
func (sub *Subscription) Finish(answer Answer) {
	if tracker := sub.finish(answer); tracker != nil {
		tracker.StoredAnswerSent()
	}
}

func (sub *Subscription) finish(answer Answer) Tracker {
	sub.sending.Lock()
	defer sub.sending.Unlock()
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.phase != phaseClosed {
		events := sub.sent.addStored(answer.Events)
		sub.end = answer.End
		sub.mu.Unlock()
		sub.sendStored(events, &sub.end)
		sub.mu.Lock()
	}
	if sub.phase != phaseStored {
		return nil
	}
	sub.phase = phaseLive
	for _, e := range sub.queued.TakeAll() {
		sub.sendLive(e)
	}
	return sub.tracker
}

// DiscardQueued drops the live events queued so far, which the stored answer is going to include.
func (sub *Subscription) DiscardQueued() {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.queued.Clear()
}

// SendPosition sends a feed's cursor, unless its stored events are still being sent.
func (sub *Subscription) SendPosition(cursor string) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.phase == phaseLive {
		sub.client.sink.Position(sub.ID, cursor)
	}
}

// FreezeSentLog stops or resumes the dropping of old events from the sent log.
func (sub *Subscription) FreezeSentLog(isFrozen bool) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.sent.isFrozen = isFrozen
	sub.sent.trim()
}

// ListUnsent returns those of the events that are not in the sent log, and the log's state.
func (sub *Subscription) ListUnsent(events []*nostr.Event) ([]*nostr.Event, SentStats) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(events), sub.sent.has), sub.sent.SentStats
}

// close ends the subscription, and returns once the sink gets no more calls for it.
func (sub *Subscription) close() {
	sub.stop()
	sub.sending.Lock()
	defer sub.sending.Unlock()
	sub.end = End{}
}

// CloseWith ends the subscription from the node's side, and tells the client why,
// after any stored part that is being sent. It does not wait for the client.
func (sub *Subscription) CloseWith(why nostr.Refusal) {
	switch {
	case !sub.stop():
	case sub.sending.TryLock():
		sub.sendClosed(why)
	default:
		sub.client.hub.workers.Go(func() {
			sub.sending.Lock()
			sub.sendClosed(why)
		})
	}
}

// sendClosed unlocks sending. It sends nothing if the client has closed or reused the id meanwhile.
func (sub *Subscription) sendClosed(why nostr.Refusal) {
	defer sub.sending.Unlock()
	c := sub.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.subs[sub.ID] == sub {
		delete(c.subs, sub.ID)
		c.sink.Closed(sub.ID, why)
	}
}

// stop reports whether the subscription was still open.
func (sub *Subscription) stop() bool {
	c := sub.client
	sub.mu.Lock()
	if sub.phase == phaseClosed {
		sub.mu.Unlock()
		return false
	}
	sub.phase, sub.sent = phaseClosed, sentLog{}
	sub.queued.Clear()
	if sub.cancel != nil {
		sub.cancel()
	}
	sub.mu.Unlock()
	c.hub.index.Remove(&sub.entry)
	c.hub.openCount.Dec()
	c.filterBytes.Release(int64(sub.filterBytes))
	return true
}
