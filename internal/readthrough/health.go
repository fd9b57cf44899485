package readthrough

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// healthCheckInterval is how often an archive is checked for changes that its feed does not report.
const healthCheckInterval = 250 * time.Millisecond

// runHealthChecks tracks an archive's state apart from its feed.
func (a *archive) runHealthChecks() {
	up := a.upstream
	ticker := time.NewTicker(healthCheckInterval)
	defer ticker.Stop()
	var wasFeedless, wasGated, didShareAuth bool
	for {
		select {
		case <-up.workers.Context.Done():
			return
		case <-a.timedOut:
			a.probeStall()
		case <-ticker.C:
		}
		profile := a.Profile()
		feedless, gated := a.isFeedless(), profile.Gated && !up.isKeyed
		if gated && !wasGated { // or its events would still be served while it is down
			up.cache.Unmark(a.index, new(nostr.All()), true)
		}
		// Clients authenticate to one archive of several, preferably one that restricts kinds.
		sharesAuth := profile.Connected && profile.UsesAuth && len(up.archives) > 1
		if sharesAuth && !didShareAuth {
			a.ScheduleAccessProbes(up.settings.Rules.Private.Kinds)
		}
		if feedless && !wasFeedless {
			up.backend.handleArchiveReturn(true)
		}
		wasFeedless, wasGated, didShareAuth = feedless, gated, sharesAuth
		a.wasConnected.CompareAndSwap(false, profile.Connected)
	}
}

// getRestrictedKindsKey returns the key of the store's state under which RestrictedKinds is saved.
func (a *archive) getRestrictedKindsKey() string { return "restricted-kinds." + strconv.Itoa(a.index) }

// loadRestrictedKinds lets a restarted edge keep a kind from other archives while this one is down.
func (a *archive) loadRestrictedKinds() {
	var saved nostr.KindSet
	if text, ok := a.upstream.store.State(a.getRestrictedKindsKey()); ok && saved.UnmarshalText([]byte(text)) == nil {
		for _, kind := range saved.Kinds {
			a.RestrictKind(kind)
		}
	}
}

// dropRestrictedKinds removes each kind from the cache once the archive restricts it.
func (a *archive) dropRestrictedKinds() {
	for kind, wasPublic := range a.WatchRestrictions(a.upstream.workers.Context) {
		if err := a.upstream.store.SetState(a.getRestrictedKindsKey(), nostr.KindSet{Kinds: a.RestrictedKinds()}.String()); err != nil {
			a.upstream.backend.Log.Error("the archive's restricted kinds could not be saved", "archive", a.Name(), "error", err)
		}
		ofKind := nostr.All()
		ofKind.Kinds = []nostr.Kind{kind}
		a.upstream.cache.Unmark(a.index, &ofKind, wasPublic)
	}
}

// probeStall distinguishes a slow query from an archive that answers nothing. While even
// the smallest request times out, queries do not wait for the archive, so that it
// consumes no client's time and fetch slots.
func (a *archive) probeStall() {
	up := a.upstream
	for {
		ctx, cancel := context.WithTimeout(up.workers.Context, up.settings.ArchiveTimeout)
		_, err := a.Fetch(ctx, nostr.ByIDs(nostr.ID{}))
		stalled := err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded)
		cancel()
		if errors.Is(err, archiveclient.ErrBusy) { // it was never asked
			if a.stalled.Load() && wait.For(up.workers.Context, healthCheckInterval) {
				continue
			}
			return
		}
		switch was := a.stalled.Swap(stalled); {
		case stalled && !was:
			up.backend.Log.Warn("the archive is connected but does not answer", "archive", a.Name())
		case !stalled && was:
			up.backend.handleArchiveReturn(false)
		}
		if !stalled {
			return
		}
	}
}
