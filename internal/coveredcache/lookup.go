package coveredcache

import (
	"context"
	"slices"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
)

// Query is a filter to be answered as some archives together would answer it.
type Query struct {
	Filter nostr.Filter
	// Portable is Filter, widened to what the archives are asked. Coverage is checked for it.
	Portable nostr.Filter
	// IsCacheable is false if the cache cannot evaluate Filter as every archive does.
	IsCacheable bool
	Archives    cache.ArchiveSet
	// Connected is the archives that are connected. It matters only if Filter has IDs.
	Connected cache.ArchiveSet
}

// Snapshot is the result of a scan of the store, which Evaluate checks against coverage.
type Snapshot struct {
	Events []*nostr.Event // newest first
	// hasMore means that the limit cut Events short.
	hasMore bool
	// These are from before the scan. lastSeq is set only for a filter with IDs.
	coverageVersion, lastSeq uint64
}

// Status says whether a Snapshot is the archives' answer.
type Status int

// The values of Status.
const (
	Hit         Status = iota
	Miss               // coverage has gaps, or a feed is down
	Stale              // the cache changed during the scan, which must be repeated
	Uncacheable        // the archives' answer may have events that the cache does not store
	Closed
)

// Evaluation is what coverage proves of a Snapshot.
type Evaluation struct {
	Status Status
	Hints  nostr.Hints // includes Incomplete unless Status is Hit
	// Oldest is the oldest second on which the answer depends.
	Oldest int64
	// NewestGap is the newest second that some archive does not cover.
	NewestGap int64
	// Unproved is Query.Portable without the ids of fresh entries.
	Unproved nostr.Filter
}

// Lookup appends the cached matches of q, which must have a limit and name all
// archives. They count as accessed. The hints include Incomplete unless it is a hit.
func (c *Cache) Lookup(dst []*nostr.Event, q *Query) ([]*nostr.Event, nostr.Hints) {
	snapshot := c.beginScan(q.Filter.IDs != nil)
	events, hasMore := c.store.Query(dst, &q.Filter, nil)
	snapshot.Events, snapshot.hasMore = events[len(dst):], hasMore
	c.mu.RLock()
	defer c.mu.RUnlock()
	switch {
	case c.closed:
		return dst, nostr.Incomplete
	case q.Filter.Limit == 0:
		return events, 0
	}
	return events, c.evaluate(q, &snapshot, c.Now()).Hints
}

// Scan returns the cached matches of q, which must have a limit. It takes no lock, and counts no access.
func (c *Cache) Scan(q *Query) Snapshot {
	snapshot, oneMore := c.beginScan(q.Filter.IDs != nil), q.Filter
	oneMore.Limit++
	snapshot.Events = slices.Collect(c.store.Each(&oneMore, &cache.View{Archives: q.Archives}))
	if snapshot.hasMore = len(snapshot.Events) > q.Filter.Limit; snapshot.hasMore {
		snapshot.Events = snapshot.Events[:q.Filter.Limit]
	}
	return snapshot
}

// Evaluate checks the result of Scan against coverage. gaps has, for each archive
// index, the keys of Evaluation.Unproved that must be fetched. It does not scan.
func (c *Cache) Evaluate(q *Query, snapshot *Snapshot) (result Evaluation, gaps [][]coverage.Gap) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	now := c.Now()
	result, gaps = c.evaluate(q, snapshot, now), make([][]coverage.Gap, len(c.archives))
	if result.NewestGap < result.Oldest {
		return result, gaps
	}
	for i, a := range c.archives {
		switch {
		case q.Archives&a.getSet() == 0:
		case !a.feed.IsUp:
			gaps[i] = a.coverage.ListGaps(&result.Unproved, nostr.Forever, result.Oldest) // by then all coverage has expired
		case a.coverage.FindNewestGap(&result.Unproved, now, result.Oldest) >= result.Oldest:
			gaps[i] = a.coverage.ListGaps(&result.Unproved, now, result.Oldest)
		}
	}
	return result, gaps
}

func (c *Cache) beginScan(hasIDs bool) Snapshot {
	snapshot := Snapshot{coverageVersion: c.coverageVersion.Load()}
	if hasIDs {
		snapshot.lastSeq = c.store.LastSeq()
	}
	return snapshot
}

// evaluate requires mu.
func (c *Cache) evaluate(q *Query, snapshot *Snapshot, now int64) Evaluation {
	filter := &q.Filter
	result := Evaluation{Hints: nostr.Incomplete, Oldest: filter.Since, Unproved: q.Portable}
	if count := len(snapshot.Events); count > 0 && count >= filter.Limit {
		result.Oldest = snapshot.Events[count-1].CreatedAt
	}
	stop := filter.Since // looking further down than Oldest tells whether the answer is finished
	if snapshot.hasMore {
		stop = result.Oldest
	}
	var newestSeq uint64
	result.Unproved.IDs, newestSeq = c.listUnprovedIDs(q, now)
	result.NewestGap = c.findNewestGap(q.Archives, &result.Unproved, now, stop)
	switch {
	case c.closed:
		result.Status = Closed
	case c.isStale(q, snapshot, newestSeq):
		result.Status = Stale
	case c.isUncacheable(q, now, result.Oldest):
		result.Status = Uncacheable
	case result.NewestGap >= result.Oldest:
		result.Status = Miss
	case snapshot.hasMore:
		result.Hints = nostr.More
	case result.NewestGap < filter.Since && (result.Oldest == filter.Since || !c.isUncacheable(q, now, filter.Since)):
		result.Hints = nostr.Finish
	default:
		result.Hints = 0
	}
	return result
}

// isStale reports whether the scan may have missed a covered event, because coverage
// was granted, an event replaced, or a fresh entry stored after the scan began.
func (c *Cache) isStale(q *Query, snapshot *Snapshot, newestSeq uint64) bool {
	return newestSeq > snapshot.lastSeq || slices.ContainsFunc(c.archives, func(a *archive) bool {
		return a.coverage.HasChangedSince(&q.Portable, snapshot.coverageVersion)
	})
}

// listUnprovedIDs returns the query's ids that have no fresh entry, and the highest Seq among the fresh entries.
func (c *Cache) listUnprovedIDs(q *Query, now int64) (ids []nostr.ID, newestSeq uint64) {
	if q.Filter.IDs != nil {
		ids = []nostr.ID{}
	}
	for _, id := range q.Filter.IDs {
		if entry, ok := c.store.Get(id); ok && c.isFresh(entry.Source, now, q.Connected) {
			newestSeq = max(newestSeq, entry.Seq)
		} else {
			ids = append(ids, id)
		}
	}
	return ids, newestSeq
}

// isFresh reports whether an entry covers its own id: an archive confirmed it
// within the maximum age, and that archive's feed has not broken since.
func (c *Cache) isFresh(source cache.Source, now int64, connected cache.ArchiveSet) bool {
	if source.At == 0 || now-source.At >= int64(c.config.MaxAge) {
		return false
	}
	a := c.archives[source.By]
	if a.feed.Since == 0 { // without a feed, age is the only evidence
		return connected&a.getSet() != 0
	}
	return a.feed.IsUp && source.At >= a.feed.Since
}

// findNewestGap returns the newest second of the filter that one of the archives does not cover, or stop-1.
func (c *Cache) findNewestGap(archives cache.ArchiveSet, filter *nostr.Filter, now, stop int64) int64 {
	newest := stop - 1
	if filter.IDs != nil && len(filter.IDs) == 0 {
		return newest
	}
	for _, a := range c.archives {
		switch {
		case archives&a.getSet() == 0:
		case !a.feed.IsUp:
			return filter.Until
		default:
			newest = max(newest, a.coverage.FindNewestGap(filter, now, stop))
		}
	}
	return newest
}

// IsUncacheable reports whether the archives may answer q with events that the cache does not store.
func (c *Cache) IsUncacheable(q *Query) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.isUncacheable(q, c.Now(), q.Filter.Since)
}

// isUncacheable considers only the part of the answer from the second oldest up.
func (c *Cache) isUncacheable(q *Query, now, oldest int64) bool {
	if !q.IsCacheable {
		return true
	}
	if q.Filter.Kinds != nil && !slices.ContainsFunc(q.Filter.Kinds, IsUncacheableKind) {
		return false
	}
	return slices.ContainsFunc(c.archives, func(a *archive) bool {
		return q.Archives&a.getSet() != 0 && a.coverage.HasExclusion(&q.Portable, now, oldest)
	})
}

// Count counts the distinct matches of the queries, whatever their limits. ok is false unless all are fully covered.
func (c *Cache) Count(ctx context.Context, queries []Query) (count int, ok bool) {
	snapshot := c.beginScan(true)
	if !c.areCovered(&snapshot, queries...) {
		return 0, false
	}
	filters := make([]nostr.Filter, len(queries))
	for i := range queries {
		filters[i] = queries[i].Filter
	}
	count, err := c.store.Count(ctx, filters, nil)
	return count, err == nil && c.areCovered(&snapshot, queries...)
}

// List returns the matches of q. ok is false unless its whole range is covered.
func (c *Cache) List(q *Query) (events []*nostr.Event, ok bool) {
	snapshot := c.beginScan(true)
	if !c.areCovered(&snapshot, *q) {
		return nil, false
	}
	events = slices.Collect(c.store.Each(&q.Filter, nil))
	return events, c.areCovered(&snapshot, *q)
}

// areCovered evaluates a snapshot without events, so that each query's whole range must be covered.
func (c *Cache) areCovered(snapshot *Snapshot, queries ...Query) bool {
	return !slices.ContainsFunc(queries, func(q Query) bool {
		c.mu.RLock()
		defer c.mu.RUnlock()
		return c.closed || (!q.Filter.Impossible() && c.evaluate(&q, snapshot, c.Now()).Status != Hit)
	})
}

// ListSuspended is like List, but counts coverage that a feed break has suspended.
// ok is also false if the events reach the limit of q.
func (c *Cache) ListSuspended(q *Query) (events []*nostr.Event, ok bool) {
	isCovered := func() bool {
		c.mu.RLock()
		defer c.mu.RUnlock()
		return !c.closed && !slices.ContainsFunc(c.archives, func(a *archive) bool {
			return a.coverage.FindNewestGap(&q.Portable, c.Now(), q.Portable.Since) >= q.Portable.Since
		})
	}
	if !isCovered() {
		return nil, false
	}
	events = slices.Collect(c.store.Each(&q.Filter, nil))
	return events, len(events) < q.Filter.Limit && isCovered() // an eviction during the scan revokes coverage
}

// IsMissing reports whether the archive's coverage includes the event, although the
// store has no copy from that archive. For an event that it serves, that is counter-evidence.
func (c *Cache) IsMissing(index int, e *nostr.Event) bool {
	a := c.archives[index]
	if c.hasFrom(a, e.ID) { // the usual case, which needs no lock
		return false
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return a.coverage.Covers(e, c.Now()) && !c.hasFrom(a, e.ID) // another page may have committed both since
}

// ListKeys returns the coverage keys of a portable filter at the archive, in the order of Gap.Index.
func (c *Cache) ListKeys(index int, filter *nostr.Filter) []coverage.Key {
	return c.archives[index].coverage.ListKeys(filter)
}
