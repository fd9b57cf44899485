package gossip_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/perch/perch/gossip"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
)

func TestMain(m *testing.M) {
	// memberlist offers no way to stop or await a probe, which ends by its own timer.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode"))
}

type askFunc = func(context.Context, []byte) ([]byte, error)

// node is a cluster member whose replica records what happens to it. The hooks
// are set before it starts.
type node struct {
	*gossip.Cluster
	cfg       gossip.Config
	group     atomic.Value
	onReceive func(ctx context.Context, payload []byte, age time.Duration) error
	onCatchUp func(ctx context.Context, ask askFunc) error
	onAnswer  func(request []byte) ([]byte, error)
	catchUps  atomic.Int32

	mu      sync.Mutex
	entries []string
}

func (n *node) Group() string {
	group, _ := n.group.Load().(string)
	return group
}

func (n *node) Receive(ctx context.Context, payload []byte, learnedAt time.Time) error {
	if n.onReceive != nil {
		if err := n.onReceive(ctx, payload, time.Since(learnedAt)); err != nil {
			return err
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.entries = append(n.entries, string(payload))
	return nil
}

func (n *node) CatchUp(ctx context.Context, ask askFunc) error {
	if n.onCatchUp != nil {
		if err := n.onCatchUp(ctx, ask); err != nil {
			return err
		}
	}
	n.catchUps.Add(1)
	return nil
}

func (n *node) Reconcile(context.Context, askFunc) error { return nil }

func (n *node) Answer(_ context.Context, request []byte) ([]byte, error) { return n.onAnswer(request) }

func (n *node) received() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.entries)
}

func (n *node) share(entries ...string) {
	for _, entry := range entries {
		n.Share([]byte(entry), time.Now())
	}
}

func (n *node) member(name string) gossip.Member {
	for _, member := range n.Members() {
		if member.Name == name {
			return member
		}
	}
	return gossip.Member{}
}

type testNetwork struct {
	gossiptest.Network
	tb testing.TB
}

func newTestNetwork(t *testing.T) *testNetwork {
	t.Parallel()
	return &testNetwork{tb: t}
}

func (w *testNetwork) start(name string, options ...func(*node)) *node {
	w.tb.Helper()
	n := &node{}
	n.cfg = gossip.Config{Name: name, Replica: n}
	for _, option := range options {
		option(n)
	}
	var err error
	if n.Cluster, err = w.Start(n.cfg); err != nil {
		w.tb.Fatal(err)
	}
	w.tb.Cleanup(func() { _ = n.Close() })
	return n
}

func withSeed(seed *node) func(*node) {
	return func(n *node) { n.cfg.Join = append(n.cfg.Join, seed.Addr()) }
}

func withLogBytes(bytes int) func(*node) { return func(n *node) { n.cfg.LogBytes = bytes } }

// withoutProbing keeps a node from declaring others dead, or waiting long for anything else.
func withoutProbing(n *node) {
	n.cfg.Timing = gossiptest.Timing()
	n.cfg.Timing.Probe = time.Minute
}

// withLongLeaveTimeout gives each step of a node's leaving the time to finish on a busy
// machine. Its heartbeat still keeps its peers from timing its feeds out.
func withLongLeaveTimeout(n *node) {
	n.cfg.Timing = gossip.Timing{Heartbeat: gossiptest.Timing().Heartbeat, Retry: 10 * time.Second}
}

// crash stops n without notifying its peers.
func (w *testNetwork) crash(n *node, peers ...string) {
	w.Cut(n.Name(), peers...)
	_ = n.Close()
	w.Heal()
}

func (w *testNetwork) waitUntil(what string, condition func() bool) {
	w.tb.Helper()
	fixture.WaitUntil(w.tb, what, condition)
}

// waitUntilConverged waits until nodes are a full mesh with nothing left to do.
func (w *testNetwork) waitUntilConverged(nodes ...*node) {
	w.tb.Helper()
	w.waitUntil("the nodes have settled", func() bool {
		for _, from := range nodes {
			for _, to := range nodes {
				m := from.member(to.Name())
				if from != to && (m.Address != to.Addr() || !m.Connected || m.CatchingUp || m.Lag > 0) {
					return false
				}
			}
		}
		return true
	})
}

func (w *testNetwork) expect(n *node, catchUps int32, entries ...string) {
	w.tb.Helper()
	if got := n.received(); !slices.Equal(got, entries) {
		w.tb.Errorf("%s received %d entries %.20q, expected %d %.20q", n.Name(), len(got), got, len(entries), entries)
	}
	if got := n.catchUps.Load(); got != catchUps {
		w.tb.Errorf("%s caught up %d times, expected %d", n.Name(), got, catchUps)
	}
}

func makeEntries(count, width int) []string {
	entries := make([]string, count)
	for i := range entries {
		entries[i] = fmt.Sprintf("%-*d", width, i)
	}
	return entries
}

// gate blocks a hook until it is opened.
type gate chan struct{}

func (g gate) wait(ctx context.Context) error {
	select {
	case <-g:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g gate) beforeReceive(n *node) {
	n.onReceive = func(ctx context.Context, _ []byte, _ time.Duration) error { return g.wait(ctx) }
}
