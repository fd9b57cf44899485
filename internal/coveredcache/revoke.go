package coveredcache

import (
	"slices"
	"sort"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

// RevokeEvent revokes all coverage that includes the event.
func (c *Cache) RevokeEvent(e *nostr.Event) {
	c.write(func() { c.revoke(e, c.Now()) })
}

// revoke takes mu only if some coverage includes the event. The caller holds writeMu.
func (c *Cache) revoke(e *nostr.Event, now int64) {
	for _, a := range c.archives {
		if a.coverage.Covers(e, now) {
			c.excludeReaders(func() { a.coverage.RevokeEvent(e) })
		}
	}
}

// RevokeFilter revokes all coverage of the filter's keys.
func (c *Cache) RevokeFilter(filter *nostr.Filter) {
	for index := range c.archives {
		c.updateArchive(index, func(a *archive) { a.coverage.RevokeFilter(filter) })
	}
}

// RevokeArchive revokes all of the archive's coverage.
func (c *Cache) RevokeArchive(index int) {
	c.updateArchive(index, func(a *archive) { a.coverage.Clear() })
}

// Remove removes the event and the coverage that includes it. It returns false if the cache is closed.
func (c *Cache) Remove(e *nostr.Event) bool {
	return c.write(func() {
		c.revoke(e, c.Now())
		c.store.Remove(e.ID)
	})
}

// Unmark removes the archive's mark from the events that match the filter. It revokes
// all of the archive's coverage if there are any such events, or if mustRevoke.
func (c *Cache) Unmark(index int, filter *nostr.Filter, mustRevoke bool) {
	a := c.archives[index]
	events := slices.Collect(c.store.Each(filter, &cache.View{Archives: a.getSet()}))
	if len(events) == 0 && !mustRevoke {
		return
	}
	c.write(func() {
		c.excludeReaders(a.coverage.Clear)
		for _, e := range events {
			c.store.Unmark(e.ID, a.getSet())
		}
	})
}

type purge struct {
	filter   *nostr.Filter
	at       int64 // on the clock of Cache.Now
	unixTime int64
}

// Purge removes the events that match the filter and their coverage, so that the next
// query asks the archives. age is the time since the purge was issued.
func (c *Cache) Purge(filter *nostr.Filter, age time.Duration) (removedCount int) {
	c.write(func() {
		now := c.Now()
		c.journal.arrivals.Clear()
		c.journal.completeAfter = now // fetches in progress grant no coverage
		if age < c.getPurgeWindow() {
			c.purges = append(slices.Clone(c.listPurges(0, now)), purge{filter, now, c.config.Now().Unix()})
		}
		c.excludeReaders(func() {
			for _, a := range c.archives {
				if filter.Values() == 0 {
					a.coverage.Clear()
				} else {
					a.coverage.RevokeFilter(filter)
				}
			}
		})
	})
	// The scan holds no lock. If it finds an event that was fetched after the purge, that costs a miss.
	for e := range c.store.Each(filter, nil) {
		if !c.Remove(e) {
			break
		}
		removedCount++
	}
	return removedCount
}

// getPurgeWindow returns for how long data that predates a purge may still arrive.
func (c *Cache) getPurgeWindow() time.Duration { return max(journalSpan, c.config.FetchTimeout) }

// listPurges returns the purges that a page requested at start must not undo. It looks back no further
// than the purge window, since a purge does not block refetching, and a peer's hot set has no date. The caller holds writeMu.
func (c *Cache) listPurges(start, now int64) []purge {
	start = max(start, now-int64(c.getPurgeWindow()))
	return c.purges[sort.Search(len(c.purges), func(i int) bool { return c.purges[i].at >= start }):]
}

func matchesAny(purges []purge, e *nostr.Event) bool {
	return slices.ContainsFunc(purges, func(p purge) bool { return p.filter.Match(e) })
}

// mayPredatePurge reports whether a feed event may have been sent before a recent purge of it.
func (c *Cache) mayPredatePurge(e *nostr.Event, now int64) bool {
	return slices.ContainsFunc(c.listPurges(0, now), func(p purge) bool {
		// A purge of everything would otherwise exclude the whole feed.
		return p.filter.Match(e) && (p.filter.Values() > 0 || e.CreatedAt <= p.unixTime)
	})
}
