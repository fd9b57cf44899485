package readthrough

import (
	"context"
	"errors"
	"math/bits"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/nostr"
)

const (
	// maxFlights bounds the fetches in progress. Beyond it, misses are answered
	// from the cache and marked incomplete.
	maxFlights = 4096
	// An until within nearNowSeconds of the current time is fetched as no until.
	nearNowSeconds = 120
)

// flight is one fetch for the cache. All misses that need its keys share it,
// and it continues if they end.
type flight struct {
	archive *archive
	filter  nostr.Filter
	// These retain its events until every waiter has its answer.
	pin    *coveredcache.Pin
	budget *budget.Budget

	// Guarded by upstream.flightsMu.
	waiters    map[*miss]struct{}
	eventCount int
	isDone     bool
	err        error
}

// joinFlights makes the miss wait for the flights that fill its gaps, and returns the other gaps. The caller holds flightsMu.
func (m *miss) joinFlights(a *archive, filter *nostr.Filter, gaps []coverage.Gap) []coverage.Gap {
	keys, includesFilter := m.upstream.cache.ListKeys(a.index, filter), map[*flight]bool{}
	return slices.DeleteFunc(gaps, func(gap coverage.Gap) bool {
		for _, fl := range a.flights[keys[gap.Index]] {
			if _, isKnown := includesFilter[fl]; !isKnown {
				includesFilter[fl] = coverage.Split(&fl.filter).Includes(&fl.filter, filter)
			}
			if includesFilter[fl] && fl.filter.Since <= gap.Until && gap.Until <= fl.filter.Until {
				m.addFlight(fl, false)
				return true
			}
		}
		return false
	})
}

func (m *miss) addFlight(fl *flight, isOwn bool) {
	fl.waiters[m] = struct{}{}
	m.flights[fl] = m.flights[fl] || isOwn
}

// startFlights starts flights that fill the gaps, and reports whether it started any. The caller holds flightsMu.
func (m *miss) startFlights(a *archive, filter *nostr.Filter, gaps []coverage.Gap, cached []*nostr.Event) (didStart bool) {
	// Keys with no coverage at the top are fetched apart from those that only need
	// older events, whose newest events would come again.
	type group struct {
		indexes []int
		until   int64
	}
	split, uncovered, partial := coverage.Split(filter), group{until: filter.Until}, group{}
	for _, gap := range gaps {
		if gap.Until == filter.Until {
			uncovered.indexes = append(uncovered.indexes, gap.Index)
		} else {
			partial = group{append(partial.indexes, gap.Index), max(partial.until, gap.Until)}
		}
	}
	// The coverage above a gap may be wider than the filter, and so depend on events
	// that are not pinned. In a full cache each fetch then evicts some, and the gap
	// moves up in every round. A fetch from the top depends on nothing else.
	if previous, ok := m.extendedFrom[a]; ok && len(partial.indexes) > 0 && partial.until > previous {
		uncovered.indexes, partial.indexes = make([]int, split.Len(filter)), nil
		for i := range uncovered.indexes {
			uncovered.indexes[i] = i
		}
		delete(m.extendedFrom, a)
	} else if len(partial.indexes) > 0 {
		m.extendedFrom[a] = partial.until
	}
	for _, keys := range []group{uncovered, partial} {
		if len(keys.indexes) == 0 {
			continue
		}
		for _, chunk := range a.SplitByKeys(new(m.planFetch(split.Pick(filter, keys.indexes), keys.until, cached))) {
			if m.upstream.flightCount >= maxFlights {
				m.upstream.backend.metrics.fetches.WithLabelValues("shed").Inc()
				m.failures[a] = archiveclient.ErrBusy
				return didStart
			}
			m.addFlight(a.startFlight(chunk), true)
			didStart = true
		}
	}
	return didStart
}

// planFetch returns the filter that fills the gaps of some keys, from until down.
func (m *miss) planFetch(keys nostr.Filter, until int64, cached []*nostr.Event) nostr.Filter {
	fetch, _ := archiveclient.Widen(&keys)
	if fetch.IDs != nil {
		fetch.Since, fetch.Until, fetch.Limit = 0, nostr.Forever, len(fetch.IDs)
		return fetch
	}
	now := m.upstream.backend.Now().Unix()
	if fetch.Until = until; m.roundCount == 0 && until == m.filter.Until && until >= now-nearNowSeconds && until <= now+nearNowSeconds {
		fetch.Until = nostr.Forever
	}
	// Rounding lets the next, slightly different window hit too.
	if age := now - fetch.Since; age > 0 {
		fetch.Since -= fetch.Since % (1 << max(6, bits.Len64(uint64(age))-4))
	}
	fetch.Limit = max(1, m.filter.Limit-countNewer(cached, until))
	// A wider filter's events may not match, and the cache may refuse an archive's.
	// Each round therefore asks for more, to end the search in a few.
	if !m.isExact {
		fetch.Limit = max(fetch.Limit, inexactPageSize)
	} else if m.roundCount > 1 {
		fetch.Limit += 1 << min(m.roundCount+2, 9)
	}
	return fetch
}

// startFlight requires flightsMu.
func (a *archive) startFlight(filter nostr.Filter) *flight {
	up := a.upstream
	fl := &flight{archive: a, filter: filter, pin: up.cache.NewPin(), budget: up.newFetchBudget(), waiters: map[*miss]struct{}{}}
	keys := up.cache.ListKeys(a.index, &filter)
	for _, key := range keys {
		a.flights[key] = append(a.flights[key], fl)
	}
	up.flightCount++
	up.workers.Go(func() {
		err := fl.fetchPages()
		up.backend.metrics.fetches.WithLabelValues(labelFetchResult(err)).Inc()
		up.flightsMu.Lock()
		defer up.flightsMu.Unlock()
		for _, key := range keys {
			removeFromList(a.flights, key, fl)
		}
		up.flightCount--
		fl.isDone, fl.err = true, err
		fl.notifyWaiters()
		fl.releaseIfUnused()
	})
	return fl
}

func (fl *flight) fetchPages() (err error) {
	a, up := fl.archive, fl.archive.upstream
	ctx, cancel := up.newFetchContext()
	defer cancel()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	isCovered := true
	for page, pageErr := range a.Pages(ctx, fl.filter, a.listRevalidatable(&fl.filter)) {
		a.checkPage(&page)
		if err, isCovered = pageErr, isCovered && !page.Unconfirmed; len(page.Events) == 0 && !page.Proved {
			continue
		}
		isCovered = fl.commitPage(&page) && isCovered
		if err := up.chargePage(fl.budget, page.Events, up.cache.GetExcessBytes()); err != nil {
			abort(err) // what it has proved stays, so a repeated query gets further
		}
		a.sharePage(&page)
	}
	if err == nil && !isCovered {
		return errUncacheable
	}
	return err
}

// commitPage pins and commits a page, and notifies the waiters. It returns false if the page's proof was not granted.
func (fl *flight) commitPage(page *archiveclient.ResultPage) bool {
	up := fl.archive.upstream
	fl.pin.Add(page.Events)
	isGranted := fl.archive.ingestPage(page)
	up.flightsMu.Lock()
	defer up.flightsMu.Unlock()
	fl.eventCount += len(page.Events)
	fl.notifyWaiters()
	return isGranted
}

func labelFetchResult(err error) string {
	switch {
	case err == nil:
		return "complete"
	case errors.Is(err, archiveclient.ErrUnproved):
		return "incomplete"
	case errors.Is(err, errUncacheable):
		return "lapsed"
	case isRefusal(err):
		return "refused"
	}
	return "failed"
}

// notifyWaiters requires flightsMu.
func (fl *flight) notifyWaiters() {
	for m := range fl.waiters {
		m.progress.Raise()
	}
}

// releaseIfUnused releases the flight's events once no miss needs them. The caller holds flightsMu.
func (fl *flight) releaseIfUnused() {
	if fl.isDone && len(fl.waiters) == 0 {
		fl.pin.Release()
		fl.budget.Release(fl.budget.Used())
		fl.archive.upstream.unpinned.Raise()
	}
}
