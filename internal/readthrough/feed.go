package readthrough

import (
	"slices"
	"time"

	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/nostr"
)

// feed applies one archive's live feed.
type feed struct{ *archive }

func (a feed) FeedUp(resumed bool) {
	up, baseline := a.upstream, a.FeedBaseline()
	a.wasConnected.Store(true)
	a.trust.mu.Lock()
	if a.trust.checksRequired > 0 {
		up.cache.DisableFeed(a.index)
	} else if !up.cache.StartFeed(a.index, resumed) {
		a.trust.suspects = nil
	}
	a.trust.setSample(baseline)
	a.trust.mu.Unlock()
	up.backend.handleArchiveReturn(!resumed)
}

func (a feed) FeedDown() {
	up := a.upstream
	if up.cache.SuspendFeed(a.index); up.workers.Context.Err() == nil {
		up.backend.metrics.feedBreaks.WithLabelValues("down").Inc()
		up.backend.handleFeedDown()
		a.askPeersForFeed()
	}
}

func (a feed) FeedEvents(events []*nostr.Event) {
	up := a.upstream
	up.backend.metrics.feedEvents.Add(float64(len(events)))
	public, withheld := a.partitionByAccess(up.verifyEvents(events))
	a.OfferCanaries(public)

	a.trust.mu.Lock() // so that a check sees no event as delivered before it is stored
	wasDistrusted := a.trust.recordDelivery(events)
	up.backend.announceMu.Lock()
	var newEvents []*nostr.Event
	isOpen := up.cache.ApplyFeed(a.index, public)
	if isOpen {
		newEvents = up.markAnnounced(public)
	}
	up.backend.announceMu.Unlock()
	a.trust.mu.Unlock()
	if !isOpen {
		return
	}

	up.evict()
	a.confirmFeedEvents(withheld)
	up.backend.announce(newEvents)
	up.echoes.notify(listIDs(public))
	if a.relayUntil.Load() > up.cache.Now() {
		a.shareEvents(peer.Relayed, public...)
	}
	if wasDistrusted {
		a.RestartFeed()
	}
}

// partitionByAccess removes the feed events that the archive may not serve to anonymous
// readers, since some apply no read policy to a live subscription. The withheld
// ones are stored if a fetch by id returns them.
func (a *archive) partitionByAccess(events []*nostr.Event) (public, withheld []*nostr.Event) {
	profile := a.Profile()
	mayHideKinds := profile.UsesAuth && !profile.Resumable
	public = slices.DeleteFunc(events, func(e *nostr.Event) bool {
		switch {
		case e.Kind == nostr.KindAuth:
		case !a.IsPrivateKind(e.Kind):
			if !mayHideKinds || e.Kind.Ephemeral() || coveredcache.IsErasure(e) || a.IsPublicKind(e.Kind) {
				return false
			}
			withheld = append(withheld, e)
		case a.upstream.isKeyed:
		case e.Kind.Ephemeral(): // no fetch can return it
			return profile.UsesAuth
		default:
			withheld = append(withheld, e)
		}
		return true
	})
	return public, withheld
}

func (a *archive) askPeersForFeed() {
	a.upstream.backend.Peers.Share(a.upstream.settings.CacheIdentity, &peer.Message{Type: peer.FeedLost, Archive: a.index}, time.Now())
}
