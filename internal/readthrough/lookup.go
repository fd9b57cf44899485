package readthrough

import (
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/nostr"
)

// isCacheable reports whether the cache can evaluate the filter as every archive does.
func isCacheable(f *nostr.Filter) bool {
	return f.Extra == "" && !slices.ContainsFunc(f.Kinds, nostr.Kind.Ephemeral) && !archiveclient.HasEmptyD(f)
}

// newQuery returns the query of filter at those archives.
func newQuery(filter *nostr.Filter, archives []*archive) coveredcache.Query {
	q := coveredcache.Query{Filter: *filter, IsCacheable: isCacheable(filter)}
	q.Portable, _ = archiveclient.Widen(filter)
	for _, a := range archives {
		if q.Archives |= a.asSet(); filter.IDs != nil && a.Profile().Connected {
			q.Connected |= a.asSet()
		}
	}
	return q
}

func (up *upstream) newQueries(filters []nostr.Filter) []coveredcache.Query {
	queries := make([]coveredcache.Query, len(filters))
	for i := range filters {
		queries[i] = newQuery(&filters[i], up.archives)
	}
	return queries
}

// Lookup appends the cached matches of a filter, which must have a limit. The hints include
// Incomplete unless coverage proves that the archives would give the same answer: a hit.
func (up *upstream) Lookup(dst []*nostr.Event, filter *nostr.Filter) ([]*nostr.Event, nostr.Hints) {
	if filter.Impossible() {
		return dst, nostr.Finish
	}
	if filter.Extra != "" {
		return dst, nostr.Incomplete
	}
	q := newQuery(filter, up.archives)
	events, hints := up.cache.Lookup(dst, &q)
	if hints != nostr.Incomplete && filter.Limit != 0 && up.auditSample.Load() == nil {
		up.auditSample.Store(new(*filter))
	}
	return events, hints
}

// describeCoverage reports each archive's coverage of a filter, which must have a limit.
func (up *upstream) describeCoverage(filter *nostr.Filter) (all []backend.Coverage) {
	q := newQuery(filter, up.archives)
	evaluation, gaps := up.cache.Evaluate(&q, new(up.cache.Scan(&q)))
	split := coverage.Split(&q.Portable)
	for _, a := range up.archives {
		c := backend.Coverage{
			Archive: a.Name(), FeedUp: a.FeedUp(), Dimension: split.Name(&q.Portable), Keys: split.Len(&q.Portable), Need: evaluation.Oldest,
		}
		if !filter.Impossible() && filter.Limit != 0 {
			c.Uncovered = len(gaps[a.index])
		}
		all = append(all, c)
	}
	return all
}
