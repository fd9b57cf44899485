package e2e

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/client"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

// cluster starts nodes that all join the first of them.
type cluster struct {
	t     *testing.T
	host  string
	flags []string
	nodes []*harness.Process
}

const clusterKey = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"

func startCluster(t *testing.T, size int, host string, flags ...string) *cluster {
	t.Helper()
	c := &cluster{t: t, host: host, flags: flags}
	for range size {
		c.nodes = append(c.nodes, c.startMember(clusterKey, flags...))
	}
	c.waitForFullMesh()
	return c
}

// startMember starts a node that tries to join, and is not counted as one of the cluster.
func (c *cluster) startMember(key string, flags ...string) *harness.Process {
	c.t.Helper()
	flags = append([]string{"--gossip-listen", net.JoinHostPort(c.host, "0"), "--cluster-key", key}, flags...)
	if len(c.nodes) > 0 {
		flags = append(flags, "--join", c.nodes[0].GossipAddr)
	}
	return harness.StartProcess(c.t, flags...)
}

func (c *cluster) waitForFullMesh() {
	c.t.Helper()
	for _, n := range c.nodes {
		waitForMetric(c.t, n, "perch_cluster_peer_connected", len(c.nodes)-1)
	}
}

func waitForMetric(t *testing.T, n *harness.Process, name string, expected int) {
	t.Helper()
	fixture.WaitUntil(t, fmt.Sprintf("%s is %d at %s", name, expected, n.Addr), func() bool {
		return int(n.GetMetric(name)) == expected
	})
}

// waitUntilServed waits until the node answers the filter with just those events.
func waitUntilServed(t *testing.T, n *harness.Process, f nostr.Filter, expected ...*nostr.Event) (answer testclient.Result) {
	t.Helper()
	reader := n.Dial()
	defer reader.Close()
	fixture.WaitUntil(t, fmt.Sprintf("%s answers %v with %d events", n.Addr, f, len(expected)), func() bool {
		answer = reader.Query(f)
		return slices.Equal(fixture.IDs(answer.Events), fixture.IDs(expected))
	})
	return answer
}

// newNoteAndFilter returns a note by the n-th author, too old for a feed's check to look for.
func newNoteAndFilter(author int) (*nostr.Event, nostr.Filter) {
	e := fixture.Event(fixture.Key(author), 1, 1_700_000_000+int64(author), "shared")
	return e, fixture.Filter(`{"authors":["%s"],"kinds":[1]}`, e.PubKey)
}

// startArchiveWith holds the events before any edge connects, so that no feed carries them.
func startArchiveWith(t *testing.T, events ...*nostr.Event) *mockrelay.Relay {
	archive := mockrelay.Start(t, mockrelay.Options{})
	archive.Add(events...)
	return archive
}

func TestWhatOneEdgeFetchedIsServedByAllWithTheArchiveDown(t *testing.T) {
	t.Parallel()
	note, byAuthor := newNoteAndFilter(1)
	archive := startArchiveWith(t, note)
	c := startCluster(t, 3, "127.0.0.1", "--archive", archive.URL())
	fetcher, unaffected, killed := c.nodes[0], c.nodes[1], c.nodes[2]

	killed.Kill()
	waitUntilServed(t, fetcher, byAuthor, note)
	archive.Cut()
	waitForMetric(t, unaffected, "perch_archive_up", 0)
	waitUntilServed(t, unaffected, byAuthor, note)

	restarted := time.Now()
	killed.Launch()
	if waitUntilServed(t, killed, byAuthor, note).IsComplete() {
		t.Error("an edge that has not reached the archive called its answer complete")
	}
	if took := time.Since(restarted); took > 20*time.Second {
		t.Errorf("the killed edge had the event %v after its restart, expected 20s at most", took)
	}
}

func TestANodeWithTheWrongKeyOrOtherArchivesGetsNothing(t *testing.T) {
	t.Parallel()
	before, byFirst := newNoteAndFilter(1)
	after, bySecond := newNoteAndFilter(2)
	archive, other := startArchiveWith(t, before, after), startArchiveWith(t)
	c := startCluster(t, 2, "127.0.0.1", "--archive", archive.URL())
	waitUntilServed(t, c.nodes[0], byFirst, before) // a new member would receive it while catching up

	wrongKey := c.startMember(strings.Repeat("ab", 32), c.flags...)
	otherArchive := c.startMember(clusterKey, "--archive", other.URL())
	fixture.WaitUntil(t, "both nodes have tried to join, and logged why they failed", func() bool {
		return strings.Contains(wrongKey.ReadLog(), "no other cluster member can be reached") &&
			strings.Contains(otherArchive.ReadLog(), "belongs to another group")
	})
	waitUntilServed(t, c.nodes[0], bySecond, after)
	waitForMetric(t, c.nodes[1], "perch_store_events", 2) // by now the rejected nodes would have them too

	archive.Cut()
	for _, unauthorized := range []*harness.Process{wrongKey, otherArchive} {
		served := unauthorized.Dial().Query(byFirst, bySecond).Events
		if entries := unauthorized.GetMetric("perch_cluster_entries_received_total"); len(served) > 0 || entries > 0 {
			t.Errorf("the node with %q got %v entries, and serves %d events", unauthorized.Flags, entries, len(served))
		}
	}
	if members := wrongKey.GetMetric("perch_cluster_members"); members != 1 {
		t.Errorf("the node with the wrong key knows %v members", members)
	}
}

func TestAPurgeOnOneAdminPortReachesEveryEdge(t *testing.T) {
	t.Parallel()
	first, _ := newNoteAndFilter(1)
	second, _ := newNoteAndFilter(2)
	third, _ := newNoteAndFilter(3)
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	archive.Add(first, second, third)
	c := startCluster(t, 3, "127.0.0.1", "--archive", archive.URL())
	notes := fixture.Filter(`{"kinds":[1]}`)
	stored := []*nostr.Event{third, second, first}
	// An edge shares a page only after it has answered. So there is one page, and every edge has it first.
	waitUntilServed(t, c.nodes[0], notes, stored...)
	for _, n := range c.nodes {
		waitForMetric(t, n, "perch_store_events", len(stored))
	}
	waitForMetric(t, c.nodes[0], "perch_cluster_peer_lag_entries", 0)
	archive.Cut() // so that nothing is fetched again
	for _, n := range c.nodes {
		waitUntilServed(t, n, notes, stored...)
	}
	for i, purge := range []string{
		fmt.Sprintf(`{"ids":["%s"]}`, third.ID), fmt.Sprintf(`{"authors":["%s"]}`, second.PubKey), `{"everything":true}`,
	} {
		response := c.nodes[i].Admin.Post("/purge", purge)
		if response.Status != http.StatusOK {
			t.Fatalf("%s: %d %s", purge, response.Status, response.Body)
		}
		for _, n := range c.nodes {
			waitUntilServed(t, n, notes, stored[i+1:]...)
		}
	}
}

// balancer sends a client's streams to its node, and all else to another.
type balancer struct{ other string }

func (b balancer) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method != http.MethodGet {
		r = r.Clone(r.Context())
		r.URL.Host = b.other
	}
	return http.DefaultTransport.RoundTrip(r)
}

func TestAChannelsTokenWorksOnAnotherNode(t *testing.T) {
	t.Parallel()
	stored, byAuthor := newNoteAndFilter(1)
	archive := startArchiveWith(t, stored)
	c := startCluster(t, 2, "127.0.0.1", "--archive", archive.URL())
	api := &client.Client{URL: c.nodes[0].HTTP.URL, HTTP: &http.Client{Transport: balancer{c.nodes[1].Addr}, Timeout: fixture.Timeout}}
	channel, err := api.OpenChannel(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer channel.Close()

	answer, err := channel.Query(t.Context(), byAuthor)
	if err != nil {
		t.Fatal(err)
	}
	expect := func(kind client.MessageType, e *nostr.Event) {
		t.Helper()
		m, err := channel.Next()
		if err != nil || m.Type != kind || m.FilterID != answer.FilterID || (e != nil && m.Event.ID != e.ID) {
			t.Fatalf("got %+v and error %v, expected a %s for filter %s", m, err, kind, answer.FilterID)
		}
	}
	expect(client.Event, stored)
	expect(client.EOSE, nil)
	live := fixture.Event(fixture.Key(1), 1, time.Now().Unix(), "live")
	if err := channel.Client().Publish(t.Context(), live); err != nil {
		t.Fatal(err)
	}
	expect(client.Event, live)
	if err := channel.End(t.Context(), answer.FilterID); err != nil {
		t.Fatal(err)
	}
	waitForMetric(t, c.nodes[0], "perch_subscriptions", 0)
}

func TestStandaloneNodesReplicateWritesAndDeletionsAcrossAKillOfEither(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2, "127.0.0.1")
	notes := fixture.Filter(`{"kinds":[1]}`)
	var kept []*nostr.Event
	for round, survivor := range c.nodes {
		killed := c.nodes[1-round]
		toDelete, _ := newNoteAndFilter(10*round + 1)
		lastWrite, _ := newNoteAndFilter(10*round + 2)
		missed, _ := newNoteAndFilter(10*round + 3)
		killed.Dial().MustPublish(toDelete)
		waitUntilServed(t, survivor, notes, append([]*nostr.Event{toDelete}, kept...)...)

		killed.Dial().MustPublish(lastWrite) // acknowledged, and perhaps not yet passed on
		killed.Kill()
		deletion := fixture.Event(fixture.Key(10*round+1), nostr.KindDeletion, toDelete.CreatedAt+1, "", []string{"e", toDelete.ID.String()})
		survivor.Dial().MustPublish(missed, deletion)
		killed.Start()

		kept = append([]*nostr.Event{missed, lastWrite}, kept...)
		for _, n := range c.nodes {
			waitUntilServed(t, n, notes, kept...)
			if verdict := n.Dial().Publish(toDelete); verdict.Accepted {
				t.Errorf("%s took a deleted event back: %q", n.Addr, verdict.Message)
			}
		}
	}
}

func TestAClusterWorksOverIPv6(t *testing.T) {
	t.Parallel()
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skipf("no IPv6 loopback: %v", err)
	}
	probe.Close()
	note, byAuthor := newNoteAndFilter(1)
	c := startCluster(t, 2, "::1", "--listen", "[::1]:0")
	if address := c.nodes[1].GossipAddr; !strings.HasPrefix(address, "[::1]:") {
		t.Fatalf("the cluster runs on %s", address)
	}
	c.nodes[0].Dial().MustPublish(note)
	waitUntilServed(t, c.nodes[1], byAuthor, note)
}

func TestANodeReturnsUnderItsNameOnAnotherAddress(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 2, "127.0.0.1")
	stable, readdressed := c.nodes[0], c.nodes[1]
	_, name, _ := strings.Cut(readdressed.ReadLog(), " node=")
	name, _, _ = strings.Cut(name, " ")

	readdressed.Kill()
	old, err := net.Listen("tcp", readdressed.GossipAddr) // so that it cannot be given the same port
	if err == nil {
		defer old.Close()
	}
	missed, byFirst := newNoteAndFilter(1)
	stable.Dial().MustPublish(missed)
	readdressed.GossipAddr = ""
	readdressed.Start()

	waitUntilServed(t, readdressed, byFirst, missed)
	written, bySecond := newNoteAndFilter(2)
	readdressed.Dial().MustPublish(written)
	waitUntilServed(t, stable, bySecond, written)
	c.waitForFullMesh()
	waitForMetric(t, stable, "perch_cluster_members", 2)
	if connected := stable.GetMetric("perch_cluster_peer_connected", `peer="`+name+`"`); connected != 1 {
		t.Errorf("the node is not connected under its old name, %s", name)
	}
}
