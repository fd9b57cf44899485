package readthrough

import (
	"fmt"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// auditsPerFeedCheck bounds the rate of audits.
	auditsPerFeedCheck = 3
	// maxAuditedEvents bounds the size of one audit.
	maxAuditedEvents = 100
)

// runAudits repeats sampled hits at the archives, which measures the rate of
// wrong answers, whatever their cause.
func (up *upstream) runAudits() {
	for wait.For(up.workers.Context, up.settings.FeedCheck/auditsPerFeedCheck) {
		if filter := up.auditSample.Load(); filter != nil {
			up.auditFilter(*filter)
			up.auditSample.Store(nil)
		}
	}
}

func (up *upstream) auditFilter(filter nostr.Filter) {
	filter.Limit = min(filter.Limit, maxAuditedEvents)
	cached, hints := up.Lookup(nil, &filter)
	if hints.Has(nostr.Incomplete) {
		return
	}
	wrong, ok := up.compareWithArchives(&filter, cached)
	if len(wrong) > 0 { // the feed or the archive's index may only be late
		if !wait.For(up.workers.Context, max(up.cache.GetIndexDelay(), defaultFeedLag)) {
			return
		}
		var stillWrong []*nostr.Event
		stillWrong, ok = up.compareWithArchives(&filter, cached)
		wrong = slices.DeleteFunc(wrong, func(e *nostr.Event) bool { return !containsEvent(stillWrong, e) })
	}
	if !ok {
		return
	}
	missing, extra := up.revokeWrongEvents(&filter, cached, wrong)
	if missing+extra == 0 {
		up.backend.metrics.auditMatches.Inc()
		return
	}
	up.backend.metrics.auditMismatches.Inc()
	up.backend.Log.Warn("an audit found a hit that differs from the archives' answer; its coverage is revoked",
		"filter", fmt.Sprintf("%.300s", filter.String()), "missing", missing, "extra", extra)
}

// compareWithArchives returns the events that are in only one of the two answers, and
// not because of the limit. It reports false if the archives gave no complete answer.
func (up *upstream) compareWithArchives(filter *nostr.Filter, cached []*nostr.Event) (difference []*nostr.Event, ok bool) {
	ctx, cancel := up.newFetchContext()
	defer cancel()
	var parts []filterResult
	for _, a := range up.archives {
		parts = append(parts, a.collectUncached(ctx, a, filter))
	}
	served := mergeResults(filter, parts...)
	if served.Hints.Has(nostr.Incomplete) {
		return nil, false
	}
	addAbsent := func(events, other []*nostr.Event) {
		for _, e := range events {
			withinLimit := len(other) < filter.Limit || nostr.NewestFirst(e, other[len(other)-1]) < 0
			if withinLimit && !containsEvent(other, e) && !up.isPrivateToKey(e) {
				difference = append(difference, e)
			}
		}
	}
	addAbsent(served.Events, cached)
	addAbsent(cached, served.Events)
	return difference, true
}

// revokeWrongEvents counts the differences that the feed has not explained since
// cached was read, and revokes the coverage that they contradict.
func (up *upstream) revokeWrongEvents(filter *nostr.Filter, cached, wrong []*nostr.Event) (missing, extra int) {
	for _, e := range wrong {
		wasDelivered := func(a *archive) bool {
			return a.trust.wasDelivered(e.ID) && (up.cache.Has(e.ID) || !up.cache.IsMissing(a.index, e))
		}
		switch {
		case up.workers.Context.Err() != nil || up.store.IsObsolete(e):
		case containsEvent(cached, e):
			up.cache.Remove(e)
			extra++
		case !slices.ContainsFunc(up.archives, wasDelivered):
			up.cache.RevokeEvent(e)
			missing++
		}
	}
	if wide, _ := archiveclient.Widen(filter); missing+extra > 0 {
		up.cache.RevokeFilter(&wide)
	}
	return missing, extra
}

func containsEvent(events []*nostr.Event, e *nostr.Event) bool {
	return slices.ContainsFunc(events, func(other *nostr.Event) bool { return other.ID == e.ID })
}
