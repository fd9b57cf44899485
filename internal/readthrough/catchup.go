package readthrough

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// maxConcurrentCatchUps paces catch-ups, so that a returning archive gets no burst of requests.
	maxConcurrentCatchUps = 8
	// maxCatchUpAttempts is the number of consecutive failed attempts allowed, which take about 7 s.
	maxCatchUpAttempts = 6
	// maxRefetchedEvents bounds the sent events that a catch-up fetches again for one filter.
	maxRefetchedEvents = 1 << 15
)

var (
	errAmbiguousEvent  = errors.New("a backdated event cannot be distinguished from one that the filter's limit excluded")
	errTooManyMissed   = errors.New("their number exceeds max-limit")
	errSentLogOverflow = errors.New("the subscription has received too many events to deduplicate")
	errFetchFailed     = errors.New("they could not be fetched from the archive")
)

// catchUpAttempt fetches what a subscription has missed. A gap is an interval in
// which live events may have been lost. After one, each affected filter is
// fetched in full and compared with the sent log and the filter's baseline.
type catchUpAttempt struct {
	tracker    *tracker
	upstream   *upstream
	generation uint64        // Backend.gapGeneration before the fetch
	filters    []filterState // a copy
	hasGap     []bool        // for each filter
	results    []filterResult
}

// catchUp sends the events that the subscription has missed, or closes it if
// they cannot be determined exactly.
func (t *tracker) catchUp(ctx context.Context) {
	b, sub := t.client.backend, t.sub
	b.Memory.WaitUntilNotFull(ctx) // otherwise load shedding would use up the attempts
	c := catchUpAttempt{tracker: t, upstream: b.upstream.Load()}
	t.mu.Lock() // a gap after the generation is read must set needsCatchUp after it is cleared
	c.filters, c.generation, t.needsCatchUp = slices.Clone(t.filters), b.gapGeneration.Load(), false
	t.mu.Unlock()
	for i := range c.filters {
		c.hasGap = append(c.hasGap, c.filters[i].hasGap(&sub.Filters[i], c.generation))
	}
	sub.FreezeSentLog(true)
	defer sub.FreezeSentLog(false)

	// The smaller fetch usually decides the outcome, and bounds the cost of a filter with a long history.
	missed, err := c.fetchMissed(ctx, b.Settings.Load().DefaultLimit)
	if errors.Is(err, errTooManyMissed) {
		missed, err = c.fetchMissed(ctx, b.Settings.Load().MaxLimit)
	}
	if err == nil {
		sub.Send(missed)
		err = c.finish()
	}
	if refusal, ok := errors.AsType[nostr.Refusal](err); ok {
		sub.CloseWith(refusal)
	} else if err != nil && ctx.Err() == nil {
		sub.CloseWith(b.refuseMissedEvents(err))
	}
}

// fetchMissed returns the events to send, allowing for maxMissed of them for each filter.
func (c *catchUpAttempt) fetchMissed(ctx context.Context, maxMissed int) (missed []*nostr.Event, err error) {
	filters := slices.Clone(c.tracker.sub.Filters)
	_, sent := c.tracker.sub.ListUnsent(nil)
	sentCount := min(sent.TotalCount, maxRefetchedEvents)
	for i := range filters {
		if !c.filters[i].isPending {
			filters[i].Limit = 0 // which still opens any listener that it needs
		}
		if c.hasGap[i] {
			filters[i].Limit += sentCount + max(c.filters[i].oldCount, 0) + maxMissed
		}
	}
	r := c.tracker.client.newResolution(filters)
	r.tracker = c.tracker
	ctx, cancel := context.WithTimeout(ctx, c.upstream.settings.GetFetchTimeout())
	defer cancel()
	if _, err := r.run(ctx); err != nil {
		return nil, nostr.AsRefusal(err)
	}
	c.results = r.results
	for i := range filters {
		events, err := c.selectMissed(i, filters[i].Limit)
		if err != nil {
			return nil, err
		}
		missed = append(missed, events...)
	}
	return nostr.Union(missed), nil
}

// selectMissed returns the events to send from the result of filter i, which was fetched with fetchLimit.
func (c *catchUpAttempt) selectMissed(i, fetchLimit int) (missed []*nostr.Event, err error) {
	sub, filter, result := c.tracker.sub, &c.filters[i], &c.results[i]
	storedCount := 0 // of the events that form the filter's stored answer
	if filter.isPending {
		storedCount = min(sub.Filters[i].Limit, len(result.Events))
	}
	missed, err = c.removeSent(result.Events[:storedCount])
	if err != nil || !c.hasGap[i] {
		return missed, err
	}
	candidates, err := c.removeSent(result.Events[storedCount:])
	if err != nil {
		return nil, err
	}
	store, hasUnknown := c.tracker.client.backend.Store, false
	for _, e := range candidates {
		if !e.Kind.Ephemeral() && !filter.isOld(store, e) {
			missed, hasUnknown = append(missed, e), hasUnknown || e.CreatedAt < filter.floor
		}
	}
	// If every old event is accounted for, the other events below the floor are new.
	isAmbiguous := hasUnknown && filter.countOld(store, result.Events) != filter.oldCount
	isTruncated := result.Hints.Has(nostr.More) || (len(result.Events) >= fetchLimit && !result.Hints.Has(nostr.Finish))
	switch {
	case isAmbiguous && (!isTruncated || filter.oldCount == unknownCount):
		return nil, errAmbiguousEvent
	case isTruncated:
		return nil, errTooManyMissed
	}
	return missed, nil
}

// removeSent returns a copy of events without those that the subscription has received.
func (c *catchUpAttempt) removeSent(events []*nostr.Event) ([]*nostr.Event, error) {
	t := c.tracker
	events, sent := t.sub.ListUnsent(events)
	if len(events) == 0 || !sent.HasDropped {
		return events, nil
	}
	// The node's record of announcements extends the sent log if all dropped events came that way.
	events, ok := t.client.backend.removeAnnounced(events, t.firstAnnounce)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !ok || sent.DroppedUnpublished || t.missedAnnouncements {
		return nil, errSentLogOverflow
	}
	return events, nil
}

// finish records the results, and schedules another attempt if one is needed.
func (c *catchUpAttempt) finish() error {
	t := c.tracker
	shouldRetry, hasOpenGap := false, false
	for i := range c.results {
		purpose := lateAnswer
		if c.hasGap[i] {
			purpose = gapRecovery
		}
		isVerified := t.recordResult(c.upstream, i, &c.results[i], c.filters[i], purpose, c.generation)
		shouldRetry, hasOpenGap = shouldRetry || c.results[i].Retry, hasOpenGap || !isVerified
	}
	// An archive that is unreachable, or whose feed is broken, triggers a catch-up when it returns, and is not polled.
	isAvailable := func(a *archive) bool { return a.isReachable() && (a.FeedUp() || a.isFeedless()) }
	shouldRetry = shouldRetry || (hasOpenGap && c.upstream.holdsForAll(isAvailable))

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failureCount++; !shouldRetry {
		t.failureCount = 0
	}
	isExhausted := t.failureCount >= maxCatchUpAttempts
	if t.needsCatchUp = t.needsCatchUp || (shouldRetry && !isExhausted); isExhausted && hasOpenGap {
		return errFetchFailed
	}
	return nil
}

func (b *Backend) runCatchUps() {
	ticker := time.NewTicker(baselineInterval)
	defer ticker.Stop()
	for {
		select {
		case <-b.Workers.Context.Done():
			return
		case <-ticker.C:
			b.captureBaselines()
		case <-b.needsCatchUp:
			b.startCatchUps(listTrackers(b.Hub.ListSubscriptions()))
		}
	}
}

// catchUpAfterSignIn has the filters that may now match private events answered again, within their limits.
func (c *client) catchUpAfterSignIn(up *upstream) {
	b, trackers := c.backend, listTrackers(c.Subscriptions.List())
	for _, t := range trackers {
		t.mu.Lock()
		for i := range t.filters {
			if filter := &t.filters[i]; c.selectRoute(up, &t.sub.Filters[i]).archive != nil {
				filter.floor, filter.oldCount, filter.isPending = b.Now().Unix()+1, unknownCount, true
				filter.signInCount++
			}
		}
		t.mu.Unlock()
	}
	b.Workers.Go(func() { b.startCatchUps(trackers) })
}

// catchUpAfterLapse handles a client whose admission to the cache has lapsed, so that it missed
// announcements. Its filters are fetched again, on its dedicated connection if need be.
func (c *client) catchUpAfterLapse() {
	trackers := listTrackers(c.Subscriptions.List())
	for _, t := range trackers {
		t.recordGap()
		t.mu.Lock()
		t.missedAnnouncements = true
		t.mu.Unlock()
	}
	c.backend.startCatchUps(trackers)
}

// startCatchUps starts maxConcurrentCatchUps at a time. A tracker that is not idle catches up by itself afterwards.
func (b *Backend) startCatchUps(trackers []*tracker) {
	slots := budget.New(nil, maxConcurrentCatchUps)
	for _, t := range trackers {
		if t.requestCatchUp() && slots.Reserve(b.Workers.Context, 1) == nil {
			// A slow consumer must not delay the others.
			t.startCatchUp(wait.AtLatest(b.Settings.Load().ArchiveTimeout, func() { slots.Release(1) }))
		}
	}
}
