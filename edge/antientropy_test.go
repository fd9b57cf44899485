package edge_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
	"github.com/perch/perch/test/mockrelay"
)

func makeDeletion(target *nostr.Event, extraTags ...[]string) *nostr.Event {
	return fixture.Event(alice, nostr.KindDeletion, baseTime+10, "", append(extraTags, []string{"e", target.ID.String()})...)
}

// waitUntilStored waits until the node's store holds exactly the expected events.
func waitUntilStored(t *testing.T, node *edge.Node, expected ...*nostr.Event) {
	t.Helper()
	expected = slices.SortedFunc(slices.Values(expected), nostr.NewestFirst)
	fixture.WaitUntil(t, "the store holds the expected events", func() bool {
		return slices.Equal(fixture.IDs(slices.Collect(node.Store().Each(new(nostr.All()), nil))), fixture.IDs(expected))
	})
}

func isStored(node *edge.Node, e *nostr.Event) bool {
	_, found := node.Store().Get(e.ID)
	return found
}

func TestReplicasConvergeAfterTheNodeThatAcceptedTheWritesStops(t *testing.T) {
	var network gossiptest.Network
	a, b, c := startNode(t, edge.Config{}), startNode(t, edge.Config{}), startNode(t, edge.Config{})
	events := makeNotes(alice, baseTime, 2)
	connect(t, a).mustPublish(events[0])
	startCluster(t, &network, a, b, c)
	network.Cut("node2", "node0", "node1")
	deletion := makeDeletion(events[0])
	connect(t, a).mustPublish(events[1], deletion)
	waitUntilStored(t, b, events[1], deletion)
	fixture.Check(t, a.Close())
	network.Heal()
	network.Cut("node0", "node1", "node2")
	waitUntilStored(t, c, events[1], deletion)
}

const smallCacheSize = 1 << 20

func makeLargeNotes(count int) (events []*nostr.Event) {
	for i := range int64(count) {
		events = append(events, makeNote(alice, baseTime-i, strings.Repeat("x", smallCacheSize/12)))
	}
	return events
}

func TestAFullReplicaAppliesDeletionsAndThenFetchesWhatItRefused(t *testing.T) {
	source, full := startNode(t, edge.Config{}), startNode(t, edge.Config{CacheSize: smallCacheSize})
	startCluster(t, new(gossiptest.Network), source, full)
	events, writer := makeLargeNotes(14), connect(t, source)
	writer.mustPublish(events...)
	expected := slices.Clone(events[8:])
	for _, e := range events[:8] {
		expected = append(expected, makeDeletion(e))
	}
	writer.mustPublish(expected[6:]...)
	waitUntilStored(t, full, expected...)
}

func TestRefusedEventsAreNotTransferredInLaterRounds(t *testing.T) {
	source, full := startNode(t, edge.Config{}), startNode(t, edge.Config{CacheSize: smallCacheSize})
	events := makeLargeNotes(20)
	oldProfile := fixture.Event(alice, 0, baseTime, "old")
	connect(t, source).mustPublish(append(events, oldProfile)...)
	connect(t, full).mustPublish(makeDeletion(events[0]), fixture.Event(alice, 0, baseTime+1, "new"))
	for round := range 4 {
		requestCount, byteCount := 0, 0
		fixture.Check(t, full.Replica().CatchUp(t.Context(), func(ctx context.Context, request []byte) ([]byte, error) {
			reply, err := source.Replica().Answer(ctx, request)
			requestCount, byteCount = requestCount+1, byteCount+len(request)+len(reply)
			return reply, err
		}))
		if round == 0 && byteCount < smallCacheSize || round > 0 && (requestCount != 1 || byteCount > 200) {
			t.Errorf("round %d took %d requests and %d bytes", round, requestCount, byteCount)
		}
	}
}

func TestAReturningReplicaDropsEventsWhoseSuccessorOrDeletionIsGone(t *testing.T) {
	var clock clock
	expiration := []string{"expiration", fmt.Sprint(time.Now().Add(time.Hour).Unix())}
	configs := []edge.Config{{DataDir: t.TempDir(), Now: clock.now}, {DataDir: t.TempDir(), Now: clock.now}}
	current, stale := startNode(t, configs[0]), startNode(t, configs[1])
	outdated := []*nostr.Event{fixture.Event(alice, 0, baseTime, "old"), fixture.Event(alice, 30023, baseTime, "old", []string{"d", "x"}), makeNote(alice, baseTime, "")}
	connect(t, current).mustPublish(outdated...)
	connect(t, stale).mustPublish(outdated...)
	profile := fixture.Event(alice, 0, baseTime+1, "new")
	deletion := makeDeletion(profile)
	connect(t, current).mustPublish(profile, deletion,
		fixture.Event(alice, 30023, baseTime+1, "new", []string{"d", "x"}, expiration), makeDeletion(outdated[2], expiration))
	clock.advance(2 * time.Hour)
	fixture.Check(t, current.Close())
	current = startNode(t, configs[0])
	startCluster(t, new(gossiptest.Network), current, stale)
	for i, node := range []*edge.Node{current, stale} {
		waitUntilStored(t, node, deletion)
		fixture.Check(t, node.Close())
		restarted := connect(t, startNode(t, configs[i]))
		for _, e := range outdated {
			if restarted.publish(e).Accepted {
				t.Errorf("node %d accepted the removed event of kind %d", i, e.Kind)
			}
		}
	}
}

func TestAPurgeReachesAnEdgeThatWasDownAndIsAppliedOnce(t *testing.T) {
	archive, events := mockrelay.Start(t, mockrelay.Options{Hints: true}), makeNotes(alice, baseTime, 2)
	archive.Add(events...)
	var clock clock
	configs := []edge.Config{{DataDir: t.TempDir(), Now: clock.now}, {DataDir: t.TempDir(), Now: clock.now}}
	for i, cfg := range configs {
		node := startEdge(t, cfg, archive)
		connect(t, node).expectQuery(byAuthor(alice), edge.Miss, events...)
		if i == 0 {
			fixture.Must(node.Purge(edge.Purge{IDs: []nostr.ID{events[0].ID}}))
		}
		fixture.Check(t, node.Close())
	}
	clock.advance(time.Hour)
	purger, returned := startEdge(t, configs[0], archive), startEdge(t, configs[1], archive)
	fixture.Check(t, purger.Replica().CatchUp(t.Context(), returned.Replica().Answer))
	if isStored(purger, events[0]) || isStored(returned, events[0]) {
		t.Fatal("the purged event is cached")
	}

	connect(t, returned).expectQuery(byAuthor(alice), edge.Miss, events...) // a purged event can be fetched again
	fixture.Check(t, returned.Close())
	returned = startEdge(t, configs[1], archive)
	startCluster(t, new(gossiptest.Network), purger, returned)
	waitUntilStored(t, returned, events...)
}

func TestAPurgeReachesAnEdgeThroughAThirdOne(t *testing.T) {
	events := makeNotes(alice, baseTime, 2)
	archive, last, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	first, second := startEdge(t, edge.Config{}, archive), startEdge(t, edge.Config{}, archive)
	startCluster(t, new(gossiptest.Network), second, last)
	fixture.Must(first.Purge(edge.Purge{IDs: []nostr.ID{events[0].ID}}))
	fixture.Check(t, second.Replica().CatchUp(t.Context(), first.Replica().Answer))
	waitUntilStored(t, last, events[1])
}

func TestALaggingFeedDoesNotUndoAPurge(t *testing.T) {
	dropped, kept := makeNote(alice, baseTime, "dropped"), makeNote(alice, baseTime-1, "kept")
	for name, purge := range map[string]edge.Purge{
		"id": {IDs: fixture.IDs([]*nostr.Event{dropped, kept})}, "author": {Authors: []nostr.PubKey{alice.PubKey()}}, "everything": {Everything: true},
	} {
		t.Run(name, func(t *testing.T) {
			archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true})
			fixture.Must(node.Purge(purge))
			c.expectQuery(byAuthor(alice), edge.Miss)
			archive.AddSilently(kept)
			for _, feed := range archive.Counters().Feeds {
				archive.Reply(feed, nostr.AppendEvent(nil, feed.Sub, dropped))
				archive.Reply(feed, nostr.AppendEvent(nil, feed.Sub, kept))
			}
			waitForFeedBarrier(t, node, archive)
			expectEvents(t, c.query(byAuthor(alice)).Events, kept)
		})
	}
}
