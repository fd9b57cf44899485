package readthrough

import (
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	maxConfirmations = 4096
	// maxConfirmAttempts take about 6 s.
	maxConfirmAttempts = 6
	// reconfirmInterval spaces the fetches of an event that the archive may not have indexed yet.
	reconfirmInterval = 250 * time.Millisecond
)

// confirmation is an event that enters the cache only if a fetch by id returns it.
type confirmation struct {
	id    nostr.ID
	isNew bool // it is to be announced
	// withheld is the event without its content, if it came from the feed. Coverage then depends on it.
	withheld *nostr.Event
	// retryUntil is the time up to which a withheld event's absence may mean that it is not indexed yet.
	retryUntil int64
}

func (a *archive) enqueueConfirmation(c confirmation) bool {
	select {
	case a.confirmations <- c:
		return true
	default:
		return false
	}
}

// confirmFeedEvents enqueues the events, and drops those that exceed the queue's limits.
func (a *archive) confirmFeedEvents(events []*nostr.Event) {
	for _, e := range events {
		retryUntil := a.upstream.cache.Now() + int64(coveredcache.MaxIndexDelay)
		c := confirmation{id: e.ID, isNew: true, withheld: e.WithoutContent(), retryUntil: retryUntil}
		a.withheldBudget.ForceReserve(c.withheld.Size())
		if a.withheldBudget.Used() > a.withheldBudget.Limit() || !a.enqueueConfirmation(c) {
			a.dropUnconfirmed(c)
		}
	}
}

// runConfirmations fetches all queued confirmations in one request.
func (a *archive) runConfirmations() {
	for batch := range wait.Batches(a.upstream.workers.Context, a.confirmations, maxConfirmations) {
		for chunk := range slices.Chunk(batch, a.Profile().MaxIDs()) {
			a.confirmWithRetries(chunk)
		}
	}
}

// confirmWithRetries retries only the feed's events, which subscribers get by no other route.
func (a *archive) confirmWithRetries(batch []confirmation) {
	delay := backoff.NewExponentialBackOff()
	delay.InitialInterval, delay.Multiplier = 50*time.Millisecond, 3
	for failureCount := 0; len(batch) > 0; {
		remaining, hasProgress, err := a.confirmBatch(batch)
		if batch = remaining; hasProgress || len(batch) == 0 { // a page may be truncated for its size
			continue
		}
		for _, c := range batch {
			a.upstream.cache.SkipFeedEvent(c.withheld)
		}
		if failureCount++; failureCount == maxConfirmAttempts || !a.isRetryable(err) || !wait.For(a.upstream.workers.Context, delay.NextBackOff()) {
			a.dropUnconfirmed(batch...)
			return
		}
	}
}

// confirmBatch returns the feed's events that err has left unconfirmed, and whether the archive served any event.
func (a *archive) confirmBatch(batch []confirmation) (remaining []confirmation, hasProgress bool, err error) {
	up := a.upstream
	var ids, doneIDs []nostr.ID
	for _, c := range batch {
		if c.withheld != nil || !up.cache.Has(c.id) {
			ids = append(ids, c.id)
		}
	}
	ctx, cancel := up.newFetchContext()
	defer cancel()
	page := archiveclient.ResultPage{RequestedAt: up.cache.Now()}
	if page.Events, err = a.fetchByIDs(ctx, ids); archiveclient.IsAuthError(err) {
		err = nil // an answer too: they are hidden
	}

	var newEvents []*nostr.Event
	up.backend.announceMu.Lock()
	a.commitPage(&page, false)
	for _, c := range batch {
		switch i := slices.IndexFunc(page.Events, func(e *nostr.Event) bool { return e.ID == c.id }); {
		case i >= 0:
			up.cache.ApplyConfirmed(a.index, page.Events[i], page.RequestedAt, c.withheld != nil)
			if doneIDs = append(doneIDs, c.id); c.isNew {
				newEvents = append(newEvents, page.Events[i])
			}
		case !c.isNew: // a new write that is not served yet may still echo; a duplicate never does
			doneIDs = append(doneIDs, c.id)
		case c.withheld != nil && err != nil:
			remaining = append(remaining, c)
			continue
		case c.withheld != nil && a.scheduleReconfirmation(c):
			continue
		}
		a.releaseWithheld(c)
	}
	newEvents = up.markAnnounced(newEvents)
	up.backend.announceMu.Unlock()
	up.evict()
	up.backend.announce(newEvents)
	up.echoes.notify(doneIDs)
	return remaining, len(page.Events) > 0, err
}

// scheduleReconfirmation schedules another fetch of a withheld event that was
// absent, unless it is probably hidden rather than not indexed yet.
func (a *archive) scheduleReconfirmation(c confirmation) bool {
	up, kind := a.upstream, c.withheld.Kind
	if a.IsPrivateKind(kind) || up.cache.Now() > c.retryUntil || up.store.IsObsolete(c.withheld) {
		return false
	}
	if !a.WasAccepted(kind) {
		a.ScheduleAccessProbes([]nostr.Kind{kind})
	}
	time.AfterFunc(reconfirmInterval, func() {
		if up.workers.Context.Err() == nil && !a.enqueueConfirmation(c) {
			a.dropUnconfirmed(c)
		}
	})
	return true
}

// dropUnconfirmed gives up on feed events. Where the archive uses AUTH, private ones are
// likely to be hidden, and closing an anonymous subscription would reveal that they exist.
func (a *archive) dropUnconfirmed(batch ...confirmation) {
	for _, c := range batch {
		a.upstream.cache.SkipFeedEvent(c.withheld)
		a.releaseWithheld(c)
		a.upstream.backend.metrics.dropped.WithLabelValues("unconfirmed").Inc()
		if !a.Profile().UsesAuth || !a.IsPrivateKind(c.withheld.Kind) {
			a.upstream.backend.handleLostEvent(c.withheld)
		}
	}
}

func (a *archive) releaseWithheld(c confirmation) {
	if c.withheld != nil {
		a.withheldBudget.Release(c.withheld.Size())
	}
}
