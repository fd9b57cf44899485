package edge_test

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

// reader has a fixed backlog, and calls onAbandon when it is abandoned.
type reader struct {
	backlog   budget.Backlog
	onAbandon func()
	abandoned atomic.Bool
}

func (r *reader) Backlog() budget.Backlog { return r.backlog }

func (r *reader) Abandon() {
	r.onAbandon()
	r.abandoned.Store(true)
}

func registerReader(node *edge.Node, backlog budget.Backlog, onAbandon func()) *reader {
	r := &reader{backlog: backlog, onAbandon: onAbandon}
	node.Memory().Register(r)
	return r
}

func waitForPressure(t *testing.T, metrics *prometheus.Registry, expected float64) {
	t.Helper()
	fixture.WaitUntil(t, fmt.Sprint("the pressure is ", expected), func() bool { return fixture.Metric(t, metrics, "perch_memory_pressure") == expected })
}

func TestMemoryPressureDropsOnlyAsManySlowReadersAsNeeded(t *testing.T) {
	memory, metrics, minuteAgo := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry(), time.Now().Add(-time.Minute)
	node := startNode(t, edge.Config{Memory: memory.Read, Metrics: metrics})
	large := registerReader(node, budget.Backlog{Stored: 50 << 20, Since: minuteAgo}, func() { memory.Store(fixture.MemoryAmple) })
	small := registerReader(node, budget.Backlog{Stored: 1 << 20, Since: minuteAgo}, func() {})
	reading := registerReader(node, budget.Backlog{Stored: 90 << 20}, func() {})

	memory.Store(fixture.MemoryShort)
	fixture.WaitUntil(t, "the large reader is dropped", large.abandoned.Load)
	waitForPressure(t, metrics, 0)
	if small.abandoned.Load() {
		t.Error("a small reader was dropped, though the large one was enough")
	}

	memory.Store(fixture.MemoryShort)
	fixture.WaitUntil(t, "the small reader is dropped", small.abandoned.Load)
	connect(t, node).expectQuery(byAuthor(alice), edge.Hit)
	if dropped := fixture.Metric(t, metrics, "perch_refusals_total", "holding_memory"); reading.abandoned.Load() || dropped != 2 {
		t.Errorf("%v readers were dropped, expected the two slow ones", dropped)
	}
}

func TestUnsentBytesOfSlowReadersCountAsMemory(t *testing.T) {
	node := startNode(t, edge.Config{Memory: fixture.NewMemory(fixture.MemoryAmple).Read})
	slow := registerReader(node, budget.Backlog{Unsent: fixture.MemoryShort - fixture.MemoryAmple, Since: time.Now()}, func() {})
	fixture.WaitUntil(t, "the reader is dropped", slow.abandoned.Load)
}

func TestAFullNodeRefusesNewWorkKeepsSubscriptionsAndRecovers(t *testing.T) {
	memory, metrics, frozenTime := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry(), time.Now()
	c := connect(t, startNode(t, edge.Config{Memory: memory.Read, Metrics: metrics, Now: func() time.Time { return frozenTime }}))
	c.subscribe("open", byAuthor(alice))

	memory.Store(fixture.MemoryFull)
	waitForPressure(t, metrics, 2)
	if _, refusal := c.request("new", byAuthor(alice)); refusal.Error() != "error: the node is short of memory; try again" {
		t.Errorf("a request got %q", refusal)
	}
	e := makeNote(alice, baseTime, "still delivered")
	c.mustPublish(e)
	c.waitForEvent("open", e)

	memory.Store(fixture.MemoryAmple)
	waitForPressure(t, metrics, 0)
	c.expectQuery(byAuthor(alice), edge.Hit, e)
}

func TestAFullNodeRefusesTheWritesThatWouldHaveToWait(t *testing.T) {
	memory, metrics, verdicts := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry(), make(chan struct{})
	defer close(verdicts)
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{Memory: memory.Read, Metrics: metrics, CacheSize: 1 << 20}, mockrelay.Options{HoldVerdicts: verdicts})
	events := makeMebibyteNotes(9)
	for _, e := range events[:8] { // as many as the pipeline holds
		c.Publish(e, func(nostr.Verdict) {})
	}
	memory.Store(fixture.MemoryFull)
	waitForPressure(t, metrics, 2)
	if verdict := c.publish(events[8]); verdict.Message != "error: the node is short of memory; try again" {
		t.Errorf("got %+v", verdict)
	}
}

// backlogSink is a sink that delegates Backlog and Abandon to a reader.
type backlogSink struct {
	sink
	*reader
}

func (l backlogSink) Backlog() budget.Backlog { return l.reader.Backlog() }
func (l backlogSink) Abandon()                { l.reader.Abandon() }

func TestSustainedMemoryPressureDropsTheLargestClientsFirst(t *testing.T) {
	memory, metrics := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry()
	var elapsed atomic.Int64
	node := startNode(t, edge.Config{Memory: memory.Read, Metrics: metrics, Now: func() time.Time { return time.Unix(baseTime+elapsed.Load(), 0) }})
	open := func(subscriptions int) *reader {
		l := backlogSink{sink{connect(t, node)}, &reader{onAbandon: func() {}}}
		session := fixture.Must(node.Open(netip.MustParseAddr("127.0.0.1"), l))
		for i := range subscriptions {
			fixture.Check(t, session.Subscribe(fmt.Sprint(i), []nostr.Filter{byAuthor(alice)}))
		}
		return l.reader
	}
	small, large := open(3), open(150)
	memory.Store(fixture.MemoryFull)
	waitForPressure(t, metrics, 2)

	elapsed.Store(3)
	fixture.WaitUntil(t, "the large client is dropped", large.abandoned.Load)
	if small.abandoned.Load() {
		t.Error("a small client was dropped before in-flight work could end")
	}
	elapsed.Store(30)
	fixture.WaitUntil(t, "the small client is dropped", small.abandoned.Load)
}

func TestALimitBelowTheStoreStillAdmitsClients(t *testing.T) {
	var readCount atomic.Int64
	node := startNode(t, edge.Config{Memory: func() (used, limit int64) { readCount.Add(1); return 20 << 20, 1 << 20 }})
	fixture.WaitUntil(t, "the memory has been measured", func() bool { return readCount.Load() > 1 })
	connect(t, node).expectQuery(byAuthor(alice), edge.Hit)
}

func TestASubscriptionCatchesUpOnceMemoryIsNoLongerFull(t *testing.T) {
	memory, metrics, frozenTime := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry(), time.Now()
	cfg := edge.Config{Memory: memory.Read, Metrics: metrics, Now: func() time.Time { return frozenTime.Add(time.Since(frozenTime) / 100) }} // nobody is dropped
	archive, node, c := startArchiveEdgeAndClient(t, cfg, mockrelay.Options{})
	c.subscribe("open", byAuthor(alice))
	memory.Store(fixture.MemoryFull)
	waitForPressure(t, metrics, 2)
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	missed := makeNote(alice, baseTime, "in the break")
	archive.Add(missed)
	archive.Restore()
	harness.WaitForFeeds(t, node, true)

	memory.Store(fixture.MemoryAmple)
	c.waitForEvent("open", missed)
	if shed := fixture.Metric(t, metrics, "perch_refusals_total", "overload"); shed > 0 {
		t.Errorf("%v catch-up attempts were shed while memory was full", shed)
	}
}

func TestAnEdgeWhoseMemoryStaysFullShrinksItsCacheBeforeDroppingSmallClients(t *testing.T) {
	const size = 32 << 20
	memory, metrics := fixture.NewMemory(fixture.MemoryAmple), prometheus.NewRegistry()
	var elapsed atomic.Int64
	cfg := edge.Config{CacheSize: size, Memory: memory.Read, Metrics: metrics, Now: func() time.Time { return time.Unix(baseTime+elapsed.Load(), 0) }}
	archive, node, c := startArchiveEdgeAndClient(t, cfg, mockrelay.Options{})
	archive.Add(makeMebibyteNotes(12)...)
	fixture.WaitUntil(t, "the cache holds them", func() bool { return node.Status().Store.Events == 12 })
	memory.Store(fixture.MemoryFull)
	waitForPressure(t, metrics, 2)

	elapsed.Store(3)
	fixture.WaitUntil(t, "the cache is down to a quarter", func() bool { return node.Status().Store.Bytes <= size/4 })
	c.withLock(func() {
		if c.disconnected != "" {
			t.Error("a small client was dropped")
		}
	})

	memory.Store(0)
	createdAt := int64(baseTime)
	fixture.WaitUntil(t, "the cache grows again", func() bool {
		createdAt++
		archive.Add(makeNote(bob, createdAt, strings.Repeat("x", 100_000)))
		return node.Status().Store.Bytes > size/4+1<<20
	})
}

func TestASubscriptionWithALargeBufferIsClosedUnderMemoryPressure(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{Memory: fixture.NewMemory(fixture.MemoryShort).Read}, mockrelay.Options{})
	fixture.WaitUntil(t, "memory has been measured", node.Memory().IsShort)
	blockRequests(t, archive, func(f *nostr.Filter) bool { return f.Authors != nil })
	fixture.Check(t, c.Subscribe("waiting", []nostr.Filter{byAuthor(alice)}))
	archive.Add(makeMebibyteNotes(2)...)
	c.waitUntil("the subscription is closed", func() bool { return c.refusals["waiting"].Error() == "error: the node is short of memory; try again" })
}

func TestLongLivedWorkIsRefusedUnderMemoryPressureOnlyAtHighCounts(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryAmple)
	node := startNode(t, edge.Config{Memory: memory.Read})
	fixture.Check(t, node.Memory().AdmitLongLived(10_000))
	memory.Store(fixture.MemoryShort)
	fixture.WaitUntil(t, "memory has been measured", node.Memory().IsShort)
	if node.Memory().AdmitLongLived(10) != nil || node.Memory().AdmitLongLived(1000) == nil {
		t.Error("expected AdmitLongLived to accept a count of 10 and refuse 1000")
	}
}

func TestSocketBuffersCountAsMemory(t *testing.T) {
	sockets := func() int64 { return fixture.MemoryFull - fixture.MemoryAmple }
	node := startNode(t, edge.Config{Memory: fixture.NewMemory(fixture.MemoryAmple).Read, SocketMemory: sockets})
	fixture.WaitUntil(t, "memory is full", node.Memory().IsFull)
}
