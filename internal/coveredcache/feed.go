package coveredcache

import "github.com/perch/perch/nostr"

// kindChannelMetadata is replaceable at some relays and regular at others.
const kindChannelMetadata nostr.Kind = 41

// IsUncacheableKind reports whether relays differ in which events of the kind they keep,
// so that the feed cannot tell what an archive holds.
func IsUncacheableKind(k nostr.Kind) bool { return k.Ephemeral() || k == kindChannelMetadata }

// IsErasure reports whether the event is a deletion or a request to vanish.
func IsErasure(e *nostr.Event) bool {
	return e.Kind == nostr.KindDeletion || e.Kind == nostr.KindVanish
}

// FeedState says whether an archive's feed keeps the cache current. Coverage counts only while it is up.
type FeedState struct {
	IsUp bool
	// Since is the time from which the feed has missed nothing, or 0 if the archive has no feed.
	Since int64
}

// GetFeedState returns the state of the archive's feed.
func (c *Cache) GetFeedState(index int) FeedState {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.archives[index].feed
}

// StartFeed marks the feed as up. It keeps the archive's coverage, and returns
// true, only if the feed has resumed without a gap.
func (c *Cache) StartFeed(index int, resumed bool) (keptCoverage bool) {
	c.updateArchive(index, func(a *archive) {
		if keptCoverage = resumed && a.feed.Since != 0; !keptCoverage {
			a.coverage.Clear()
			a.feed.Since = c.Now()
		}
		a.feed.IsUp = true
	})
	return keptCoverage
}

// SuspendFeed marks the feed as down. Coverage is suspended, not revoked, since the feed may resume.
func (c *Cache) SuspendFeed(index int) {
	c.updateArchive(index, func(a *archive) { a.feed.IsUp = false })
}

// DisableFeed revokes the archive's coverage, and treats it as having no feed until StartFeed.
func (c *Cache) DisableFeed(index int) {
	c.updateArchive(index, func(a *archive) {
		a.coverage.Clear()
		a.feed = FeedState{}
	})
}

func (c *Cache) updateArchive(index int, change func(*archive)) {
	c.write(func() { c.excludeReaders(func() { change(c.archives[index]) }) })
}

// ApplyFeed stores events from the archive's feed. It returns false if the cache is closed.
func (c *Cache) ApplyFeed(index int, events []*nostr.Event) bool {
	return c.write(func() {
		now := c.Now()
		for _, e := range events {
			c.applyFeedEvent(c.archives[index], e, now)
		}
	})
}

// applyFeedEvent gives the event a higher eviction priority if coverage includes it. The caller holds writeMu.
func (c *Cache) applyFeedEvent(a *archive, e *nostr.Event, now int64) {
	source := a.newSource(now)
	switch {
	case IsUncacheableKind(e.Kind):
		c.journal.add(e.WithoutContent(), source)
		c.excludeReaders(func() { c.exclude(a, e, now) })
	case c.mayPredatePurge(e, now) && !c.Has(e.ID): // if it is stored, it was fetched after the purge
		c.skipFeedEvent(e, now)
		c.store.Supersede(e)
	default:
		c.journal.add(e, source)
		c.put(a, e, source, now, a.coverage.Covers(e, now))
	}
}

// SkipFeedEvent records that an event from a feed is not stored, at least for now.
func (c *Cache) SkipFeedEvent(e *nostr.Event) {
	c.write(func() { c.skipFeedEvent(e, c.Now()) })
}

func (c *Cache) skipFeedEvent(e *nostr.Event, now int64) {
	c.revoke(e, now)
	c.journal.completeAfter = now // fetches in progress may lack the event
}

// ApplyConfirmed follows the Commit of a page that was requested at requestedAt to confirm e.
// A purge or a feed break may have kept e out of the store, and then no coverage may include it.
func (c *Cache) ApplyConfirmed(index int, e *nostr.Event, requestedAt int64, isFromFeed bool) {
	c.write(func() {
		if now := c.Now(); isFromFeed && !matchesAny(c.listPurges(requestedAt, now), e) {
			c.applyFeedEvent(c.archives[index], e, now)
		} else if !c.Has(e.ID) {
			c.revoke(e, now)
		}
	})
}

// ApplyAccepted applies the effects of events that the archive has accepted, and may never serve.
func (c *Cache) ApplyAccepted(index int, events ...*nostr.Event) {
	c.write(func() {
		for _, e := range events {
			if IsErasure(e) {
				c.store.Supersede(e)
			} else if IsUncacheableKind(e.Kind) {
				c.excludeReaders(func() { c.exclude(c.archives[index], e, c.Now()) })
			}
		}
	})
}

// exclude makes the filters that may match an uncacheable event bypass the cache. The caller holds both locks.
func (c *Cache) exclude(a *archive, e *nostr.Event, now int64) {
	a.coverage.Exclude(e, now, now+int64(c.config.MaxAge))
}
