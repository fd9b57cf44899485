package readthrough

import (
	"context"
	"iter"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// resolution answers a request that the cache alone cannot.
type resolution struct {
	client   *client
	upstream *upstream
	filters  []nostr.Filter
	tracker  *tracker             // if not nil, it is to get live events from dedicated connections too
	onEarly  func([]*nostr.Event) // if not nil, takes the start of a filter's answer ahead of the rest

	results        []filterResult // for each filter, once run has returned
	forwardedBytes atomic.Int64
}

func (c *client) newResolution(filters []nostr.Filter) *resolution {
	return &resolution{client: c, upstream: c.backend.upstream.Load(), filters: filters, results: make([]filterResult, len(filters))}
}

func (c *client) Fetch(ctx context.Context, request backend.Request) iter.Seq2[backend.Part, error] {
	return func(yield func(backend.Part, error) bool) {
		r := c.newResolution(request.Filters)
		ctx, cancel := context.WithTimeout(ctx, r.upstream.settings.ArchiveTimeout)
		defer cancel()
		run, isConsuming := r.run, true
		if request.Subscription != nil {
			var yielding sync.Mutex // filters are resolved concurrently
			r.onEarly = func(events []*nostr.Event) {
				yielding.Lock()
				defer yielding.Unlock()
				isConsuming = isConsuming && yield(backend.Part{Answer: live.Answer{Events: events}}, nil)
			}
			r.tracker, run = c.getTracker(request.Subscription), r.runForSubscription
		}
		if answer, err := run(ctx); isConsuming {
			yield(backend.Part{Answer: answer, IsFinal: true}, err)
		}
	}
}

// run returns the answer, marked incomplete if ctx ends first, or the archives' refusal.
func (r *resolution) run(ctx context.Context) (live.Answer, error) {
	c, b := r.client, r.client.backend
	misses := c.Quota.GetMisses()
	if b.Memory.IsFull() || !misses.TryReserve(1) {
		b.Refusals.Record(refusal.Overload)
		return r.answerFromCache(), nil
	}
	defer misses.Release(1)
	slotCount := quota.EstimateFetches(r.filters...)
	release, timedOut := c.Quota.AcquireFetchSlots(ctx, slotCount)
	if timedOut != nil {
		return r.answerFromCache(), nil
	}
	defer release()
	r.upstream.waitForProfiles(ctx)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	routes := make([]route, len(r.filters))
	for i := range routes {
		routes[i] = c.selectRoute(r.upstream, &r.filters[i])
	}
	r.listenTogether(ctx, routes)
	refusals, slots := make([]error, len(r.filters)), budget.New(nil, slotCount)
	runAll(len(r.filters), func(i int) func() {
		fetchCount := quota.EstimateFetches(r.filters[i])
		_ = slots.Reserve(context.WithoutCancel(ctx), fetchCount) // those running end with ctx
		return func() {
			defer slots.Release(fetchCount)
			r.results[i], refusals[i] = r.resolveFilter(ctx, i, routes[i])
			if result := &r.results[i]; result.Forwarded {
				c.Quota.ChargeForwarded(len(result.Events))
				if r.forwardedBytes.Add(nostr.SumSizes(result.Events)) > r.upstream.getFetchBytes() {
					cancel()
				}
			}
		}
	})
	// While one filter is answered, the others' refusals only leave the answer incomplete.
	if !slices.Contains(refusals, nil) && len(refusals) > 0 {
		b.Refusals.Record(refusal.ArchiveRefused)
		return live.Answer{}, refusals[max(0, slices.IndexFunc(refusals, archiveclient.IsAuthError))]
	}
	return r.buildAnswer(), nil
}

// runAll prepares count tasks in order, runs them concurrently and waits for them. The last runs
// on the caller's goroutine, since a stack is much of what a waiting request costs.
func runAll(count int, prepare func(i int) (task func())) {
	var running sync.WaitGroup
	for i := range count {
		if task := prepare(i); i < count-1 {
			running.Go(task)
		} else {
			task()
		}
	}
	running.Wait()
}

// answerFromCache sheds load: it asks no archive.
func (r *resolution) answerFromCache() live.Answer {
	for i := range r.results {
		events, _ := r.client.Lookup(nil, backend.Request{Filters: r.filters}, i)
		r.results[i] = filterResult{Events: events, Hints: nostr.Incomplete, Retry: true}
	}
	return r.buildAnswer()
}

func (r *resolution) buildAnswer() live.Answer {
	answer := live.Answer{End: live.End{Hints: nostr.Finish, Cache: live.Miss, Private: r.client.IsPrivate() || r.client.proxy.Load() != nil}}
	for i := range r.results {
		result := &r.results[i]
		answer.Events, answer.Hints = append(answer.Events, result.Events...), answer.Hints.Join(result.Hints)
		switch {
		case result.Forwarded:
			answer.Cache = max(answer.Cache, live.Bypass)
		case result.Hints.Has(nostr.Incomplete):
			answer.Cache = live.Stale
		}
	}
	if len(r.results) > 1 {
		answer.Events = nostr.Union(answer.Events)
	}
	return answer
}

// resolveFilter answers one filter: first through the cache, then, if its route says so
// or the archive needs to know who asks, on the dedicated connection.
func (r *resolution) resolveFilter(ctx context.Context, i int, route route) (filterResult, error) {
	c, up, f := r.client, r.upstream, &r.filters[i]
	result := filterResult{Hints: nostr.Finish}
	if route.shared != 0 {
		subscribeFailed, onEarly := false, r.onEarly
		for _, a := range route.listArchivesToListenAt(up, f) {
			subscribeFailed = r.listen(ctx, a, listenRequest{i, *f}) != nil || subscribeFailed
		}
		if route.archive != nil {
			onEarly = nil
		}
		result = up.resolve(ctx, f, route.shared, onEarly)
		if a := c.getAuthArchive(up); a != nil && archiveclient.IsAuthError(result.Failures[a]) {
			route.dedicateAll(a, f)
			if result = (filterResult{Hints: nostr.Finish}); route.shared != 0 {
				result = up.resolve(ctx, f, route.shared, nil)
			}
		}
		result.Retry = result.Retry || subscribeFailed // until it can listen, it gets new events by asking again
	}
	askedCount := bits.OnesCount32(uint32(route.shared))
	if route.archive != nil {
		if !route.isSupplement() {
			askedCount++
		}
		dedicated := r.readDedicated(ctx, i, &route, result.Events)
		// Clients sign in only after a refusal, so other archives' answers must not replace it.
		if err := dedicated.Failures[route.archive]; route.privateOnly && archiveclient.IsAuthError(err) && !c.isSignedIn() {
			return dedicated, nostr.AsRefusal(err)
		}
		result = mergeResults(f, result, dedicated)
	}
	return result, selectRefusal(&result, askedCount)
}

func (r *resolution) readDedicated(ctx context.Context, i int, route *route, found []*nostr.Event) filterResult {
	c, a, up := r.client, route.archive, r.upstream
	f := archiveclient.ExcludeIDs(route.dedicated, found)
	if f.Impossible() {
		return filterResult{Hints: nostr.Finish}
	}
	isClassified := func(k nostr.Kind) bool { return a.IsPublicKind(k) || a.IsPrivateKind(k) || a.WasAccepted(k) }
	if unknown := slices.DeleteFunc(slices.Clone(f.Kinds), isClassified); len(unknown) > 0 {
		a.ScheduleAccessProbes(unknown) // so that later requests need not come this way
	}
	result := filterResult{Hints: nostr.Incomplete, Retry: a.Profile().Connected}
	conn, err := c.connectDedicated(ctx, up, a)
	if err == nil {
		// A refusal to listen is the answer too; any other failure need not affect it.
		if err = r.listen(ctx, a, listenRequest{i, f}); !archiveclient.IsAuthError(err) {
			subscribeFailed := err != nil
			result = a.collectUncached(ctx, conn, &f)
			err, result.Retry = result.Failures[a], result.Retry || subscribeFailed
		}
	}
	switch {
	case err == nil:
	case archiveclient.IsAuthError(err) && route.isSupplement():
		return filterResult{Hints: nostr.Finish} // there is nothing more that this client may read
	case isRefusal(err):
		result.Failures, result.Retry = map[*archive]error{a: err}, result.Retry && !archiveclient.IsPermanent(err)
	case c.mayReadCache(up): // while the archive is unavailable, the client may still read the cache
		cached, _ := up.Lookup(nil, &f)
		result = mergeResults(&f, result, filterResult{Events: cached})
	}
	return result
}

// selectRefusal returns the refusal to pass on, if all askedCount archives have refused
// the filter permanently. A temporary failure only leaves the answer incomplete.
func selectRefusal(result *filterResult, askedCount int) (selected error) {
	if len(result.Failures) < askedCount || len(result.Events) > 0 {
		return nil
	}
	for _, err := range result.Failures {
		if !archiveclient.IsPermanent(err) {
			return nil
		}
		if selected == nil || archiveclient.IsAuthError(err) {
			selected = nostr.AsRefusal(err)
		}
	}
	return selected
}
