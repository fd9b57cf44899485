package edge_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
	"github.com/perch/perch/test/mockrelay"
)

// isCaughtUp reports whether that many peers have acknowledged all that the node shared.
func isCaughtUp(c *gossip.Cluster, peers int) bool {
	members := c.Members()
	return len(members) == peers &&
		!slices.ContainsFunc(members, func(m gossip.Member) bool { return !m.Connected || m.CatchingUp || m.Lag > 0 })
}

// startCluster joins the nodes, and returns a function that waits until all shared data is acknowledged.
func startCluster(t *testing.T, network *gossiptest.Network, nodes ...*edge.Node) (waitForPeers func()) {
	var clusters []*gossip.Cluster
	var addrs []string
	for i, node := range nodes {
		clusters = append(clusters, joinCluster(t, network, fmt.Sprint("node", i), node, addrs...))
		setWatchedPeers(node, clusters[i])
		addrs = append(addrs, clusters[i].Addr())
	}
	waitForPeers = func() {
		t.Helper()
		fixture.WaitUntil(t, "the peers have caught up", func() bool {
			return !slices.ContainsFunc(clusters, func(c *gossip.Cluster) bool { return !isCaughtUp(c, len(nodes)-1) })
		})
	}
	waitForPeers()
	return waitForPeers
}

// startTwoEdges starts edges whose feed uptime exceeds the assumed age of a peer's page.
func startTwoEdges(t *testing.T, archive *mockrelay.Relay) (a, b *edge.Node, waitForPeers func()) {
	var clock clock
	cfg := edge.Config{Now: clock.now}
	a, b = startEdge(t, cfg, archive), startEdge(t, cfg, archive)
	clock.advance(fixture.Timeout)
	return a, b, startCluster(t, new(gossiptest.Network), a, b)
}

// publishForPeers makes a write that the edge shares. It shares none whose echo
// arrived after the timeout, so that write is repeated once the event is cached.
func publishForPeers(t *testing.T, node *edge.Node, archive *mockrelay.Relay, e *nostr.Event) {
	t.Helper()
	c := connect(t, node)
	if c.mustPublish(e); !hasVisibilityTimedOut(node) {
		return
	}
	fixture.WaitUntil(t, "the late echo is cached", func() bool { return isStored(node, e) })
	archive.Drop(e.ID)
	c.mustPublish(e)
}

func TestAFetchIsSharedWithItsCoverage(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{})
	events := makeNotes(alice, baseTime, 3)
	archive.Add(events...)
	a, b, waitForPeers := startTwoEdges(t, archive)
	connect(t, a).expectQuery(byAuthor(alice), edge.Miss, events...)
	fixture.WaitUntil(t, "the peer would hit", func() bool { return b.Explain(new(byAuthor(alice))).Hit })
	connect(t, b).expectQuery(byAuthor(alice), edge.Hit, events...)

	if _, err := a.Purge(edge.Purge{Everything: true}); err != nil {
		t.Fatal(err)
	}
	waitForPeers()
	if cachedCount := b.Status().Store.Events; cachedCount != 0 {
		t.Errorf("the peer holds %d events after a purge", cachedCount)
	}
}

func TestAWriteReachesAPeersSubscriberOnceEvenWithoutTheFeed(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedDead})
	a, b, waitForPeers := startTwoEdges(t, archive)
	reader, e := connect(t, b), makeNote(alice, baseTime, "a")
	reader.subscribe("q", byAuthor(alice))
	publishForPeers(t, a, archive, e)
	reader.waitForEvent("q", e)
	for _, feed := range archive.Counters().Feeds {
		archive.Reply(feed, nostr.AppendEvent(nil, feed.Sub, e))
	}
	fixture.WaitUntil(t, "the feed's copy is cached", func() bool { return b.Status().Store.Events == 1 })
	waitForPeers()
	expectEvents(t, reader.getReceived("q"), e)
}

func TestEventsFromADedicatedConnectionAreNeverShared(t *testing.T) {
	archive := mockrelay.Start(t, privateKindOptions)
	wrap := makeGiftWrap(bob, baseTime)
	archive.Add(wrap)
	a, b, waitForPeers := startTwoEdges(t, archive)
	c := connect(t, a)
	c.authenticateAs(bob)
	expectEvents(t, c.query(fixture.Filter(`{"kinds":[1059]}`), nostr.ByIDs(wrap.ID), nostr.All()).Events, wrap)
	waitForPeers()
	if cachedCount := a.Status().Store.Events + b.Status().Store.Events; cachedCount != 0 {
		t.Errorf("the caches hold %d events", cachedCount)
	}
}

func TestANewEdgeWarmsItselfFromAPeer(t *testing.T) {
	events := makeNotes(alice, baseTime, 3)
	archive, old, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	archive.Cut()
	fresh := startNode(t, withArchives(edge.Config{}, archive))
	startCluster(t, new(gossiptest.Network), old, fresh)
	answer := connect(t, fresh).query(byAuthor(alice))
	if expectEvents(t, answer.Events, events...); answer.Complete() {
		t.Error("a peer's hot set was treated as coverage")
	}
}

func TestArchivesReplicateEachOtherDeletionsIncluded(t *testing.T) {
	a, b := startNode(t, edge.Config{DataDir: t.TempDir()}), startNode(t, edge.Config{DataDir: t.TempDir()})
	atA, atB := connect(t, a), connect(t, b)
	events := makeNotes(alice, baseTime, 4)
	atA.mustPublish(events[0], events[1])
	atB.mustPublish(events[2])
	var network gossiptest.Network
	waitForPeers := startCluster(t, &network, a, b)
	atB.expectQuery(byAuthor(alice), edge.Hit, events[:3]...)

	network.Cut("node0", "node1")
	atA.mustPublish(events[3])
	atB.mustPublish(fixture.Event(alice, 5, baseTime+1, "", []string{"e", events[0].ID.String()}))
	network.Heal()
	waitForPeers()
	for _, c := range []*client{atA, atB} {
		c.expectQuery(byAuthor(alice), edge.Hit, events[1:]...)
	}
}

func TestAClientReconcilesWithEitherRole(t *testing.T) {
	events := makeNotes(alice, baseTime, 50)
	standalone := connect(t, startNode(t, edge.Config{}))
	standalone.mustPublish(append(slices.Clone(events), makeGiftWrap(bob, baseTime))...)
	_, _, forwarding := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Sync: true}, events...)
	_, _, fetching := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	for name, c := range map[string]*client{"standalone": standalone, "forwarding edge": forwarding, "fetching edge": fetching} {
		localSet, opened := negentropy.NewSet([]negentropy.Item{{CreatedAt: baseTime, ID: events[0].ID}}), false
		_, need, err := localSet.Reconcile(context.Background(), 0, 1000, func(ctx context.Context, message []byte) ([]byte, error) {
			if opened {
				return c.ContinueSync(ctx, "s", message)
			}
			opened = true
			return c.OpenSync(ctx, "s", nostr.All(), message)
		})
		if expected := nostr.ByIDs(fixture.IDs(events[1:])...).IDs; err != nil || !slices.Equal(nostr.ByIDs(need...).IDs, expected) {
			t.Errorf("%s: needs %d events, expected %d; %v", name, len(need), len(expected), err)
		}
	}
}

func TestReconciliationsAreBounded(t *testing.T) {
	limits := edge.DefaultLimits()
	limits.MaxSyncItems, limits.MaxSyncs = 5, 4 // of which one address may have one
	c := connect(t, startNode(t, edge.Config{Limits: limits}))
	c.mustPublish(makeNotes(alice, baseTime, 6)...)
	open := func(id, filter string) error {
		_, err := c.OpenSync(context.Background(), id, fixture.Filter("%s", filter), negentropy.NewSet(nil).Open())
		return err
	}
	for _, step := range []struct {
		id, filter string
		refused    bool
	}{{"a", `{}`, true}, {"a", `{"limit":5}`, false}, {"b", `{"kinds":[7]}`, true}, {"a", `{"limit":4}`, false}} {
		if err := open(step.id, step.filter); (err != nil) != step.refused || (err != nil && nostr.AsRefusal(err).Prefix != nostr.PrefixBlocked) {
			t.Errorf("%+v: %v", step, err)
		}
	}
}

func TestAPeersEventThatAwaitsTheFeedStillReachesLaterSubscribers(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedDead})
	a, b, _ := startTwoEdges(t, archive)
	early, late, e := connect(t, b), connect(t, b), makeNote(alice, baseTime, "a")
	early.subscribe("q", byAuthor(alice))
	publishForPeers(t, a, archive, e)
	early.waitForEvent("q", e)
	late.subscribe("q", byAuthor(alice))
	for _, feed := range archive.Counters().Feeds {
		archive.Reply(feed, nostr.AppendEvent(nil, feed.Sub, e))
	}
	late.waitForEvent("q", e)
	expectEvents(t, early.getReceived("q"), e)
}

func TestAPeersPageThatComesLateDoesNotUndoTheFeed(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	var clock clock
	a, b := startEdge(t, edge.Config{}, archive), startEdge(t, edge.Config{Now: clock.now}, archive)
	clock.advance(fixture.Timeout)
	deliver := make(chan func() error, 1)
	a.SetPeers(fakeCluster{share: func(payload []byte, fetchedAt time.Time) {
		deliver <- func() error { return b.Replica().Receive(context.Background(), payload, fetchedAt) }
	}})
	connect(t, a).expectQuery(byAuthor(alice), edge.Miss)
	late := <-deliver
	a.SetPeers(fakeCluster{})
	e := makeNote(alice, baseTime, "after the peer's fetch")
	archive.Add(e)
	waitForFeedBarrier(t, b, archive)
	time.Sleep(500 * time.Millisecond) // the delay under test: longer than any allowance added to a page's age
	if err := late(); err != nil {
		t.Fatal(err)
	}
	connect(t, b).expectQuery(byAuthor(alice), edge.Hit, e)
}

// fakeCluster is a cluster whose methods, each optional, a test supplies.
type fakeCluster struct {
	share        func(payload []byte, fetchedAt time.Time)
	awaitApplied func(context.Context)
}

func (c fakeCluster) Share(payload []byte, fetchedAt time.Time) {
	if c.share != nil {
		c.share(payload, fetchedAt)
	}
}

func (c fakeCluster) AwaitApplied(ctx context.Context) {
	if c.awaitApplied != nil {
		c.awaitApplied(ctx)
	}
}
