package readthrough

import (
	"slices"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

const (
	// baselineInterval is how often the old events of new subscriptions are
	// counted. Most subscriptions close sooner, and cost nothing.
	baselineInterval = 5 * time.Second
	unknownCount     = -1
)

// baseline describes the matches that existed when a filter was answered. Those
// that its limit excluded are "old", and are never sent. A relay does not report
// arrival times, so only the baseline distinguishes them from backdated new events.
type baseline struct {
	// floor is the created_at from which no match is old.
	floor int64
	// storeSeq is the store's LastSeq at the time of EOSE.
	storeSeq uint64
	// oldCount is the number of matches below floor if all of them were cached, else unknownCount.
	oldCount  int
	isCounted bool // counting has been attempted
}

// newBaseline returns the baseline of f, given its complete stored answer.
func (b *Backend) newBaseline(f *nostr.Filter, answer []*nostr.Event) baseline {
	switch {
	case len(answer) < f.Limit:
		return baseline{floor: f.Since, isCounted: true}
	case f.Limit == 0:
		return b.newEmptyBaseline()
	}
	return baseline{floor: answer[f.Limit-1].CreatedAt + 1, storeSeq: b.Store.LastSeq(), oldCount: unknownCount}
}

// newEmptyBaseline returns the baseline of a filter whose stored events are unknown.
func (b *Backend) newEmptyBaseline() baseline {
	return baseline{floor: b.Now().Unix() + 1, storeSeq: b.Store.LastSeq(), oldCount: unknownCount}
}

// isOld reports whether e is below the floor and has been cached since before the answer.
func (b *baseline) isOld(store *cache.Store, e *nostr.Event) bool {
	if e.CreatedAt >= b.floor {
		return false
	}
	entry, ok := store.Get(e.ID)
	return ok && entry.Seq <= b.storeSeq
}

func (b *baseline) countOld(store *cache.Store, events []*nostr.Event) (count int) {
	for _, e := range events {
		if b.isOld(store, e) {
			count++
		}
	}
	return count
}

// filterState is the delivery state of one filter of a subscription.
type filterState struct {
	baseline
	// generation is the Backend.gapGeneration up to which no event is missing.
	generation uint64
	// The filter has a gap of its own while verifiedGaps is less than localGaps.
	localGaps, verifiedGaps uint32
	signInCount             uint32
	isPending               bool // its stored answer has not been sent completely
	isDedicated             bool // none of its live events come from a shared feed
}

// hasGap reports whether live events of f may be missing, given the current
// Backend.gapGeneration. Searches have no live events, and ephemeral ones cannot be recovered.
func (s *filterState) hasGap(f *nostr.Filter, generation uint64) bool {
	isStored := func(k nostr.Kind) bool { return !k.Ephemeral() }
	if f.Extra != "" || f.Impossible() || (f.Kinds != nil && !slices.ContainsFunc(f.Kinds, isStored)) {
		return false
	}
	return s.verifiedGaps != s.localGaps || (s.generation != generation && !s.isDedicated)
}

// fetchPurpose says why a subscription's filter was fetched.
type fetchPurpose uint8

const (
	firstAnswer fetchPurpose = iota
	lateAnswer               // a catch-up of a filter that had no gap
	gapRecovery
)

// recordResult updates the state of filter i after a fetch, and reports whether
// it left no gap. before and generation are the values from before the fetch.
func (t *tracker) recordResult(up *upstream, i int, result *filterResult, before filterState, purpose fetchPurpose, generation uint64) bool {
	b, f, hadGap := t.client.backend, &t.sub.Filters[i], purpose == gapRecovery
	isComplete := !result.Hints.Has(nostr.Incomplete)
	isWithheld := len(result.Failures) > 0 // events that the client may not read are not missing
	for _, err := range result.Failures {
		isWithheld = isWithheld && archiveclient.IsAuthError(err)
	}
	updated := before.baseline
	switch {
	case isComplete && before.isPending && len(result.Events) < f.Limit && !result.Hints.Has(nostr.More):
		updated = b.newBaseline(f, result.Events) // every match has been sent, so none is old
	case isComplete && hadGap: // every match is now either sent or old
		updated.oldCount, updated.isCounted = updated.countOld(b.Store, result.Events), true
	case isComplete && before.isPending:
		answered := *f
		if result.Hints.Has(nostr.More) { // merging may have removed replaced events from a full answer
			answered.Limit = min(f.Limit, len(result.Events))
		}
		updated = b.newBaseline(&answered, result.Events)
	}
	usesFeed, lacksListener := t.inspectLiveSources(up, i)
	isVerified := isComplete || isWithheld || !hadGap

	t.mu.Lock()
	defer t.mu.Unlock()
	filter := &t.filters[i]
	if isComplete && (hadGap || before.isPending) && filter.signInCount == before.signInCount {
		if purpose != firstAnswer { // an event cached after EOSE may be new
			updated.storeSeq = before.storeSeq
		}
		filter.baseline, filter.isPending = updated, false
	}
	if isVerified {
		filter.generation, filter.verifiedGaps, filter.isDedicated = generation, before.localGaps, !usesFeed
	}
	if lacksListener && result.Retry {
		filter.localGaps++
		return !filter.hasGap(f, generation)
	}
	return isVerified
}

// captureBaselines counts the old events of each filter that the cache covers in
// full. It sends no request, and must run before a feed break clears coverage.
func (b *Backend) captureBaselines() {
	up := b.upstream.Load()
	for _, t := range listTrackers(b.Hub.ListSubscriptions()) {
		for i := range t.sub.Filters {
			t.captureBaseline(up, i)
		}
	}
}

func (t *tracker) captureBaseline(up *upstream, i int) {
	b := t.client.backend
	t.mu.Lock()
	if !t.isIdle || t.filters[i].isPending || t.filters[i].isCounted {
		t.mu.Unlock()
		return
	}
	t.filters[i].isCounted = true
	captured, f := t.filters[i].baseline, t.sub.Filters[i]
	t.mu.Unlock()
	if f.Extra != "" || !t.client.usesCacheAlone(up, t.sub.Filters[i:i+1]) {
		return
	}
	if f.Until, f.Limit = min(f.Until, captured.floor-1), b.Settings.Load().DefaultLimit; f.Impossible() {
		return
	}
	events, isCovered := up.cache.ListSuspended(new(newQuery(&f, up.archives)))
	coveredCount := len(events)
	events = slices.DeleteFunc(events, func(e *nostr.Event) bool { return captured.isOld(b.Store, e) })

	t.mu.Lock()
	defer t.mu.Unlock()
	// An unsent event that was cached after the answer may be either old or new.
	if unsent, _ := t.sub.ListUnsent(events); isCovered && len(unsent) == 0 && t.filters[i].baseline == captured {
		t.filters[i].oldCount = coveredCount - len(events)
	}
}
