package edge_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/workload"
)

const (
	modelAuthors = 12
	modelEvents  = 600
	modelSeconds = 300
	modelCap     = 25
)

// simulation holds the archives, which are also the model, and their edges.
type simulation struct {
	t        *testing.T
	random   *rand.Rand
	keys     *workload.Keys
	clock    clock
	archives []*mockrelay.Relay
	config   edge.Config
	network  gossiptest.Network
	edges    []*clusterMember
	written  []*nostr.Event
	statuses map[edge.CacheStatus]int
	// feedsApplied holds the edges that have applied every write so far.
	feedsApplied map[*edge.Node]bool
	// initialWrites is the length of written when the edges started.
	initialWrites int

	// The operations that a run with relay profiles replaces.
	write   func()
	filter  func() nostr.Filter
	compare func(nostr.Filter)
}

type clusterMember struct {
	name          string
	dataDirectory string
	node          *edge.Node
	cluster       *gossip.Cluster
}

func TestAnEdgeAnswersAsItsArchivesWould(t *testing.T) {
	banned := func(e *nostr.Event) bool { return e.Kind == 1 && e.ID[0] < 16 }
	for name, setup := range map[string]struct {
		archives []mockrelay.Options
		edges    int
	}{
		"capped":            {[]mockrelay.Options{{PageCap: modelCap}}, 1},
		"like strfry":       {[]mockrelay.Options{{PageCap: modelCap, Hidden: banned, TiesByArrival: true, Sync: true, FeedDelay: time.Millisecond}}, 1},
		"like perch":        {[]mockrelay.Options{{PageCap: modelCap, Hints: true, Sync: true, Resumable: true}}, 1},
		"two archives":      {[]mockrelay.Options{{PageCap: modelCap}, {Hints: true, Sync: true}}, 1},
		"three edges":       {[]mockrelay.Options{{PageCap: modelCap, TiesByArrival: true, Sync: true}}, 3},
		"three edges, late": {[]mockrelay.Options{{PageCap: modelCap, Resumable: true, FeedDelay: 3 * time.Millisecond}}, 3},
	} {
		seeds, writeCount, steps := uint64(1), 200, 80
		if os.Getenv("PERCH_SOAK") != "" {
			seeds, writeCount, steps = 8, modelEvents, 1000
		}
		for seed := range seeds {
			t.Run(fmt.Sprintf("%s, seed %d", name, seed), func(t *testing.T) {
				t.Parallel()
				sim := newSimulation(t, seed<<8+uint64(len(name)), setup.archives)
				sim.startEdges(setup.edges, writeCount)
				for range steps {
					sim.applyRandomStep()
					sim.compare(sim.filter())
				}
				var evictions uint64
				for _, m := range sim.edges {
					evictions += m.node.Status().Store.Evictions
				}
				t.Logf("answers %v, evictions %d", sim.statuses, evictions)
				if sim.statuses[edge.Hit] == 0 || sim.statuses[edge.Miss] == 0 || (len(sim.edges) == 1 && evictions == 0) {
					t.Error("the run did not exercise hits, misses and eviction")
				}
			})
		}
	}
}

func newSimulation(t *testing.T, seed uint64, archives []mockrelay.Options) *simulation {
	sim := &simulation{t: t, random: rand.New(rand.NewPCG(seed, 1)), keys: workload.NewKeys(seed, modelAuthors), statuses: map[edge.CacheStatus]int{}}
	sim.feedsApplied = map[*edge.Node]bool{}
	sim.write, sim.filter, sim.compare = sim.writeEvent, sim.generateFilter, sim.compareExactly
	for _, options := range archives {
		sim.archives = append(sim.archives, mockrelay.Start(t, options))
	}
	return sim
}

// startEdges fills the archives with writeCount writes, and starts edges whose caches hold a third of them.
func (sim *simulation) startEdges(edgeCount, writeCount int) {
	t := sim.t
	for range writeCount {
		sim.write()
	}
	sim.initialWrites = len(sim.written)
	sim.config = withArchives(edge.Config{CacheSize: nostr.SumSizes(sim.written) / 3, Now: sim.clock.now, MaxAge: time.Hour}, sim.archives...)
	sim.config.Log = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	for i := range edgeCount {
		sim.edges = append(sim.edges, &clusterMember{name: fmt.Sprint("edge", i), dataDirectory: t.TempDir()})
	}
	for _, m := range sim.edges {
		sim.startMember(m)
	}
}

func (sim *simulation) startMember(m *clusterMember) {
	cfg := sim.config
	cfg.DataDir = m.dataDirectory
	m.node = startNode(sim.t, cfg)
	if len(sim.edges) == 1 {
		return
	}
	var others []string
	for _, other := range sim.edges {
		if other != m && other.cluster != nil {
			others = append(others, other.cluster.Addr())
		}
	}
	m.cluster = joinCluster(sim.t, &sim.network, m.name, m.node, others...)
}

func joinCluster(t *testing.T, network *gossiptest.Network, name string, node *edge.Node, others ...string) *gossip.Cluster {
	cluster, err := network.Start(gossip.Config{Name: name, Replica: node.Replica(), Join: others})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cluster.Close() })
	node.SetPeers(cluster)
	return cluster
}

func pick[E any](sim *simulation, from []E) E { return from[sim.random.IntN(len(from))] }

func (sim *simulation) pickAuthor() nostr.PubKey {
	return sim.keys.PubKey(sim.random.IntN(modelAuthors))
}
func (sim *simulation) pickTimestamp() int64 { return baseTime + sim.random.Int64N(modelSeconds) }

// writeEvent adds a random note, reaction, profile, article or deletion.
func (sim *simulation) writeEvent() {
	author := sim.pickAuthor()
	d := nostr.Draft{Kind: pick(sim, []nostr.Kind{1, 1, 1, 1, 7, 7, 0, 30023}), CreatedAt: sim.pickTimestamp()}
	d.Content = fmt.Sprint(len(sim.written), strings.Repeat(" text", 200))
	d.Tags = [][]string{{"t", pick(sim, topics)}, {"t", pick(sim, topics)}, {"p", sim.pickAuthor().String()}, {"d", pick(sim, topics)}}
	if len(sim.written) > 0 && sim.random.IntN(12) == 0 {
		target := pick(sim, sim.written)
		author, d.Kind, d.Tags = target.PubKey, nostr.KindDeletion, [][]string{{"e", target.ID.String()}}
		if address, ok := target.Address(); ok {
			d.Tags = [][]string{{"a", fmt.Sprintf("%d:%s:%s", address.Kind, address.PubKey, address.D)}}
		}
	}
	sim.addEvent(sim.signEvent(d, author))
}

func (sim *simulation) signEvent(d nostr.Draft, author nostr.PubKey) *nostr.Event {
	return sim.keys.Sign([]*nostr.Event{d.Unsigned(author)})[0]
}

// addEvent adds a note or reaction to some archives, and any other event to all.
func (sim *simulation) addEvent(e *nostr.Event) {
	clear(sim.feedsApplied)
	sim.written = append(sim.written, e)
	only := sim.random.IntN(len(sim.archives) + 1)
	for i, a := range sim.archives {
		if (e.Kind != 1 && e.Kind != 7) || only == i || only == len(sim.archives) {
			a.Add(e)
		}
	}
}

var topics = []string{"ant", "bee", "cat", "dog"}

func (sim *simulation) generateFilter() nostr.Filter {
	f := nostr.All()
	oneIn := func(n int) bool { return sim.random.IntN(n) == 0 }
	if oneIn(8) {
		for range 1 + sim.random.IntN(4) {
			f.IDs = append(f.IDs, pick(sim, sim.written).ID)
		}
	}
	if f.IDs == nil && !oneIn(3) {
		for range 1 + sim.random.IntN(3) {
			f.Authors = append(f.Authors, sim.pickAuthor())
		}
	}
	if !oneIn(4) {
		f.Kinds = slices.Clone(pick(sim, [][]nostr.Kind{{1}, {1}, {7}, {1, 7}, {0}, {30023}, {0, 30023, 5}}))
	}
	if oneIn(4) {
		f.Tags = append(f.Tags, nostr.TagValues{Name: pick(sim, []string{"t", "d"}), Values: []string{pick(sim, topics), pick(sim, topics)}})
	}
	if oneIn(8) {
		f.Tags = append(f.Tags, nostr.TagValues{Name: "p", Values: []string{sim.pickAuthor().String()}})
	}
	if oneIn(12) {
		f.AllOf = []nostr.TagValues{{Name: "t", Values: []string{pick(sim, topics), pick(sim, topics)}}}
	}
	if oneIn(5) {
		f.Since = sim.pickTimestamp()
	}
	if oneIn(5) {
		f.Until = sim.pickTimestamp()
	}
	f.Limit = pick(sim, []int{1, 2, 3, 5, 5, 10, 30, 60})
	f.Normalize()
	return f
}

// applyRandomStep applies one random operation to the simulation.
func (sim *simulation) applyRandomStep() {
	a, m := pick(sim, sim.archives), pick(sim, sim.edges)
	switch n := sim.random.IntN(100); {
	case n < 30:
		sim.write()
	case n < 32:
		sim.simulateOutage(a)
	case n < 40:
		sim.mutateDuringFetch(a, m, n < 34)
	case n < 41: // the archive drops an event silently, and MaxAge elapses
		if e := pick(sim, sim.written); e.Kind == 1 {
			a.Drop(e.ID)
		}
		sim.waitForReplication()
		sim.clock.advance(sim.config.MaxAge)
	case n < 42:
		if _, err := m.node.Purge(edge.Purge{Authors: []nostr.PubKey{sim.pickAuthor()}}); err != nil {
			sim.t.Fatal(err)
		}
	case n < 43 && (len(sim.edges) > 1 || len(sim.written) < sim.initialWrites+20):
		if m.cluster != nil {
			sim.network.Cut(m.name, "edge0", "edge1", "edge2")
			_ = m.cluster.Close()
		}
		if err := m.node.Close(); err != nil {
			sim.t.Fatal(err)
		}
		sim.write()
		sim.network.Heal()
		sim.startMember(m)
	case n < 45:
		sim.network.Cut(m.name, pick(sim, sim.edges).name)
	case n < 52:
		sim.network.Heal()
	}
}

// simulateOutage disconnects an archive until every edge has detected it, and changes it meanwhile.
func (sim *simulation) simulateOutage(a *mockrelay.Relay) {
	for _, m := range sim.edges {
		harness.WaitForFeeds(sim.t, m.node, true)
	}
	a.Cut()
	sim.write()
	sim.write()
	for _, m := range sim.edges {
		fixture.WaitUntil(sim.t, "the edge has detected the outage", func() bool { return hasConnectionState(m.node.Status().Archives[slices.Index(sim.archives, a)], false) })
	}
	a.Restore()
}

// waitForReplication waits for in-flight messages between nodes, whose age is measured
// by the real clock and would not grow with clock.advance.
func (sim *simulation) waitForReplication() {
	for _, m := range sim.edges {
		waitForFeedBarrier(sim.t, m.node, sim.archives...)
	}
	if len(sim.edges) == 1 {
		return
	}
	sim.network.Heal()
	fixture.WaitUntil(sim.t, "the peers have applied all shared data", func() bool {
		return !slices.ContainsFunc(sim.edges, func(m *clusterMember) bool { return !isCaughtUp(m.cluster, len(sim.edges)-1) })
	})
}

// mutateDuringFetch runs a query during whose fetch the archive changes, or its connection breaks.
func (sim *simulation) mutateDuringFetch(a *mockrelay.Relay, m *clusterMember, cut bool) {
	reached, resume := make(chan struct{}), make(chan struct{})
	var isIntercepted atomic.Bool
	a.OnRequest(nil, func(r mockrelay.Request) {
		if !r.Feed && !isIntercepted.Swap(true) {
			close(reached)
			<-resume
		}
	})
	f, answered := sim.filter(), make(chan struct{})
	c := connect(sim.t, m.node)
	go func() {
		defer close(answered)
		defer c.Close()
		_, _ = c.Query(context.Background(), []nostr.Filter{f})
	}()
	select {
	case <-reached:
		for range 6 {
			sim.write()
		}
		if cut {
			sim.simulateOutage(a)
		} else {
			waitForFeedBarrier(sim.t, m.node, a) // the feed overtakes the page
		}
	case <-answered:
	}
	a.OnRequest(nil, nil)
	close(resume)
	<-answered
	sim.compare(f)
}

// pickSyncedNode returns a random edge once it has applied every write.
func (sim *simulation) pickSyncedNode() *edge.Node {
	node := pick(sim, sim.edges).node
	if !sim.feedsApplied[node] { // a barrier costs a signature and a verification for each archive
		waitForFeedBarrier(sim.t, node, sim.archives...)
		sim.feedsApplied[node] = true
	}
	harness.WaitForFeeds(sim.t, node, true)
	return node
}

// listMatches returns the union of the archives' matches for f, without its limit.
func (sim *simulation) listMatches(f nostr.Filter) (matches []*nostr.Event) {
	f.Limit = nostr.NoLimit
	for _, a := range sim.archives {
		matches = append(matches, a.Matching(f)...)
	}
	return nostr.Union(matches)
}

// compareExactly requires one edge's answer, as a subscriber gets it, to be complete and equal to the model's.
func (sim *simulation) compareExactly(f nostr.Filter) {
	node := sim.pickSyncedNode()
	all := sim.listMatches(f)
	expected := all[:min(len(all), f.Limit)]

	c := connect(sim.t, node)
	defer c.Close()
	end := c.subscribe("q", f)
	sim.statuses[end.Cache]++
	// An extra barrier event may still arrive live.
	switch got := slices.DeleteFunc(c.getReceived("q"), func(e *nostr.Event) bool { return e.Kind.Ephemeral() }); {
	case !end.Complete():
		sim.t.Fatalf("%v: incomplete, though the archives are up", f)
	case !slices.Equal(fixture.IDs(got), fixture.IDs(expected)):
		sim.t.Fatalf("%v (%v):\n     got %.8s\nwant %.8s", f, end.Cache, fixture.IDs(got), fixture.IDs(expected))
	case end.Hints.Has(nostr.Finish) && len(all) > len(expected):
		sim.t.Fatalf("%v: finish, with %d more to come", f, len(all)-len(expected))
	case end.Hints.Has(nostr.More) && len(expected) < f.Limit:
		sim.t.Fatalf("%v: the hint is more, but the limit was not reached", f)
	}
}
