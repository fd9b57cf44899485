package readthrough

import (
	"slices"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/nostr"
)

// maxReplicaLag is added to the age of a peer's page, for an archive that is
// several servers, of which the peer's may be a little behind.
const maxReplicaLag = 250 * time.Millisecond

// peerErased carries deletions and uncacheable events that the archive has accepted through the sender.
const peerErased peer.Type = "erased"

func (a *archive) sharePage(page *archiveclient.ResultPage) {
	up := a.upstream
	// A peer buffers a few copies of the page that each of the others is sending it.
	if nostr.SumSizes(page.Events) > min(up.getFetchBytes()/8, peer.MaxEventBytes) {
		return
	}
	events := slices.DeleteFunc(slices.Clone(page.Events), up.isPrivateToKey)
	realNow := time.Now() // read first, so that a pause can only date the page earlier
	up.backend.Peers.Share(up.settings.CacheIdentity, &peer.Message{
		Type: peer.Fetched, Archive: a.index, Filter: new(page.Filter), Events: events,
		Proved: page.Proved, ProvedSince: page.ProvedSince,
	}, realNow.Add(-time.Duration(up.cache.Now()-page.RequestedAt)))
}

func (a *archive) shareEvents(messageType peer.Type, events ...*nostr.Event) {
	for _, batch := range peer.Batches(events) {
		a.upstream.backend.Peers.Share(a.upstream.settings.CacheIdentity, &peer.Message{Type: messageType, Archive: a.index, Events: batch}, time.Now())
	}
}

// receive applies a peer's message, which holds as of the real time learntAt.
func (up *upstream) receive(m *peer.Message, learntAt time.Time) {
	if m.Archive < 0 || m.Archive >= len(up.archives) || up.workers.Context.Err() != nil {
		return
	}
	a := up.archives[m.Archive]
	// Dated too late, a page would prove that newer events do not exist.
	// With the clocks read in this order, a pause can only date it earlier.
	now := up.cache.Now()
	age := time.Since(learntAt)
	page := archiveclient.ResultPage{RequestedAt: now - int64(age+maxReplicaLag)}
	switch {
	case m.Type == peer.FeedLost:
		a.relayUntil.Store(page.RequestedAt + 2*int64(up.settings.FeedCheck))
	case m.Type == peerErased:
		up.cache.ApplyAccepted(a.index, up.verifyEvents(m.Events)...)
	case m.Type == peerSkipped:
		a.receiveSkipped(m.Events)
	case m.Type == peer.Fetched && m.Filter != nil && m.Filter.Extra == "" && m.Filter.AllOf == nil:
		page.Filter, page.Proved, page.ProvedSince = *m.Filter, m.Proved, max(m.ProvedSince, m.Filter.Since)
		page.Events = a.verifyServed(slices.DeleteFunc(m.Events, func(e *nostr.Event) bool { return !m.Filter.Match(e) }))
		a.commitPage(&page, true)
		up.evict()
	case m.Type == peer.Learnt:
		page.Events = a.verifyServed(m.Events)
		a.commitNewEvents(&page, age)
	case m.Type == peer.Relayed && !a.FeedUp():
		page.Events = up.verifyEvents(m.Events)
		a.commitNewEvents(&page, age)
	}
}

// verifyServed verifies events that the archive served to a peer, and records them as evidence.
func (a *archive) verifyServed(events []*nostr.Event) []*nostr.Event {
	events = a.upstream.verifyEvents(events)
	a.checkAgainstCoverage(events)
	a.RecordPublicKinds(events)
	return events
}

// commitNewEvents stores a peer's new events, and announces them unless they are old and this node's feed is up.
func (a *archive) commitNewEvents(page *archiveclient.ResultPage, age time.Duration) {
	up := a.upstream
	var newEvents []*nostr.Event
	up.backend.announceMu.Lock()
	if a.commitPage(page, true) && (age < coveredcache.MaxPeerDelay || !a.FeedUp()) {
		newEvents = up.markAnnounced(page.Events)
	}
	up.backend.announceMu.Unlock()
	up.evict()
	up.backend.announce(newEvents)
}

// storeHotSet stores a peer's most used events; marks has the archives that served each.
// They bring no coverage, but are served while an archive is down, and need not be
// fetched when NIP-77 revalidates them.
func (up *upstream) storeHotSet(events []*nostr.Event, marks []uint32) {
	servedBy := make(map[nostr.ID]cache.ArchiveSet, len(events))
	for i, mark := range marks[:min(len(marks), len(events))] {
		servedBy[events[i].ID] = cache.ArchiveSet(mark)
	}
	events = up.verifyEvents(events)
	for _, a := range up.archives {
		served := slices.DeleteFunc(slices.Clone(events), func(e *nostr.Event) bool { return servedBy[e.ID]&a.asSet() == 0 })
		a.commitPage(&archiveclient.ResultPage{Events: served}, true)
	}
	up.evict()
}
