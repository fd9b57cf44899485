package gossip

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/r3labs/sse/v2"
	"golang.org/x/time/rate"

	"github.com/perch/perch/internal/wait"
)

// ackInterval batches the acknowledgements of a busy feed. AwaitApplied may wait that long.
const ackInterval = 10 * time.Millisecond

var (
	errFeedTimeout = errors.New("the peer's feed timed out")
	errNotApplied  = errors.New("an entry was not applied")
)

// subscribe follows the member's feed until e.ctx ends.
func (e *endpoint) subscribe() {
	e.peer.inboxWriter.Lock() // an earlier subscription may still be applying an entry
	defer e.peer.inboxWriter.Unlock()
	var workers sync.WaitGroup
	workers.Go(e.runAckLoop)
	workers.Go(e.runCatchUpLoop)
	e.runReadLoop()
	workers.Wait()
	if c := e.cluster; c.registry.subscriptions.Context.Err() != nil {
		// After a restart, this node resumes from the position that the source stores.
		e.acknowledge(context.Background(), c.cfg.Timing.Retry)
	}
}

// runWhenDue calls step when due is raised and once per interval, until e.ctx ends.
// step returns the minimum delay before its next call.
func (e *endpoint) runWhenDue(due wait.Signal, interval time.Duration, step func() time.Duration) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-e.ctx.Done():
		case <-due:
		case <-ticks:
		}
		if e.ctx.Err() != nil || !wait.For(e.ctx, step()) {
			return
		}
	}
}

func (e *endpoint) runReadLoop() {
	c, retryDelays := e.cluster, e.cluster.cfg.Timing.newBackoff()
	warnings := rate.Sometimes{Interval: time.Minute}
	for delay := time.Duration(0); wait.For(e.ctx, delay); delay = retryDelays.NextBackOff() {
		target, start := e.newRoute(), time.Now()
		appliedCount, err := target.readFeed()
		e.peer.updateInbox(func(b *inbox) { b.isConnected = false })
		switch {
		case e.ctx.Err() != nil:
		case errors.Is(err, errOtherGroup):
			if e.peer.inbox.Load().refusedIn != target.generation {
				e.peer.updateInbox(func(b *inbox) { b.refusedIn = target.generation })
				c.cfg.Log.Warn("a cluster member belongs to another group, so nothing is shared with it", "peer", e.peer.name)
			}
		case errors.Is(err, errNotApplied):
			c.metrics.recordDrop(dropEntryNotApplied)
			warnings.Do(func() { c.cfg.Log.Warn("a peer's feed is blocked", "peer", e.peer.name, "error", err) })
		default:
			c.metrics.recordDrop(dropFeedBroken)
			c.cfg.Log.Debug("a peer's feed broke", "peer", e.peer.name, "error", err)
		}
		if appliedCount > 0 || time.Since(start) > c.cfg.Timing.Timeout {
			retryDelays.Reset()
		}
	}
}

// readFeed follows one connection to its end. An entry that cannot be applied ends
// it too: the next one requests that entry again, unless the source has evicted it.
func (r route) readFeed() (appliedCount int, err error) {
	timeout := r.cluster.cfg.Timing.Timeout
	connection, cancel := context.WithCancelCause(r.ctx)
	defer cancel(nil)
	idleTimer := time.AfterFunc(timeout, func() { cancel(errFeedTimeout) })
	defer idleTimer.Stop()

	state, requestedAt := r.peer.inbox.Load(), time.Now()
	response, err := r.call(connection, r.newCallHeader(callFeed, state), nil)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()

	events := sse.NewEventStreamReader(wait.IdleReader{ReadCloser: response.Body, Timer: idleTimer, Timeout: timeout}, maxFrameSize)
	for err == nil && r.ctx.Err() == nil {
		var f frame
		switch f, err = readFrame(events, &r.peer.received); {
		case err != nil:
		case r.isStale():
			err = errGroupChanged
		case f.kind == kindResume:
			err = r.resume(f, requestedAt)
		case f.kind == kindEntry:
			if err = r.applyEntry(f); err == nil {
				appliedCount++
			}
		}
	}
	return appliedCount, err
}

// newCallHeader reports state to its source.
func (r route) newCallHeader(call string, state *inbox) callHeader {
	reached := state.position
	reached.ResyncID = r.peer.completedResync.Load()
	isWiped := state.joinedIn != generation{} && state.joinedIn != r.generation
	return callHeader{Call: call, Position: reached, IsWiped: isWiped}
}

// resume applies a frame of kindResume from a feed that was requested at requestedAt.
func (r route) resume(f frame, requestedAt time.Time) error {
	state := &inbox{clock: new(sourceClock), isConnected: true, joinedIn: r.generation}
	if err := json.Unmarshal(f.data, &state.position); err != nil {
		return err
	}
	if previous := r.peer.inbox.Load(); previous.clock != nil && previous.position.Epoch == state.position.Epoch {
		state.clock = previous.clock
	}
	state.clock.observe(requestedAt, f.clock)
	r.peer.inbox.Store(state)
	r.peer.ackDue.Raise()
	r.peer.catchUpDue.Raise()
	return nil
}

func (r route) applyEntry(f frame) error {
	c, state, now := r.cluster, r.peer.inbox.Load(), time.Now()
	if !state.isConnected || f.seq != state.position.Seq+1 {
		return fmt.Errorf("entry %d is out of order", f.seq)
	}
	c.cfg.Memory.ForceReserve(int64(len(f.data)))
	defer c.cfg.Memory.Release(int64(len(f.data)))
	if err := c.cfg.Replica.Receive(r.ctx, f.data, now.Add(-state.clock.estimateAge(now, f.clock))); err != nil {
		return fmt.Errorf("%w: %w", errNotApplied, err)
	}
	r.peer.updateInbox(func(b *inbox) { b.position.Seq = f.seq })
	r.peer.ackDue.Raise()
	c.metrics.received.Inc()
	return nil
}

// runAckLoop also runs while the feed is idle: the source uses acks as
// heartbeats, and its replies correct the drift between the two clocks.
func (e *endpoint) runAckLoop() {
	e.runWhenDue(e.peer.ackDue, e.cluster.cfg.Timing.Heartbeat, func() time.Duration {
		e.acknowledge(e.ctx, e.cluster.cfg.Timing.Timeout/2)
		return ackInterval
	})
}

func (e *endpoint) acknowledge(ctx context.Context, timeout time.Duration) {
	target, state, requestedAt := e.newRoute(), e.peer.inbox.Load(), time.Now()
	if !state.isSameGroup(target.generation) {
		return
	}
	reply, err := target.exchange(ctx, timeout, target.newCallHeader(callAck, state), nil)
	if err == nil && len(reply) == 8 { // a failed acknowledgement is superseded by the next
		state.clock.observe(requestedAt, time.Duration(binary.BigEndian.Uint64(reply)))
	}
}
