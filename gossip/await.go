package gossip

import (
	"context"
	"time"
)

// ackTracker measures how long a subscriber takes to acknowledge awaited entries.
type ackTracker struct {
	awaitedSeq   uint64 // the oldest awaited entry that is unacknowledged, or 0
	awaitedSince time.Time
	skipUntil    time.Time // set by an acknowledgement later than Timing.Ack
}

func (t *ackTracker) recordAck(seq uint64, timing *Timing) {
	if t.awaitedSeq == 0 || seq < t.awaitedSeq {
		return
	}
	if t.awaitedSeq = 0; time.Since(t.awaitedSince) > timing.Ack {
		t.skipUntil = time.Now().Add(timing.Timeout)
	}
}

// beginWait records that seq is awaited, and reports false if the subscriber is lagging.
func (t *ackTracker) beginWait(seq uint64, timing *Timing) bool {
	if t.awaitedSeq == 0 {
		t.awaitedSeq, t.awaitedSince = seq, time.Now()
	}
	return !time.Now().Before(t.skipUntil) && time.Since(t.awaitedSince) <= timing.Ack
}

// AwaitApplied returns once every connected, caught-up member has applied all
// that was shared before the call, or ctx ends. A member that takes longer than
// Timing.Ack is lagging: later calls skip it until Timing.Timeout after its last
// late acknowledgement.
func (c *Cluster) AwaitApplied(ctx context.Context) {
	l := c.feed
	stop := context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.progressed.Broadcast()
	})
	defer stop()
	l.lock()
	defer l.mu.Unlock()
	lastSeq := l.entries.LastPushed()
	var awaited []*logReader
	for _, r := range l.readers {
		if r.acked.ResyncID == 0 && r.acked.Seq < lastSeq && r.acks.beginWait(lastSeq, &c.cfg.Timing) {
			awaited = append(awaited, r)
		}
	}
	for _, r := range awaited {
		for l.isOpen(r) && r.acked.Seq < lastSeq && ctx.Err() == nil {
			l.progressed.Wait()
		}
	}
}
