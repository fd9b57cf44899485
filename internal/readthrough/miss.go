package readthrough

import (
	"context"
	"errors"
	"sort"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// maxRounds bounds how often one query starts fetches. Few need more than
	// two, but a filter that archives cannot apply takes one for each page.
	maxRounds = 16
	// A filter that archives cannot apply is fetched inexactPageSize events at a
	// time, until maxInexact have been examined.
	inexactPageSize = 500
	maxInexact      = 4000
)

// miss is one query that waits for the cache to be filled. Only the query's goroutine uses it, except for progress.
type miss struct {
	upstream *upstream
	filter   *nostr.Filter
	archives []*archive
	isExact  bool // archives can apply all of the filter
	progress wait.Signal
	pin      *coveredcache.Pin // of the cached part of the answer

	roundCount   int
	failures     map[*archive]error
	extendedFrom map[*archive]int64 // the second from which it last extended an archive's coverage downwards
	flights      map[*flight]bool   // true for those that it started
}

// fillCache fetches until coverage proves the cache's answer for those archives, or
// they fail, or ctx ends. It passes each growing prefix of the answer to early.
func (up *upstream) fillCache(ctx context.Context, filter *nostr.Filter, archives []*archive, early func([]*nostr.Event)) filterResult {
	if errors.Is(ctx.Err(), context.Canceled) {
		return filterResult{Hints: nostr.Incomplete}
	}
	m := &miss{
		upstream: up, filter: filter, archives: archives, progress: wait.NewSignal(), pin: up.cache.NewPin(),
		failures: map[*archive]error{}, extendedFrom: map[*archive]int64{}, flights: map[*flight]bool{},
	}
	_, m.isExact = archiveclient.Widen(filter)
	defer m.release()
	// A query whose client has left waits until its deadline, so that its
	// fetches still count against that client's share.
	deadlineCtx := context.WithoutCancel(ctx)
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		deadlineCtx, cancel = context.WithDeadline(deadlineCtx, deadline)
		defer cancel()
	}
	for {
		// Read once, so that a cancellation which this pass has not seen still ends the wait.
		hasClient, timedOut := ctx.Err() == nil, deadlineCtx.Err() != nil
		result, finalCount, isPending := m.runRound(hasClient)
		if !isPending || timedOut {
			return m.finish(result, isPending)
		}
		if finalCount > 0 && early != nil && ctx.Err() == nil {
			early(result.Events[:finalCount])
		}
		if hasClient {
			m.progress.Await(ctx)
		} else {
			m.progress.Await(deadlineCtx)
		}
	}
}

// runRound reads the cache, and joins or starts the flights that the answer still
// needs. finalCount is how many leading events no further page can change.
func (m *miss) runRound(hasClient bool) (result filterResult, finalCount int, isPending bool) {
	up := m.upstream
	q := newQuery(m.filter, m.archives)
	snapshot := up.cache.Scan(&q)

	// Under flightsMu, a flight's page is either visible to Evaluate or has yet to notify the flight's waiters.
	up.flightsMu.Lock()
	defer up.flightsMu.Unlock()
	evaluation, gaps := up.cache.Evaluate(&q, &snapshot)
	result = filterResult{Events: snapshot.Events, Hints: evaluation.Hints, Failures: m.failures}
	switch evaluation.Status {
	case coveredcache.Hit:
		return filterResult{Events: snapshot.Events, Hints: evaluation.Hints}, 0, false
	case coveredcache.Closed:
		return filterResult{Hints: nostr.Incomplete}, 0, false
	case coveredcache.Stale:
		m.progress.Raise()
		return result, 0, true
	case coveredcache.Uncacheable:
		m.failures[m.archives[0]] = errUncacheable
		return result, 0, false
	case coveredcache.Miss:
	}

	// It would pin the cached part of its answer, to which others' fetches can add without bound.
	if excess := up.cache.GetExcessBytes(); up.checkFetchBudget(nostr.SumSizes(result.Events), excess, excess) != nil {
		result.Retry = true
		return result, 0, false
	}
	if hasClient {
		m.pin.Set(result.Events)
	} else {
		m.pin.Set(nil)
		up.unpinned.Raise()
	}
	m.fetchGaps(&evaluation.Unproved, gaps, result.Events, hasClient)
	for fl := range m.flights {
		isPending = isPending || !fl.isDone
	}
	return result, countNewer(result.Events, evaluation.NewestGap), isPending
}

// fetchGaps requires flightsMu.
func (m *miss) fetchGaps(filter *nostr.Filter, gaps [][]coverage.Gap, cached []*nostr.Event, hasClient bool) {
	fetchedCount, didStart := 0, false
	for fl, isOwn := range m.flights {
		if !isOwn { // another query's flight may have failed over a key that this one does not need
			continue
		}
		if fetchedCount += fl.eventCount; fl.err != nil && m.failures[fl.archive] == nil {
			m.failures[fl.archive] = fl.err
		}
	}
	mayStart := hasClient && m.roundCount < maxRounds && (m.isExact || fetchedCount < maxInexact)
	for _, a := range m.archives {
		switch {
		case m.failures[a] != nil:
		case !a.FeedUp():
			m.failures[a] = errUncacheable
		case len(gaps[a.index]) == 0:
		case a.stalled.Load():
			m.failures[a] = errStalled
		default:
			if unclaimed := m.joinFlights(a, filter, gaps[a.index]); mayStart {
				didStart = m.startFlights(a, filter, unclaimed, cached) || didStart
			}
		}
	}
	if didStart {
		m.roundCount++
	}
}

// finish sets Retry if an incomplete result is worth asking for again.
func (m *miss) finish(result filterResult, timedOut bool) filterResult {
	result.Retry = result.Retry || timedOut
	for a, err := range result.Failures {
		result.Retry = result.Retry || a.isRetryable(err)
	}
	if timedOut {
		m.upstream.flightsMu.Lock()
		defer m.upstream.flightsMu.Unlock()
		for fl := range m.flights {
			if !fl.isDone {
				fl.archive.timedOut.Raise()
			}
		}
	}
	return result
}

func (m *miss) release() {
	up := m.upstream
	m.pin.Release()
	up.flightsMu.Lock()
	defer up.flightsMu.Unlock()
	for fl := range m.flights {
		delete(fl.waiters, m)
		fl.releaseIfUnused()
	}
	up.unpinned.Raise()
}

// countNewer counts the leading events, which are newest first, whose created_at is above second.
func countNewer(events []*nostr.Event, second int64) int {
	return sort.Search(len(events), func(i int) bool { return events[i].CreatedAt <= second })
}
