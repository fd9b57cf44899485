package gossip

import (
	"context"
	"time"

	"golang.org/x/time/rate"
)

func (e *endpoint) runCatchUpLoop() {
	c, retryDelays := e.cluster, e.cluster.cfg.Timing.newBackoff()
	warnings := rate.Sometimes{Interval: time.Minute}
	e.runWhenDue(e.peer.catchUpDue, c.cfg.Timing.AntiEntropy, func() time.Duration {
		if err := e.newRoute().catchUp(); err == nil {
			retryDelays.Reset()
		} else if e.ctx.Err() == nil {
			c.metrics.catchUps.WithLabelValues("failed").Inc()
			warnings.Do(func() { c.cfg.Log.Warn("catching up with a peer failed", "peer", e.peer.name, "error", err) })
			e.peer.catchUpDue.Raise()
		}
		return retryDelays.NextBackOff()
	})
}

// catchUp runs Replica.CatchUp if a resync is pending, with one peer at a time, and otherwise an anti-entropy round.
func (r route) catchUp() error {
	c := r.cluster
	if r.peer.getPendingResync(r.generation) == 0 {
		if state := r.peer.inbox.Load(); !state.isConnected || !state.isSameGroup(r.generation) {
			return nil
		}
		return c.cfg.Replica.Reconcile(r.ctx, r.ask)
	}
	if err := c.catchUpSlot.Reserve(r.ctx, 1); err != nil {
		return err
	}
	defer c.catchUpSlot.Release(1)
	resyncID := r.peer.getPendingResync(r.generation) // it covers any gap during the wait
	if err := c.cfg.Replica.CatchUp(r.ctx, r.ask); err != nil {
		return err
	}
	r.peer.completedResync.Store(resyncID)
	r.peer.ackDue.Raise()
	c.metrics.catchUps.WithLabelValues("done").Inc()
	return nil
}

func (r route) ask(ctx context.Context, request []byte) ([]byte, error) {
	switch {
	case len(request) > MaxMessage:
		return nil, errTooLarge
	case r.isStale():
		return nil, errGroupChanged
	}
	answer, err := r.exchange(ctx, r.cluster.cfg.Timing.getAskTimeout(), callHeader{Call: callAsk}, request)
	if err != nil {
		return nil, err
	}
	r.peer.sent.Add(int64(len(request)))
	r.peer.received.Add(int64(len(answer)))
	if r.isStale() {
		return nil, errGroupChanged
	}
	return answer, nil
}
