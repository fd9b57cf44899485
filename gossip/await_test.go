package gossip_test

import (
	"context"
	"testing"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
)

func TestAwaitAppliedReturnsAfterEveryPeerHasTheEntry(t *testing.T) {
	w := newTestNetwork(t)
	neverLagging := func(n *node) { withoutProbing(n); n.cfg.Timing.Ack = time.Minute }
	a := w.start("a", neverLagging)
	b, c := w.start("b", neverLagging, withSeed(a)), w.start("c", neverLagging, withSeed(a))
	w.waitUntilConverged(a, b, c)
	for i, entry := range makeEntries(20, 1) {
		a.share(entry)
		if a.AwaitApplied(t.Context()); len(b.received()) != i+1 || len(c.received()) != i+1 {
			t.Fatalf("the peers applied %d and %d entries, expected %d", len(b.received()), len(c.received()), i+1)
		}
	}
}

func TestAFrozenPeerDelaysOnlyTheFirstAwait(t *testing.T) {
	w, frozen := newTestNetwork(t), make(gate)
	defer close(frozen)
	withLongTimeout := func(n *node) { withoutProbing(n); n.cfg.Timing.Timeout = time.Hour }
	a := w.start("a", withLongTimeout)
	b := w.start("b", withLongTimeout, withSeed(a), frozen.beforeReceive)
	w.waitUntilConverged(a, b)
	for i, entry := range makeEntries(10, 1) {
		// Only the call that must time out has a deadline that a machine stall can reach.
		timeout, expectTimeout := fixture.Timeout, i == 0
		if expectTimeout {
			timeout = 2 * gossiptest.Timing().Ack
		}
		a.share(entry)
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		a.AwaitApplied(ctx)
		timedOut := ctx.Err() != nil
		if cancel(); timedOut != expectTimeout {
			t.Fatalf("call %d timed out: %t, expected %t", i, timedOut, expectTimeout)
		}
	}
}
