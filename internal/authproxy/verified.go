package authproxy

import (
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/perch/perch/nostr"
)

const maxVerifiedBytes = 4 << 20

// verifiedEventCache is the events that dedicated connections have carried lately. One
// event arrives on each connection that listens for it, and is verified and kept once.
type verifiedEventCache struct {
	mu     sync.Mutex
	events *simplelru.LRU[nostr.ID, *nostr.Event]
	bytes  int
}

// Verify returns the first copy of the event that a dedicated connection carried, or nil if its signature is invalid.
func (p *Pool) Verify(e *nostr.Event) *nostr.Event {
	if cached := p.verified.getOrAdd(e, false); cached != nil || !e.Verify() {
		return cached
	}
	return p.verified.getOrAdd(e, true)
}

// getOrAdd returns an earlier copy of e. If there is none and e is valid, it adds and returns e.
func (c *verifiedEventCache) getOrAdd(e *nostr.Event, isValid bool) *nostr.Event {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.events == nil {
		c.events, _ = simplelru.NewLRU(math.MaxInt, func(_ nostr.ID, evicted *nostr.Event) { c.bytes -= len(evicted.JSON) })
	}
	if cached, ok := c.events.Get(e.ID); ok && cached.JSON == e.JSON {
		return cached
	}
	if !isValid {
		return nil
	}
	c.events.Remove(e.ID) // a copy with another signature
	c.events.Add(e.ID, e)
	for c.bytes += len(e.JSON); c.bytes > maxVerifiedBytes; {
		c.events.RemoveOldest()
	}
	return e
}
