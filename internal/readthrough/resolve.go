package readthrough

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

// resolve answers a filter, which must have a limit, from the archives in from. When ctx
// ends it returns a partial result, marked incomplete. If early is not nil it may be
// called with a prefix of the result, more than once.
func (up *upstream) resolve(ctx context.Context, filter *nostr.Filter, from cache.ArchiveSet, early func([]*nostr.Event)) filterResult {
	if filter.Impossible() || filter.Limit == 0 {
		_, hints := up.Lookup(nil, filter)
		return filterResult{Hints: hints &^ nostr.Incomplete}
	}
	parts := make([]filterResult, 0, len(up.archives)) // at most one for each archive, so append never moves it
	var forwarding sync.WaitGroup
	startForwarding := func(a *archive) {
		parts, early = append(parts, filterResult{}), nil
		part := &parts[len(parts)-1]
		forwarding.Go(func() { *part = a.forward(ctx, filter) })
	}
	var cached []*archive
	for _, a := range up.archives {
		switch {
		case from&a.asSet() == 0:
		case isCacheable(filter) && a.FeedUp():
			cached = append(cached, a)
		default:
			startForwarding(a)
		}
	}
	for len(cached) > 0 {
		filled := up.fillCache(ctx, filter, cached, early)
		// Cached events never replace a refusal, so the fill is repeated without that archive.
		if i := slices.IndexFunc(cached, func(a *archive) bool { return archiveclient.IsPermanent(filled.Failures[a]) }); i >= 0 {
			parts = append(parts, filterResult{Hints: nostr.Incomplete, Failures: map[*archive]error{cached[i]: filled.Failures[cached[i]]}})
			cached, early = slices.Delete(cached, i, i+1), nil
			continue
		}
		if ctx.Err() == nil && slices.ContainsFunc(cached, func(a *archive) bool { return errors.Is(filled.Failures[a], errUncacheable) }) {
			for _, a := range cached {
				startForwarding(a)
			}
		} else {
			parts = append(parts, filled)
		}
		break
	}
	forwarding.Wait()
	result := mergeResults(filter, parts...)
	if result.Hints.Has(nostr.Incomplete) {
		up.backend.Log.Debug("an answer is incomplete", "error", errors.Join(slices.Collect(maps.Values(result.Failures))...))
	}
	return result
}

// forward queries the archive, bypassing the cache. If that fails, the archive's
// cached events are the fallback. Only the results of lookups by id are cached.
func (a *archive) forward(ctx context.Context, filter *nostr.Filter) filterResult {
	up := a.upstream
	result := a.newResult(nil, 0, errStalled)
	if !a.stalled.Load() {
		result = a.collectPages(ctx, a, filter, filter.IDs != nil)
	}
	if errors.Is(result.Failures[a], context.DeadlineExceeded) {
		a.timedOut.Raise()
	}
	if up.workers.Context.Err() != nil {
		return filterResult{Hints: nostr.Incomplete}
	}
	result.Events = slices.DeleteFunc(result.Events, up.isPrivateToKey)
	if err := result.Failures[a]; archiveclient.IsPermanent(err) {
		result.Events = nil
	} else if err != nil && !errors.Is(err, archiveclient.ErrUnproved) && filter.Extra == "" {
		stale, _ := up.store.Query(nil, filter, &cache.View{Archives: a.asSet()})
		result.Forwarded = len(result.Events) > 0
		return mergeResults(filter, result, filterResult{Events: stale, Hints: nostr.Incomplete})
	}
	return result
}

// collectUncached answers a filter, which must have a limit, from a connection to this
// archive. Nothing of the answer enters the cache or reaches a peer.
func (a *archive) collectUncached(ctx context.Context, source pageSource, filter *nostr.Filter) filterResult {
	return a.collectPages(ctx, source, filter, false)
}

func (a *archive) collectPages(ctx context.Context, source pageSource, filter *nostr.Filter, shouldCache bool) filterResult {
	if filter.Impossible() || filter.Limit == 0 {
		return filterResult{}
	}
	if !archiveclient.IsPageable(filter) { // one page, in the archive's order
		var result filterResult
		for fetched, err := range source.Pages(ctx, *filter, nil) {
			a.checkPage(&fetched)
			result = a.newResult(append(result.Events, fetched.Events...), fetched.Hints, err)
		}
		return result
	}
	wide, exact := archiveclient.Widen(filter)
	if !exact {
		wide.Limit = max(wide.Limit, maxInexact)
	}
	requests := a.SplitByKeys(&wide)
	parts := make([]filterResult, len(requests))
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	fetchBudget := a.upstream.newFetchBudget()
	defer func() { fetchBudget.Release(fetchBudget.Used()) }()
	var paging sync.WaitGroup
	for i, request := range requests {
		paging.Go(func() {
			var events []*nostr.Event
			var hints nostr.Hints
			var err error
			for fetched, pageErr := range source.Pages(ctx, request, nil) {
				if err = pageErr; err != nil {
					break
				}
				a.checkPage(&fetched)
				if events, hints = append(events, fetched.Events...), hints|fetched.Hints; shouldCache {
					a.ingestPage(&fetched)
				}
				if err := a.upstream.chargePage(fetchBudget, fetched.Events, a.upstream.fetchBudget.Used()); err != nil {
					cancel(err)
				}
			}
			events = slices.DeleteFunc(nostr.Union(events), func(e *nostr.Event) bool { return !archiveclient.Matches(filter, e) || a.upstream.store.IsObsolete(e) })
			if !hints.Has(nostr.Finish) && !exact && len(events) < filter.Limit {
				hints = nostr.Incomplete
			}
			parts[i] = a.newResult(events, hints, err)
		})
	}
	paging.Wait()
	return mergeResults(filter, append(parts, filterResult{Hints: nostr.Finish})...)
}

func (a *archive) newResult(events []*nostr.Event, hints nostr.Hints, err error) filterResult {
	if err == nil {
		return filterResult{Events: events, Hints: hints, Forwarded: true}
	}
	return filterResult{
		Events: events, Hints: nostr.Incomplete, Forwarded: true,
		Failures: map[*archive]error{a: err}, Retry: a.isRetryable(err),
	}
}
