package readthrough

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// tracker is what an edge keeps for one subscription, so that it gets each event once, or is closed.
type tracker struct {
	client *client
	sub    *live.Subscription
	// firstAnnounce is Backend.announcedCount when the subscription began.
	firstAnnounce int64

	mu                  sync.Mutex // taken before the subscription's own lock
	filters             []filterState
	listening           map[listenerKey]bool
	missedAnnouncements bool // some were not delivered, because cache access had lapsed
	isIdle              bool // its stored answer has been sent, and no catch-up is running
	needsCatchUp        bool
	failureCount        int // consecutive failed catch-ups
}

// getTracker returns the subscription's tracker, which the first call creates.
func (c *client) getTracker(sub *live.Subscription) *tracker {
	t, exists := sub.Tracker().(*tracker)
	if !exists {
		t = &tracker{client: c, sub: sub, firstAnnounce: c.backend.announcedCount.Load()}
		sub.SetTracker(t) // before the generation is read, so that a later gap finds the tracker
		t.mu.Lock()
		defer t.mu.Unlock()
		t.filters = slices.Repeat([]filterState{{generation: c.backend.gapGeneration.Load()}}, len(sub.Filters))
	}
	return t
}

func listTrackers(subs []*live.Subscription) (trackers []*tracker) {
	for _, sub := range subs {
		if t, ok := sub.Tracker().(*tracker); ok {
			trackers = append(trackers, t)
		}
	}
	return trackers
}

// recordLookup notes the cached answer of filter i. After a miss, runForSubscription overrides it.
func (t *tracker) recordLookup(i int, answer []*nostr.Event) {
	baseline := t.client.backend.newBaseline(&t.sub.Filters[i], answer)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.filters[i].isPending {
		t.filters[i].baseline = baseline
	}
}

// runForSubscription is run for the first answer of a subscription, which it records.
func (r *resolution) runForSubscription(ctx context.Context) (live.Answer, error) {
	t, b := r.tracker, r.client.backend
	r.upstream.waitForProfiles(ctx) // a feed that starts before the fetch leaves no gap
	generation, baseline := b.gapGeneration.Load(), b.newEmptyBaseline()
	t.mu.Lock()
	for i := range t.filters {
		t.filters[i].baseline, t.filters[i].isPending = baseline, true
	}
	before := slices.Clone(t.filters)
	t.mu.Unlock()

	answer, err := r.run(ctx)
	for i := range r.results {
		if t.recordResult(r.upstream, i, &r.results[i], before[i], firstAnswer, generation); r.results[i].Retry {
			t.requestCatchUp() // late events still reach the subscription
		}
	}
	return answer, err
}

// StoredAnswerSent implements live.Tracker.
func (t *tracker) StoredAnswerSent() {
	if t.continueOrIdle() {
		t.client.backend.Workers.Go(t.retryCatchUps)
	}
}

// recordGap notes that every filter may have lost live events.
func (t *tracker) recordGap() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.filters {
		t.filters[i].localGaps++
	}
}

// requestCatchUp notes that a catch-up is needed, and reports whether the caller must call startCatchUp.
func (t *tracker) requestCatchUp() (wasIdle bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	wasIdle, t.isIdle, t.needsCatchUp = t.isIdle, false, true
	return wasIdle
}

// startCatchUp catches up in the background, and calls done after the first attempt.
func (t *tracker) startCatchUp(done func()) {
	started := t.client.backend.Workers.Go(func() {
		t.catchUp(t.sub.Context())
		done()
		t.retryCatchUps()
	})
	if !started {
		done()
	}
}

func (t *tracker) retryCatchUps() {
	ctx, delays := t.sub.Context(), backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.Multiplier, delays.MaxInterval = 100*time.Millisecond, 2.5, 10*time.Second
	for t.continueOrIdle() && wait.For(ctx, delays.NextBackOff()) {
		t.catchUp(ctx)
	}
}

// continueOrIdle reports whether a catch-up is needed, and otherwise marks the tracker idle.
func (t *tracker) continueOrIdle() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isIdle = !t.needsCatchUp; t.isIdle {
		t.failureCount = 0
	}
	return t.needsCatchUp
}
