package coveredcache

import "github.com/perch/perch/nostr"

const (
	// coverageDivisor bounds coverage to that fraction of Config.MaxBytes.
	coverageDivisor = 10
	// evictionBatchBytes bounds what is evicted each time that readers are excluded.
	evictionBatchBytes = 32 << 10
)

// Pin excludes events from eviction until Release, and with them the coverage
// that is granted after its creation. It is not safe for concurrent use.
type Pin struct {
	cache     *Cache
	createdAt int64
	ids       []nostr.ID
}

// NewPin returns a Pin of no events.
func (c *Cache) NewPin() *Pin {
	pin := &Pin{cache: c, createdAt: c.Now()}
	c.pinsMu.Lock()
	defer c.pinsMu.Unlock()
	c.pins[pin] = struct{}{}
	return pin
}

// Add pins more events, which need not be stored yet.
func (p *Pin) Add(events []*nostr.Event) {
	for _, e := range events {
		p.ids = append(p.ids, e.ID)
	}
	p.cache.store.Pin(p.ids[len(p.ids)-len(events):]...)
}

// Set pins events in place of those pinned so far.
func (p *Pin) Set(events []*nostr.Event) {
	previous := p.ids
	p.ids = make([]nostr.ID, 0, len(events))
	p.Add(events)
	p.cache.store.Unpin(previous...)
}

// Release ends the pin. It does not evict.
func (p *Pin) Release() {
	p.Set(nil)
	p.cache.pinsMu.Lock()
	defer p.cache.pinsMu.Unlock()
	delete(p.cache.pins, p)
}

func (c *Cache) findOldestPinTime() int64 {
	c.pinsMu.Lock()
	defer c.pinsMu.Unlock()
	oldest := int64(nostr.Forever)
	for pin := range c.pins {
		oldest = min(oldest, pin.createdAt)
	}
	return oldest
}

// Evict brings the cache within its size limit, as far as pins allow. It returns the JSON bytes of the evicted events.
func (c *Cache) Evict() (evictedBytes int64) {
	c.write(func() { evictedBytes = c.evictEvents(c.getLimit() - c.trimCoverage()) })
	return evictedBytes
}

// trimCoverage returns the bytes of coverage that count against the size limit.
func (c *Cache) trimCoverage() (bytes int64) {
	for _, a := range c.archives {
		limit := c.config.MaxBytes / coverageDivisor / int64(len(c.archives))
		for isDone := a.coverage.Bytes() <= limit; !isDone; {
			keepFrom := c.findOldestPinTime()
			c.excludeReaders(func() { isDone = a.coverage.Trim(limit-limit/32, keepFrom) })
		}
		bytes += min(a.coverage.Bytes(), limit)
	}
	return bytes
}

func (c *Cache) evictEvents(limit int64) (evictedBytes int64) {
	for used := c.store.Stats().Bytes; used > limit; used = c.store.Stats().Bytes {
		c.mu.Lock()
		victims := c.store.Evict(max(limit, used-evictionBatchBytes))
		for _, victim := range victims {
			evictedBytes += victim.Event.Size()
			for _, a := range c.archives {
				a.coverage.RevokeEvent(victim.Event)
			}
		}
		c.mu.Unlock()
		if len(victims) == 0 { // the rest is pinned
			break
		}
	}
	return evictedBytes
}

func (c *Cache) getLimit() int64 { return c.config.MaxBytes - c.shrunkBytes.Load() }

// GetExcessBytes returns the bytes by which pins keep the cache over its size limit.
func (c *Cache) GetExcessBytes() int64 { return c.store.Stats().Bytes - c.getLimit() }

// GetShrunkBytes returns by how much Shrink has lowered the size limit.
func (c *Cache) GetShrunkBytes() int64 { return c.shrunkBytes.Load() }

// Shrink lowers the size limit by bytes, or raises it again if bytes is negative, keeping the total
// reduction within maxFraction of Config.MaxBytes. It reports whether it may have changed. It does not evict.
func (c *Cache) Shrink(bytes int64, maxFraction float64) bool {
	size := c.config.MaxBytes
	for {
		before := c.shrunkBytes.Load()
		after := before + bytes
		if bytes > 0 {
			allowed := min(bytes, int64(float64(size)*maxFraction)-before)
			if allowed <= 0 {
				return false
			}
			after = max(before, size-c.store.Stats().Bytes) + allowed // lowering an unused part of the limit frees nothing
		}
		if c.shrunkBytes.CompareAndSwap(before, min(max(after, 0), size-size/4)) {
			return bytes > 0 || before > 0
		}
	}
}

// GetCoverageSize returns the keys and bytes of all coverage.
func (c *Cache) GetCoverageSize() (keyCount int, bytes int64) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, a := range c.archives {
		keyCount, bytes = keyCount+a.coverage.Len(), bytes+a.coverage.Bytes()
	}
	return keyCount, bytes
}
