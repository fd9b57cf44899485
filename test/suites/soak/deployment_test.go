package soak_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/client"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/toxic"
	"github.com/perch/perch/test/testclient"
)

// An edge may be late by its feed's delay, which the soak measures: it sends the
// archive beacons, and an edge that has passed one on knows of every write that
// was acknowledged before the beacon was sent.
const (
	// beaconSlack is for a beacon that a peer relayed just as the edge's own
	// feed came back, and that overtook what was still on a slow link.
	beaconSlack = 2 * slowLink
	// maxStaleness is the most that an edge may be late and still call an answer
	// complete, whatever its link does. A half-open link may pass the check that
	// is under way (2 s), and is then pinged after 5 s and given 2 s to answer.
	// The other 3 s are for a busy machine.
	maxStaleness = 12 * time.Second
)

var errDown = errors.New("the node is down")

// node is one process of the deployment. Its harness.Process belongs to the test's own
// goroutine; the rest may be used from any.
type node struct {
	t         *testing.T
	process   *harness.Process
	name, url string
	api       *client.Client
	isArchive bool
	// down keeps clients off a port that another program may have taken meanwhile.
	down   atomic.Bool
	beacon atomic.Pointer[time.Time] // when the latest that it passed on was sent
}

func startNode(t *testing.T, name string, flags ...string) *node {
	process := harness.StartProcess(t, flags...)
	transport := &http.Transport{}
	t.Cleanup(transport.CloseIdleConnections)
	return &node{
		t: t, process: process, name: name, url: process.URL,
		api: &client.Client{URL: process.HTTP.URL, HTTP: &http.Client{Transport: transport}},
	}
}

// computeHorizon returns the time by which a write must have been acknowledged to be
// required in an answer that is asked for now.
func (n *node) computeHorizon(now time.Time) time.Time {
	if n.isArchive {
		return now
	}
	horizon := now.Add(-maxStaleness)
	if sent := n.beacon.Load(); sent != nil && sent.Add(-beaconSlack).After(horizon) {
		return sent.Add(-beaconSlack)
	}
	return horizon
}

func (n *node) queryHTTP(ctx context.Context, f nostr.Filter) (testclient.Result, error) {
	if n.down.Load() {
		return testclient.Result{}, errDown
	}
	actual, err := n.api.Query(ctx, f)
	var hints nostr.Hints
	if !actual.Complete {
		hints = nostr.Incomplete
	} else if slices.Contains(actual.Hints, "finish") {
		hints = nostr.Finish
	}
	return testclient.Result{Events: actual.Events, Hints: hints}, err
}

// kill returns what starts the node again.
func (n *node) kill() (restart func()) {
	n.down.Store(true)
	n.process.Kill()
	return func() {
		n.beacon.Store(nil)
		n.process.Launch()
		n.down.Store(false)
	}
}

// deployment is an archive and a cluster of three edges. Edges share only if they
// name their archive alike, so one link serves all three.
type deployment struct {
	archive *node
	link    *toxic.Link
	edges   []*node
}

func startDeployment(t *testing.T) *deployment {
	// Every buffer is small enough to fill early, after which memory should be flat.
	common := []string{"--max-live-queue", "256KiB"}
	s := &deployment{archive: startNode(t, "archive", append(common, "--cache-size", "64MiB")...)}
	s.archive.isArchive = true
	s.link = toxic.NewLink(t, s.archive.process.Addr)
	flags := slices.Concat(common, []string{
		"--archive", s.link.URL, "--archive-timeout", "2s", "--cache-size", "1MiB", "--max-age", "1m",
		"--gossip-listen", "127.0.0.1:0", "--gossip-log-size", "1MiB", "--cluster-key", strings.Repeat("5a", 32),
	})
	for _, name := range []string{"edge 1", "edge 2", "edge 3"} {
		edge := startNode(t, name, flags...)
		s.edges = append(s.edges, edge)
		flags = append(slices.Clip(flags), "--join", edge.process.GossipAddr)
	}
	return s
}

func (s *deployment) listNodes() []*node { return append([]*node{s.archive}, s.edges...) }

// checkFullMesh returns an error until every edge exchanges feeds with every other.
func (s *deployment) checkFullMesh() error {
	for _, edge := range s.edges {
		if peers := int(edge.process.GetMetric("perch_cluster_peer_connected")); peers != len(s.edges)-1 {
			return fmt.Errorf("%s is connected to %d peers", edge.name, peers)
		}
	}
	return nil
}

// reconnectingClient is one client's connection to a node, dialled again when it has ended.
type reconnectingClient struct {
	node   *node
	client *testclient.Client
}

func (l *reconnectingClient) connect(ctx context.Context) (s *testclient.Client, err error) {
	if l.client != nil && l.client.IsConnected() {
		return l.client, nil
	}
	if l.close(); l.node.down.Load() {
		return nil, errDown
	}
	l.client, err = testclient.TryDial(ctx, l.node.t, l.node.url)
	return l.client, err
}

func (l *reconnectingClient) query(ctx context.Context, f nostr.Filter) (testclient.Result, error) {
	s, err := l.connect(ctx)
	if err != nil {
		return testclient.Result{}, err
	}
	return s.TryQuery(ctx, f)
}

func (l *reconnectingClient) publish(ctx context.Context, e *nostr.Event) error {
	s, err := l.connect(ctx)
	if err != nil {
		return err
	}
	return s.TryPublish(ctx, e)
}

func (l *reconnectingClient) close() {
	if l.client != nil {
		l.client.Close()
		l.client = nil
	}
}
