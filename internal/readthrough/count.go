package readthrough

import (
	"context"
	"math"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// Count leaves the filters' limits to the archive.
func (c *client) Count(ctx context.Context, filters []nostr.Filter) (count int64, approximate bool, err error) {
	up := c.backend.upstream.Load()
	ctx, cancel := context.WithTimeout(ctx, up.settings.ArchiveTimeout)
	defer cancel()
	a := up.getSoleArchive(ctx, filters)
	if a != nil && !a.Profile().Lists(45) {
		a = nil
	}
	hasLimit := slices.ContainsFunc(filters, func(f nostr.Filter) bool { return f.Limit != nostr.NoLimit })
	if c.usesCacheAlone(up, filters) && (a == nil || !hasLimit) {
		if n, ok := up.cache.Count(ctx, up.newQueries(filters)); ok {
			return int64(n), false, nil
		}
	}
	upperBound := int64(math.MaxInt64)
	if a != nil {
		count, approximate, err = c.countAt(ctx, up, a, filters)
		switch {
		case archiveclient.IsAuthError(err), err == nil && (count == 0 || !mayCountHiddenEvents(a, filters)):
			return count, approximate, err
		case err == nil && count > int64(c.backend.Settings.Load().MaxLimit): // too many to fetch
			if count, _, err = c.countAt(ctx, up, a, restrictToPublicKinds(a, filters)); err == nil {
				return count, true, nil
			}
		case err == nil && !approximate:
			upperBound = count
		}
	}
	// Several archives' counts cannot be added up, and some archives cannot count.
	answer, err := c.fetchAll(ctx, filters, true)
	count = min(int64(len(answer.Events)), upperBound)
	return count, count < upperBound && !answer.Hints.Has(nostr.Finish), err
}

// mayCountHiddenEvents reports whether the archive's count may include events that it would not serve to the client.
// For filters that name only private kinds, the archive applies its own policy.
func mayCountHiddenEvents(a *archive, filters []nostr.Filter) bool {
	profile := a.Profile()
	anyHidden, allPrivate := false, true
	for i := range filters {
		anyHidden, allPrivate = anyHidden || filters[i].Kinds == nil, allPrivate && filters[i].Kinds != nil
		for _, kind := range filters[i].Kinds {
			anyHidden = anyHidden || a.IsPrivateKind(kind) || !a.IsPublicKind(kind)
			allPrivate = allPrivate && a.IsPrivateKind(kind)
		}
	}
	return profile.UsesAuth && !profile.Resumable && anyHidden && !allPrivate
}

// restrictToPublicKinds removes the private kinds from the filters, and gives
// those without kinds the ones that are known to be public.
func restrictToPublicKinds(a *archive, filters []nostr.Filter) []nostr.Filter {
	filters, public := slices.Clone(filters), a.PublicKinds()
	for i := range filters {
		if f := &filters[i]; f.Kinds == nil {
			f.Kinds = public
		} else {
			f.Kinds = slices.DeleteFunc(slices.Clone(f.Kinds), a.IsPrivateKind)
		}
	}
	return filters
}

func (c *client) countAt(ctx context.Context, up *upstream, a *archive, filters []nostr.Filter) (int64, bool, error) {
	release, err := c.Quota.AcquireFetchSlots(ctx, 1)
	if err != nil {
		return 0, false, err
	}
	defer release()
	// Under the archive key, a count would include the edge's own private events.
	if c.usesCacheAlone(up, filters) && !up.isKeyed {
		if count, approximate, err := a.Count(ctx, filters); !archiveclient.IsAuthError(err) {
			return count, approximate, err
		}
	}
	conn, err := c.connectDedicated(ctx, up, a)
	if err != nil {
		return 0, false, err
	}
	return conn.Count(ctx, filters)
}

func (c *client) OpenSync(ctx context.Context, f nostr.Filter) (source backend.SyncSource, err error) {
	b, up, filters := c.backend, c.backend.upstream.Load(), []nostr.Filter{f}
	if c.usesCacheAlone(up, filters) {
		if events, ok := up.cache.List(new(newQuery(&f, up.archives))); ok {
			return backend.SyncSource{Events: slices.Values(events), Size: len(events)}, nil
		}
	}
	ctx, cancel := context.WithTimeout(ctx, up.settings.ArchiveTimeout)
	defer cancel()
	if a := up.getSoleArchive(ctx, filters); a != nil && a.Profile().Sync {
		conn, err := c.connectDedicated(ctx, up, a) // it may stay open for long
		if err != nil {
			return source, b.RefuseUnanswered(err)
		}
		return backend.SyncSource{Remote: conn.Sync(f)}, nil
	}
	answer, err := c.fetchAll(ctx, filters, false)
	switch {
	case err != nil:
	case !answer.Complete():
		err = b.RefuseUnanswered(archiveclient.ErrUnavailable)
	case !answer.Hints.Has(nostr.Finish) && len(answer.Events) != f.Limit:
		err = b.Refusals.Refuse(refusal.MaxSyncItems, nostr.PrefixBlocked,
			"more than %d events match, and the archives cannot reconcile them; narrow the filter (max-limit)", b.Settings.Load().MaxLimit)
	}
	return backend.SyncSource{Events: slices.Values(answer.Events), Size: len(answer.Events)}, err
}

// getSoleArchive returns the archive to which the filters can be passed as they are, or nil.
func (up *upstream) getSoleArchive(ctx context.Context, filters []nostr.Filter) *archive {
	if len(up.preferred) > 1 || slices.ContainsFunc(filters, func(f nostr.Filter) bool { return !archiveclient.IsPortable(&f) }) {
		return nil
	}
	up.waitForProfiles(ctx)
	return up.preferred[0]
}

// fetchAll gets as many of the matches as one query may have.
func (c *client) fetchAll(ctx context.Context, filters []nostr.Filter, ignoreLimits bool) (live.Answer, error) {
	filters, maxLimit := slices.Clone(filters), c.backend.Settings.Load().MaxLimit
	for i := range filters {
		if f := &filters[i]; ignoreLimits || f.Limit == nostr.NoLimit || f.Limit > maxLimit {
			f.Limit = maxLimit
		}
	}
	return c.newResolution(filters).run(ctx)
}
