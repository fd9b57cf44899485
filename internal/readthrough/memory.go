package readthrough

import (
	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

// getFetchBytes bounds the memory of fetches, in addition to the cache's: once for the
// pages being read, and once for those that their queries have yet to return.
func (up *upstream) getFetchBytes() int64 { return min(max(up.settings.CacheSize/8, 8<<20), 512<<20) }

// newFetchBudget returns the budget of one fetch. Its owner must release all that it has used.
func (up *upstream) newFetchBudget() *budget.Budget {
	return budget.New(up.fetchBudget, up.getFetchBytes())
}

// chargePage charges events that are already in memory to one fetch, and returns an error if it must stop.
func (up *upstream) chargePage(fetch *budget.Budget, events []*nostr.Event, excessBytes int64) error {
	fetch.ForceReserve(nostr.SumSizes(events))
	return up.checkFetchBudget(fetch.Used(), up.fetchBudget.Used(), excessBytes)
}

// checkFetchBudget returns an error if a query that retains queryBytes must stop, while
// all queries retain totalBytes, of which excessBytes are beyond the cache's size limit.
func (up *upstream) checkFetchBudget(queryBytes, totalBytes, excessBytes int64) error {
	switch limit := up.fetchBudget.Limit(); {
	case queryBytes > limit && totalBytes > limit:
		return archiveclient.ErrResultTooLarge
	case queryBytes > archiveclient.SmallPage && totalBytes > limit, queryBytes > archiveclient.TinyPage && excessBytes > 2*limit:
		return archiveclient.ErrBusy
	}
	return nil
}

// evict brings the cache within its size limit, and reports a turnover for each getFetchBytes evicted.
func (up *upstream) evict() {
	evicted := up.cache.Evict()
	if total := up.evictedBytes.Add(evicted); total/up.getFetchBytes() != (total-evicted)/up.getFetchBytes() {
		up.backend.Memory.ReportTurnover()
	}
}

// runEvictions evicts what released pins had kept. If each query did so as it
// ended, fetched pages would queue behind them all.
func (up *upstream) runEvictions() {
	for up.unpinned.Await(up.workers.Context) {
		up.evict()
	}
}

// ShrinkBudget implements budget.Cache.
func (b *Backend) ShrinkBudget(bytes int64, maxFraction float64) int64 {
	up, before := b.upstream.Load(), b.GetUsedBytes()
	if !up.cache.Shrink(bytes, maxFraction) {
		return 0
	}
	up.evict()
	return max(before-b.GetUsedBytes(), 0)
}
