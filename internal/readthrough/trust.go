package readthrough

import (
	"slices"
	"sync"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Coverage depends on the feed delivering every new event. An event that the archive
// serves, that is new since some earlier page, and that the feed has not delivered, is
// a suspect. If the feed is not merely late, that is counter-evidence: all coverage is
// revoked, since nothing tells what else the feed skipped.

const (
	// defaultFeedLag is how late a feed may be. It doubles, up to maxFeedLag, when a feed proves later.
	defaultFeedLag = 2 * time.Second
	maxFeedLag     = 30 * time.Second
	maxSuspects    = 4096
	// checksAfterSecondFailure is how many checks must pass before a feed is trusted that has
	// failed twice without delivering any event. After its first failure, one must.
	checksAfterSecondFailure = 20
)

// peerSkipped carries events that the sender's feed skipped.
const peerSkipped peer.Type = "skipped"

// feedTrust is the evidence for and against one feed.
type feedTrust struct {
	hasSuspects wait.Signal

	mu          sync.Mutex
	delivered   recentIDs[struct{}]
	suspects    []nostr.ID
	maxLag      time.Duration
	lastSkipped nostr.ID // zero if none, or if it has arrived since
	failedIdle  bool     // it has failed, and delivered nothing since
	// checksRequired is how many checks must still pass. While it is not 0 the archive counts as having no feed.
	checksRequired int

	// The latest sample of the archive's newest events.
	sampleIDs            []nostr.ID
	sampleSince          int64 // the sample has every event from this created_at up
	sampleDeliveredCount int64 // delivered.addedCount at that time
}

// recordDelivery records the feed's events, and reports whether that ends a distrust. The caller holds mu.
func (t *feedTrust) recordDelivery(events []*nostr.Event) (wasDistrusted bool) {
	for _, e := range events {
		t.delivered.add(e.ID, struct{}{})
	}
	if t.lastSkipped != (nostr.ID{}) && t.delivered.has(t.lastSkipped) {
		t.maxLag, t.lastSkipped = min(2*t.maxLag, maxFeedLag), nostr.ID{}
	}
	wasDistrusted = t.checksRequired > 0
	t.checksRequired, t.failedIdle = 0, false
	return wasDistrusted
}

// setSample sets the page of newest events with which the next check compares. The caller holds mu.
func (t *feedTrust) setSample(sample archiveclient.Page) {
	t.sampleIDs, t.sampleDeliveredCount = listIDs(sample.Events), t.delivered.addedCount
	switch {
	case sample.Hints.Has(nostr.Incomplete):
		t.sampleSince = nostr.Forever
	case sample.Sent == 0 || sample.Hints.Has(nostr.Finish):
		t.sampleSince = 0
	default:
		t.sampleSince = min(sample.Oldest, nostr.Forever-1) + 1
	}
}

func (t *feedTrust) isDistrusted() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.checksRequired > 0
}

func (t *feedTrust) wasDelivered(id nostr.ID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.delivered.has(id)
}

// checkAgainstCoverage takes events that the archive has served by any route, before they are stored.
func (a *archive) checkAgainstCoverage(events []*nostr.Event) {
	for _, e := range events {
		if a.upstream.cache.IsMissing(a.index, e) {
			a.trust.mu.Lock()
			a.addSuspect(e)
			a.trust.mu.Unlock()
		}
	}
}

// isUndelivered reports whether the feed should have delivered a new event, and has not. The caller holds trust.mu.
func (a *archive) isUndelivered(e *nostr.Event) bool {
	return !coveredcache.IsUncacheableKind(e.Kind) && !a.IsPrivateKind(e.Kind) && !a.trust.delivered.has(e.ID)
}

// addSuspect requires trust.mu.
func (a *archive) addSuspect(e *nostr.Event) {
	if a.isUndelivered(e) && a.FeedUp() && len(a.trust.suspects) < maxSuspects {
		a.trust.suspects = append(a.trust.suspects, e.ID)
		a.trust.hasSuspects.Raise()
	}
}

// verifySuspects gives the feed time to deliver each suspect, and distrusts it if one that it lacks is still served.
func (a *archive) verifySuspects() {
	up, trust := a.upstream, &a.trust
	trust.mu.Lock()
	ids, state, deliveredCount, maxLag := trust.suspects, up.cache.GetFeedState(a.index), trust.delivered.addedCount, trust.maxLag
	trust.suspects = nil
	trust.mu.Unlock()
	if len(ids) == 0 || !wait.For(up.workers.Context, maxLag) {
		return
	}
	if ids = slices.DeleteFunc(ids, trust.wasDelivered); len(ids) == 0 {
		return
	}
	ctx, cancel := up.newFetchContext()
	defer cancel()
	served, _ := a.Fetch(ctx, nostr.ByIDs(ids[:min(len(ids), archiveclient.ShortList)]...)) // an error leaves no evidence

	trust.mu.Lock()
	skipped := slices.DeleteFunc(served.Events, func(e *nostr.Event) bool { return !a.isUndelivered(e) || up.store.IsObsolete(e) })
	state.IsUp = true // it may have been suspended then, but must have had no gap since
	isProved := len(skipped) > 0 && up.cache.GetFeedState(a.index) == state && trust.delivered.hasAllSince(deliveredCount)
	if isProved {
		a.distrustFeed(skipped[0], trust.delivered.addedCount == deliveredCount)
	}
	trust.mu.Unlock()
	if isProved {
		a.shareEvents(peerSkipped, skipped...)
	}
}

func (a *archive) runSuspectChecks() {
	for a.trust.hasSuspects.Await(a.upstream.workers.Context) {
		a.verifySuspects()
	}
}

// distrustFeed revokes all coverage and restarts the feed. An idle feed stays
// distrusted until it delivers an event or checks pass. The caller holds trust.mu.
func (a *archive) distrustFeed(skipped *nostr.Event, isIdle bool) {
	up := a.upstream
	up.cache.SuspendFeed(a.index)
	up.cache.RevokeArchive(a.index)
	up.backend.Log.Warn("the archive serves an event that its feed never carried; coverage is revoked", "archive", a.Name(), "event", skipped.ID)
	up.backend.metrics.feedBreaks.WithLabelValues("silent").Inc()
	if a.trust.lastSkipped = skipped.ID; isIdle {
		if a.trust.checksRequired = 1; a.trust.failedIdle {
			a.trust.checksRequired = checksAfterSecondFailure
		}
		a.trust.failedIdle = true
	}
	a.RestartFeed()
}

// receiveSkipped applies a peer's counter-evidence, which holds for this feed too unless it delivered the events.
func (a *archive) receiveSkipped(events []*nostr.Event) {
	a.trust.mu.Lock()
	defer a.trust.mu.Unlock()
	if i := slices.IndexFunc(events, a.isUndelivered); i >= 0 && a.FeedUp() {
		a.distrustFeed(events[i], false)
	}
}

// runFeedChecks looks for suspects even if no client does: a connection can
// answer pings and still have lost its subscription.
func (a *archive) runFeedChecks() {
	for wait.For(a.upstream.workers.Context, a.upstream.settings.FeedCheck) {
		if !a.FeedUp() {
			a.askPeersForFeed()
		}
		if a.Profile().Feed {
			a.checkFeed()
		}
	}
}

// checkFeed compares two samples. created_at says nothing of when an event arrived,
// but one that the earlier sample would have included has arrived since.
func (a *archive) checkFeed() {
	up, trust := a.upstream, &a.trust
	ctx, cancel := up.newFetchContext()
	defer cancel()
	feedSince := up.cache.GetFeedState(a.index).Since
	sample, err := a.FetchSample(ctx)
	if archiveclient.IsAuthError(err) {
		a.ScheduleAccessProbes(nil)
	}
	trust.mu.Lock()
	defer trust.mu.Unlock()
	if err != nil || up.cache.GetFeedState(a.index).Since != feedSince {
		return
	}
	hasSuspects := false
	for _, e := range sample.Events {
		isNew := e.CreatedAt >= trust.sampleSince && !slices.Contains(trust.sampleIDs, e.ID)
		if isNew && a.isUndelivered(e) && trust.delivered.hasAllSince(trust.sampleDeliveredCount) {
			hasSuspects = true
			a.addSuspect(e)
		}
	}
	trust.setSample(sample)
	switch {
	case trust.checksRequired == 0:
	case hasSuspects:
		trust.checksRequired = checksAfterSecondFailure
	default:
		if trust.checksRequired--; trust.checksRequired == 0 {
			a.RestartFeed()
		}
	}
}
