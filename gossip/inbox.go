package gossip

import (
	"sync"
	"time"
)

// maxDrift is the reciprocal of the most that two monotonic clocks are assumed to
// differ in rate: NTP slews each by at most 500 parts per million.
const maxDrift = 1000

// sourceClock maps a source's monotonic clock to ours, always too early and
// never too late. An entry's age thus includes its time in the log, on the wire
// and in socket buffers, and is too high by about half a round trip.
type sourceClock struct {
	mu         sync.Mutex
	origin     time.Time // the source's clock read 0 no earlier than this
	measuredAt time.Time
}

// observe records a reading that the source made after requestedAt.
func (c *sourceClock) observe(requestedAt time.Time, reading time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if origin := requestedAt.Add(-reading); c.measuredAt.IsZero() || origin.After(c.estimateOrigin(requestedAt)) {
		c.origin, c.measuredAt = origin, requestedAt
	}
}

func (c *sourceClock) estimateOrigin(now time.Time) time.Time {
	return c.origin.Add(-now.Sub(c.measuredAt) / maxDrift)
}

func (c *sourceClock) estimateAge(now time.Time, stamp time.Duration) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return max(0, now.Sub(c.estimateOrigin(now))-stamp)
}

// inbox is an immutable snapshot of this node's state in one peer's feed. The
// state outlives connections, and the peer's absence from the cluster.
type inbox struct {
	position    position
	clock       *sourceClock // one for each epoch of the source
	isConnected bool
	joinedIn    generation // this node's generation when it last connected
	refusedIn   generation // and when the peer last replied that its group differs
}

// isSameGroup reports whether the peer's last reply accepted this node's current group.
func (b *inbox) isSameGroup(current generation) bool {
	return b.joinedIn == current && b.refusedIn != current
}

// updateInbox publishes a modified copy of the inbox. It requires inboxWriter.
func (p *peer) updateInbox(modify func(*inbox)) {
	updated := *p.inbox.Load()
	modify(&updated)
	p.inbox.Store(&updated)
}

// getPendingResync returns the resync ID that a catch-up would complete, or 0.
func (p *peer) getPendingResync(current generation) uint64 {
	if b := p.inbox.Load(); b.isSameGroup(current) && b.position.ResyncID != p.completedResync.Load() {
		return b.position.ResyncID
	}
	return 0
}
