package edge_test

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestPurgeMakesTheNextQueryAskTheArchive(t *testing.T) {
	events := makeNotes(alice, baseTime, 2)
	for name, purge := range map[string]edge.Purge{
		"id": {IDs: []nostr.ID{events[0].ID}}, "author": {Authors: []nostr.PubKey{alice.PubKey()}}, "everything": {Everything: true},
	} {
		archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
		c.expectQuery(byAuthor(alice), edge.Miss, events...)
		archive.Drop(events[0].ID)
		if dropped, err := node.Purge(purge); dropped == 0 || err != nil {
			t.Errorf("by %s: dropped %d, %v", name, dropped, err)
		}
		if x := node.Explain(new(byAuthor(alice))); x.Hit || x.Coverage[0].Uncovered != 1 {
			t.Errorf("by %s: %+v", name, x)
		}
		c.expectQuery(byAuthor(alice), edge.Miss, events[1])
	}
}

func TestAnInFlightFetchDoesNotUndoAPurge(t *testing.T) {
	events := makeNotes(alice, baseTime, 2)
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true}, events...)
	purge := sync.OnceFunc(func() { // the page holds the event already
		archive.Drop(events[0].ID)
		fixture.Must(node.Purge(edge.Purge{IDs: []nostr.ID{events[0].ID}}))
	})
	archive.OnRequest(nil, func(mockrelay.Request) { purge() })
	expectEvents(t, c.query(byAuthor(alice)).Events, events[1])
	if _, isCached := node.Store().Get(events[0].ID); isCached {
		t.Error("the purged event is back in the cache")
	}
}

// runDuringConfirmation runs do once, when the archive has built its answer to a fetch of e by id.
func runDuringConfirmation(archive *mockrelay.Relay, e *nostr.Event, do func()) {
	do = sync.OnceFunc(do)
	archive.OnRequest(nil, func(r mockrelay.Request) {
		if slices.Contains(r.Filters[0].IDs, e.ID) {
			do()
		}
	})
}

func TestAPrivateEventThatIsPurgedWhileBeingConfirmedIsNotCached(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true})
	directMessages, e := fixture.Filter(`{"kinds":[4]}`), fixture.Event(alice, 4, baseTime, "taken down")
	c.subscribe("q", directMessages)
	runDuringConfirmation(archive, e, func() {
		archive.Drop(e.ID)
		fixture.Must(node.Purge(edge.Purge{IDs: []nostr.ID{e.ID}}))
	})
	archive.Add(e)
	c.waitForEvent("q", e) // it was new before it was purged
	expectEvents(t, c.query(directMessages).Events)
}

func TestAPurgeDoesNotHideAWriteThatIsBeingConfirmed(t *testing.T) {
	e, kind1 := makeNote(alice, baseTime, "just written"), fixture.Filter(`{"kinds":[1]}`)
	for _, purged := range []nostr.ID{e.ID, {1}} {
		archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true, Feed: mockrelay.FeedDead})
		c.subscribe("q", kind1)
		runDuringConfirmation(archive, e, func() { fixture.Must(node.Purge(edge.Purge{IDs: []nostr.ID{purged}})) })
		c.mustPublish(e)
		c.waitForEvent("q", e)
		expectEvents(t, c.query(kind1).Events, e)
	}
}

func TestAHotSetHoldsOnlyWhatWasFetchedAfterAPurge(t *testing.T) {
	events := makeNotes(alice, baseTime, 5)
	var clock clock
	archive, warm, c := startArchiveEdgeAndClient(t, edge.Config{Now: clock.now}, mockrelay.Options{Hints: true}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	cold := startEdge(t, edge.Config{Now: clock.now}, archive)
	fixture.Must(cold.Purge(edge.Purge{Everything: true}))
	clock.advance(time.Hour)
	fixture.Check(t, cold.Replica().CatchUp(t.Context(), warm.Replica().Answer))
	waitUntilStored(t, cold)

	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	for _, node := range []*edge.Node{cold, startEdge(t, edge.Config{Now: clock.now}, archive)} {
		fixture.Check(t, node.Replica().CatchUp(t.Context(), warm.Replica().Answer))
		waitUntilStored(t, node, events...)
	}
}
