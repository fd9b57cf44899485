package coveredcache

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

const (
	// MaxIndexDelay is how long after broadcasting an event an archive may still omit it from pages.
	MaxIndexDelay = 5 * time.Second
	// MaxPeerDelay is the age from which a peer's page is not authoritative.
	MaxPeerDelay = 5 * time.Second
)

// Page is verified events that an archive served.
type Page struct {
	Events []*nostr.Event
	// RequestedAt is when the request was sent, on the clock of Cache.Now, or 0 if that is unknown.
	RequestedAt int64
	// Proof, unless nil, is a filter without a limit, all of whose matches are in Events.
	Proof      *nostr.Filter
	IsFromPeer bool
	// IsRestricted means that the archive serves no anonymous reader, so Events must not be stored.
	IsRestricted bool
}

// GetIndexDelay returns how long the cache allows an archive to index an event.
func (c *Cache) GetIndexDelay() time.Duration { return min(MaxIndexDelay, c.config.MaxAge/2) }

// Commit stores a page's events, reconciles them with the journal, and then grants its proof as
// coverage. It returns false if the cache is closed or the proof was not granted. It does not evict.
func (c *Cache) Commit(index int, page Page) (ok bool) {
	a := c.archives[index]
	unserved := c.listUnserved(a, &page)
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.closed {
		return false
	}
	now := c.Now()
	isCurrent := a.feed.IsUp && page.RequestedAt >= a.feed.Since && page.RequestedAt > c.journal.completeAfter
	isAuthoritative := isCurrent && (!page.IsFromPeer || now-page.RequestedAt < int64(MaxPeerDelay))
	replay := c.planReplay(a, &page)

	c.supersedeAll(replay.successors) // first, so that no scan sees a replaced event
	missing, uncacheable := c.storePage(a, &page, now, isAuthoritative)
	if page.Proof != nil {
		for _, match := range replay.matches {
			c.put(a, match.event, match.source, now, true)
		}
		c.supersedeAll(replay.successors)
		c.unmarkUnserved(a, unserved, page.RequestedAt, replay.unindexed)
	}
	uncacheable = append(uncacheable, replay.uncacheable...)

	c.mu.Lock()
	defer c.mu.Unlock()
	if page.Proof != nil && isCurrent {
		c.grant(a, &page, now, len(replay.unindexed) > 0)
	}
	for _, e := range missing {
		a.coverage.RevokeEvent(e)
	}
	for _, e := range uncacheable {
		c.exclude(a, e, now)
	}
	// The id of an uncacheable event stays uncovered.
	return page.Proof == nil || (isCurrent && (page.Proof.IDs == nil || len(uncacheable) == 0))
}

// listUnserved returns the archive's cached events that match the proof, and that the page lacks.
// It scans the store, so the caller holds no lock.
func (c *Cache) listUnserved(a *archive, page *Page) (unserved []*nostr.Event) {
	if page.Proof == nil {
		return nil
	}
	served := make(map[nostr.ID]bool, len(page.Events))
	for _, e := range page.Events {
		served[e.ID] = true
	}
	for e := range c.store.Each(page.Proof, &cache.View{Archives: a.getSet()}) {
		if !served[e.ID] {
			unserved = append(unserved, e)
		}
	}
	return unserved
}

// replay is the part of the journal that bears on one page.
type replay struct {
	// matches match the proof. The page may lack them because they arrived during
	// the fetch, or before it but were not indexed yet.
	matches     []arrival
	unindexed   map[nostr.ID]bool // the matches from before the fetch that the page does lack
	uncacheable []*nostr.Event    // like matches, but never stored
	successors  []arrival         // may replace or delete an event that the commit stores
}

func (c *Cache) planReplay(a *archive, page *Page) replay {
	r := replay{successors: c.journal.listSince(page.RequestedAt)}
	if page.Proof == nil {
		return r
	}
	arrivals := c.journal.listSince(min(page.RequestedAt, max(page.RequestedAt-int64(c.GetIndexDelay()), a.feed.Since)))
	for _, entry := range arrivals {
		switch e, isBeforeFetch := entry.event, entry.source.At < page.RequestedAt; {
		case !page.Proof.Match(e), isBeforeFetch && (!a.feed.IsUp || entry.source.Archives != a.getSet()):
		case IsUncacheableKind(e.Kind):
			if !isBeforeFetch {
				r.uncacheable = append(r.uncacheable, e)
			}
		case isBeforeFetch:
			if r.unindexed == nil {
				r.unindexed = map[nostr.ID]bool{}
			}
			if r.unindexed[e.ID] = true; !c.Has(e.ID) {
				r.successors = arrivals
			}
			fallthrough
		default:
			r.matches = append(r.matches, entry)
		}
	}
	for _, e := range page.Events {
		delete(r.unindexed, e.ID)
	}
	return r
}

func (c *Cache) supersedeAll(arrivals []arrival) {
	for _, entry := range arrivals {
		c.store.Supersede(entry.event)
	}
}

// storePage returns the events that it did not store and that the archive may still have.
// A page that is not authoritative, such as a peer's hot set or an answer from before a
// feed break, adds nothing to a covered range: the event may have been deleted since.
func (c *Cache) storePage(a *archive, page *Page, now int64, isAuthoritative bool) (missing, uncacheable []*nostr.Event) {
	source := a.newSource(page.RequestedAt)
	if page.RequestedAt <= c.journal.completeAfter {
		source.At = 0 // the journal may lack the event's successor
	}
	purges := c.listPurges(page.RequestedAt, now)
	for _, e := range page.Events {
		switch {
		case IsUncacheableKind(e.Kind):
			uncacheable = append(uncacheable, e)
		case c.config.Hidden.Has(e.Kind):
		case !page.IsRestricted && !matchesAny(purges, e) &&
			(isAuthoritative || !a.feed.IsUp || c.hasFrom(a, e.ID) || !a.coverage.Covers(e, now)):
			c.put(a, e, source, now, true)
		case page.RequestedAt != 0 && !c.store.IsObsolete(e):
			missing = append(missing, e)
		}
	}
	return missing, uncacheable
}

// unmarkUnserved removes the archive's mark from the events that it no longer serves.
func (c *Cache) unmarkUnserved(a *archive, unserved []*nostr.Event, requestedAt int64, unindexed map[nostr.ID]bool) {
	for _, e := range unserved {
		// An event that was confirmed after the request may be newer than the page.
		if entry, ok := c.store.Get(e.ID); !ok || entry.Source.At >= requestedAt || unindexed[e.ID] {
			continue
		}
		if a.kinds.IsPrivateKind(e.Kind) { // it may still be served to a filter that names its kind
			c.excludeReaders(func() { a.coverage.RevokeEvent(e) })
		}
		c.store.Unmark(e.ID, a.getSet())
	}
}

// grant turns a page's proof into coverage. If it rests on events that the archive
// has not indexed, it is as old as they may be. The caller holds both locks.
func (c *Cache) grant(a *archive, page *Page, now int64, hasUnindexed bool) {
	proof := *page.Proof
	if proof.IDs != nil { // a fresh entry covers its own id
		proof.IDs = slices.DeleteFunc(slices.Clone(proof.IDs), func(id nostr.ID) bool {
			entry, ok := c.store.Get(id)
			return ok && entry.Source.Archives&a.getSet() != 0 && c.isFresh(entry.Source, now, 0)
		})
	}
	// Jitter keeps what was fetched together from expiring together.
	lifetime := c.config.MaxAge - rand.N(c.config.MaxAge/10+1)
	if hasUnindexed {
		lifetime -= c.GetIndexDelay()
	}
	a.coverage.Grant(&proof, now, page.RequestedAt+int64(lifetime))
}
