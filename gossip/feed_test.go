package gossip_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/perch/perch/gossip"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/test/fixture"
)

func TestEntriesReachEveryPeerOnceInOrderAndAreNotPassedOn(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b, c := w.start("b", withSeed(a)), w.start("c", withSeed(a))
	entries := append(makeEntries(2000, 1), "", "\n\nevent: entry\r\n\x00\xff")
	a.share(entries...)
	w.waitUntilConverged(a, b, c)
	w.expect(a, 2)
	w.expect(b, 2, entries...)
	w.expect(c, 2, entries...)
}

func TestAFeedThatKeepsBreakingLosesAndRepeatsNothing(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b := w.start("b", withSeed(a))
	w.waitUntilConverged(a, b)
	entries := append(makeEntries(200, 10), makeEntries(40, 60_000)...)
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(entries), func(i, j int) { entries[i], entries[j] = entries[j], entries[i] })
	for batch := range slices.Chunk(entries, 30) {
		before := len(b.received())
		a.share(batch...)
		w.waitUntil("the feed flows", func() bool { return len(b.received()) > before })
		w.Cut("a", "b")
		w.Heal()
	}
	w.waitUntilConverged(a, b)
	w.expect(b, 1, entries...)
}

func TestAHalfOpenLinkIsNoticedAtBothEnds(t *testing.T) {
	w := newTestNetwork(t)
	registry := prometheus.NewRegistry()
	a := w.start("a", withoutProbing, func(n *node) { n.cfg.Metrics = registry })
	b := w.start("b", withoutProbing, withSeed(a))
	w.waitUntilConverged(a, b)
	w.Stall("a", "b")
	a.share("lost in the stall")
	w.waitUntil("the source gives its subscriber up", func() bool {
		return fixture.Metric(t, registry, "perch_cluster_drops_total", "subscriber_silent") > 0
	})
	w.Heal()
	w.waitUntilConverged(a, b)
	w.expect(b, 1, "lost in the stall")
}

func TestARestartedSubscriberResumesWhereItsSourceRemembers(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b := w.start("b", withSeed(a), withLongLeaveTimeout)
	w.waitUntilConverged(a, b)
	a.share("before")
	w.waitUntil("b has the entry", func() bool { return len(b.received()) == 1 })
	_ = b.Close() // likely before the entry's own acknowledgement
	a.share("meanwhile")
	b = w.start("b", withSeed(a))
	w.waitUntilConverged(a, b)
	w.expect(b, 0, "meanwhile")
}

func TestARestartedSourceIsCaughtUpWithAndReadFromItsStart(t *testing.T) {
	w := newTestNetwork(t)
	b := w.start("b")
	a := w.start("a", withSeed(b))
	a.share("one", "two")
	w.waitUntilConverged(a, b)
	w.crash(a, "b")
	a = w.start("a", withSeed(b))
	a.share("three", "four", "five")
	w.waitUntilConverged(a, b)
	w.expect(b, 2, "one", "two", "three", "four", "five")
}

func TestASubscriberWhoseEntriesWereEvictedCatchesUp(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withLogBytes(1))
	b := w.start("b", withSeed(a))
	w.waitUntilConverged(a, b)
	w.Cut("a", "b")
	a.share(makeEntries(50, 1)...)
	w.Heal()
	w.waitUntilConverged(a, b)
	w.expect(b, 2, "49")
}

func TestAnUnfinishedCatchUpIsStillPendingAfterARestart(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b := w.start("b", withSeed(a), func(n *node) {
		n.onCatchUp = func(ctx context.Context, _ askFunc) error { return make(gate).wait(ctx) }
	})
	a.share("flows meanwhile")
	w.waitUntil("b has the entry", func() bool { return len(b.received()) == 1 })
	w.waitUntil("a knows", func() bool { m := a.member("b"); return m.Connected && m.Lag == 0 && m.CatchingUp })
	_ = b.Close()
	b = w.start("b", withSeed(a))
	w.waitUntilConverged(a, b)
	w.expect(b, 1)
}

func TestAGapDuringACatchUpNeedsAnother(t *testing.T) {
	w := newTestNetwork(t)
	a, finish := w.start("a", withoutProbing), make(gate)
	var begun atomic.Bool
	b := w.start("b", withoutProbing, withSeed(a), func(n *node) {
		n.onCatchUp = func(ctx context.Context, _ askFunc) error { begun.Store(true); return finish.wait(ctx) }
	})
	w.waitUntil("the first catch-up has begun", begun.Load)
	a.Share(make([]byte, gossip.MaxMessage+1), time.Now())
	a.share("after the gap")
	w.waitUntil("b is past the gap", func() bool { return len(b.received()) == 1 })
	close(finish)
	w.waitUntilConverged(a, b)
	w.expect(b, 2, "after the gap")
}

func TestCatchUpsRunOneAtATimeAndAreRetried(t *testing.T) {
	w := newTestNetwork(t)
	var answers, running atomic.Int32
	flaky := func(n *node) {
		n.onAnswer = func(request []byte) ([]byte, error) {
			if answers.Add(1) <= 6 {
				return nil, errors.New("not yet")
			}
			return bytes.ToUpper(request), nil
		}
	}
	a := w.start("a", flaky)
	b, c := w.start("b", flaky, withSeed(a)), w.start("c", flaky, withSeed(a))
	w.waitUntilConverged(a, b, c)
	d := w.start("d", withSeed(a), func(n *node) {
		n.onCatchUp = func(ctx context.Context, ask askFunc) error {
			defer running.Add(-1)
			if running.Add(1) > 1 {
				t.Error("two catch-ups overlap")
			}
			answer, err := ask(ctx, []byte("hot set"))
			if err == nil && string(answer) != "HOT SET" {
				t.Errorf("the answer is %q", answer)
			}
			return err
		}
	})
	w.waitUntilConverged(a, b, c, d)
	w.expect(d, 3)
}

func TestAnEntryThatFailsToApplyIsRedelivered(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	var failures atomic.Int32
	b := w.start("b", withSeed(a), func(n *node) {
		n.onReceive = func(_ context.Context, payload []byte, _ time.Duration) error {
			if string(payload) == "two" && failures.Add(1) <= 3 {
				return errors.New("disk full")
			}
			return nil
		}
	})
	a.share("one", "two", "three")
	w.waitUntilConverged(a, b)
	w.expect(b, 1, "one", "two", "three")
}

func TestMessagesOfTheLargestSizePass(t *testing.T) {
	w := &testNetwork{tb: t} // alone, as it would starve the others' timers
	large := bytes.Repeat([]byte("0123456\n"), gossip.MaxMessage/8)
	withLongTimeout := func(n *node) { withoutProbing(n); n.cfg.Timing.Timeout = time.Minute }
	a := w.start("a", withLongTimeout, func(n *node) { n.onAnswer = func(request []byte) ([]byte, error) { return request, nil } })
	b := w.start("b", withLongTimeout, withSeed(a), func(n *node) {
		n.onCatchUp = func(ctx context.Context, ask askFunc) error {
			if _, err := ask(ctx, make([]byte, gossip.MaxMessage+1)); err == nil {
				t.Error("an oversized request was sent")
			}
			answer, err := ask(ctx, large)
			if err == nil && !bytes.Equal(answer, large) {
				t.Error("the answer differs from the request")
			}
			return err
		}
	})
	a.Share(large, time.Now())
	w.waitUntilConverged(a, b)
	w.expect(b, 1, string(large))
}

func TestAnOversizedAnswerIsAnErrorThatNamesTheLimit(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withoutProbing, func(n *node) {
		n.onAnswer = func([]byte) ([]byte, error) { return make([]byte, gossip.MaxMessage+1), nil }
	})
	b := w.start("b", withoutProbing, withSeed(a), func(n *node) {
		n.onCatchUp = func(ctx context.Context, ask askFunc) error {
			_, err := ask(ctx, nil)
			if err == nil {
				t.Error("an oversized answer was accepted")
			} else if strings.Contains(err.Error(), strconv.Itoa(gossip.MaxMessage)) {
				return nil
			}
			return err
		}
	})
	w.waitUntilConverged(a, b)
	w.expect(b, 1)
}

func TestABlockedPeerDelaysNoOtherAndCatchesUpLater(t *testing.T) {
	w := newTestNetwork(t)
	a, blocked := w.start("a", withLogBytes(1<<20)), make(gate)
	b, c := w.start("b", withSeed(a)), w.start("c", withSeed(a), blocked.beforeReceive)
	w.waitUntilConverged(a, b, c)
	entries := makeEntries(160, 100_000) // more than socket buffers and log together
	for i, entry := range entries {
		a.share(entry)
		w.waitUntil("b keeps up", func() bool { return len(b.received()) > i })
	}
	w.waitUntil("the lag shows", func() bool { return a.member("c").Lag == uint64(len(entries)) })
	close(blocked)
	w.waitUntilConverged(a, b, c)
	w.expect(b, 2, entries...)
	if got := c.received(); c.catchUps.Load() < 3 || got[len(got)-1] != entries[len(entries)-1] {
		t.Errorf("c has %d entries after %d catch-ups", len(got), c.catchUps.Load())
	}
}

func TestAgeCoversTheLogAndTheWaitBehindASlowReceiver(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	a.share(makeEntries(5, 1)...)
	shared := time.Now()
	b := w.start("b", withSeed(a), func(n *node) {
		var least time.Duration
		n.onReceive = func(_ context.Context, _ []byte, age time.Duration) error {
			if age < least {
				t.Errorf("age %v, though shared at least %v ago", age, least)
			}
			time.Sleep(30 * time.Millisecond)
			least = time.Since(shared)
			return nil
		}
	})
	w.waitUntilConverged(a, b)
	w.expect(b, 1, makeEntries(5, 1)...)
}

func TestLagAndBytesAreReportedPerPeer(t *testing.T) {
	w := newTestNetwork(t)
	registry, blocked := prometheus.NewPedanticRegistry(), make(gate)
	a := w.start("a", withoutProbing, func(n *node) { n.cfg.Metrics = registry })
	b := w.start("b", withoutProbing, withSeed(a), blocked.beforeReceive)
	w.waitUntilConverged(a, b)
	a.share(makeEntries(3, 1000)...)
	const expected = `# HELP perch_cluster_peer_lag_entries Entries of this node that a peer has not acknowledged.
# TYPE perch_cluster_peer_lag_entries gauge
perch_cluster_peer_lag_entries{peer="b"} 3
`
	if err := testutil.GatherAndCompare(registry, strings.NewReader(expected), "perch_cluster_peer_lag_entries"); err != nil {
		t.Error(err)
	}
	close(blocked)
	w.waitUntilConverged(a, b)
	if sent, received := a.member("b").BytesSent, b.member("a").BytesReceived; min(sent, received) < 3000 {
		t.Errorf("counted %d bytes sent and %d received", sent, received)
	}
	if problems, err := testutil.GatherAndLint(registry); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
}

func BenchmarkShareToDelivery(b *testing.B) {
	w, delivered := &testNetwork{tb: b}, make(chan struct{}, 1)
	source := w.start("source", withoutProbing)
	peer := w.start("peer", withoutProbing, withSeed(source), func(n *node) {
		n.onReceive = func(context.Context, []byte, time.Duration) error { delivered <- struct{}{}; return nil }
	})
	w.waitUntilConverged(source, peer)
	payload := make([]byte, 600)
	var latencies []time.Duration
	for b.Loop() {
		start := time.Now()
		source.Share(payload, time.Now())
		<-delivered
		latencies = append(latencies, time.Since(start))
	}
	slices.Sort(latencies)
	b.ReportMetric(float64(latencies[len(latencies)/2].Microseconds()), "p50-µs")
	b.ReportMetric(float64(latencies[len(latencies)*99/100].Microseconds()), "p99-µs")
	b.ReportMetric(float64(source.member("peer").BytesSent)/float64(len(latencies)), "feed-B/entry")
}

func TestTheNodeBudgetIsChargedUntilClose(t *testing.T) {
	const entrySize = 100_000
	w, blocked := newTestNetwork(t), make(gate)
	sourceMemory, subscriberMemory := budget.New(nil, 1<<30), budget.New(nil, 1<<30)
	a := w.start("a", withoutProbing, func(n *node) { n.cfg.Memory = sourceMemory })
	b := w.start("b", withoutProbing, withSeed(a), blocked.beforeReceive, func(n *node) { n.cfg.Memory = subscriberMemory })
	a.share(makeEntries(1, entrySize)...)
	w.waitUntil("the entry being applied is charged", func() bool { return subscriberMemory.Used() == entrySize })
	close(blocked)
	w.waitUntilConverged(a, b)
	if sourceMemory.Used() < entrySize || subscriberMemory.Used() != 0 {
		t.Errorf("the source is charged %d bytes and the subscriber %d", sourceMemory.Used(), subscriberMemory.Used())
	}
	_ = a.Close()
	if used := sourceMemory.Used(); used != 0 {
		t.Errorf("%d bytes are charged after Close", used)
	}
}
