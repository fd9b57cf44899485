package edge_test

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

// makeMebibyteNotes returns n notes of almost a mebibyte each, newest first.
func makeMebibyteNotes(n int) (events []*nostr.Event) {
	for i := range n {
		events = append(events, makeNote(alice, baseTime-int64(i), strings.Repeat("x", 1<<20-1000)))
	}
	return events
}

func TestAnAnswerFarLargerThanTheCacheIsTruncatedAndMarkedIncomplete(t *testing.T) {
	events := makeMebibyteNotes(30)
	for name, options := range map[string]mockrelay.Options{"in one page": {}, "in many": {PageCap: 5, Hints: true}} {
		_, node, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 4 << 20}, options, events...)
		if answer := c.query(byAuthor(alice)); answer.Complete() || len(answer.Events) == 0 || len(answer.Events) == len(events) {
			t.Errorf("%s: %d events, with hints %v", name, len(answer.Events), answer.Hints.Words())
		}
		fixture.WaitUntil(t, "the cache is within its size", func() bool { return node.Status().Store.Bytes <= 4<<20 })
	}
}

// stalledSink is a sink whose reader reads nothing until it is dropped.
type stalledSink struct {
	sink
	since   time.Time
	dropped context.Context
	drop    context.CancelFunc
}

func (s stalledSink) Stored(string, []*nostr.Event, *edge.End) { <-s.dropped.Done() }
func (s stalledSink) Backlog() budget.Backlog                  { return budget.Backlog{Since: s.since} }
func (s stalledSink) Abandon()                                 { s.drop() }
func (s stalledSink) Disconnect(string)                        { s.drop() }

func TestAStalledReaderCannotKeepEvictedEventsInMemory(t *testing.T) {
	archive, node, _ := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 2 << 20}, mockrelay.Options{}, makeNote(bob, baseTime, "never read"))
	liveReader := registerReader(node, budget.Backlog{Other: 1 << 20, Since: time.Now()}, func() {})
	answerReader := stalledSink{since: time.Now()}
	answerReader.dropped, answerReader.drop = context.WithCancel(context.Background())
	session := fixture.Must(node.Open(netip.MustParseAddr("127.0.0.1"), answerReader))
	fixture.Check(t, session.Subscribe("q", []nostr.Filter{byAuthor(bob)}))
	fixture.WaitUntil(t, "the fetch has ended without the reader", func() bool { return node.Explain(new(byAuthor(bob))).Hit })
	archive.Add(makeMebibyteNotes(40)...)
	fixture.WaitUntil(t, "the reader is dropped", func() bool { return answerReader.dropped.Err() != nil })
	if liveReader.abandoned.Load() {
		t.Error("a reader within max-live-queue was dropped")
	}
}

// blockRequests blocks the archive's responses to matching requests, and returns their count.
func blockRequests(t *testing.T, archive *mockrelay.Relay, matches func(*nostr.Filter) bool) *atomic.Int64 {
	blockedCount := new(atomic.Int64)
	archive.OnRequest(func(r mockrelay.Request) {
		if !r.Feed && matches(&r.Filters[0]) {
			blockedCount.Add(1)
			<-t.Context().Done()
		}
	}, nil)
	return blockedCount
}

func TestAQueryThatIsCancelledPinsNothing(t *testing.T) {
	var onClockRead atomic.Pointer[func()]
	now := func() time.Time {
		if do := onClockRead.Load(); do != nil {
			(*do)()
		}
		return time.Now()
	}
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 4 << 20, Now: now}, mockrelay.Options{})
	old := makeMebibyteNotes(1)[0]
	archive.Add(old)
	waitForFeedBarrier(t, node, archive)
	c.expectQuery(byAuthor(carol), edge.Miss) // its shape is probed with alice's note, so this must precede blockRequests
	blockedCount := blockRequests(t, archive, func(f *nostr.Filter) bool { return slices.Contains(f.Authors, alice.PubKey()) })
	fixture.Check(t, c.Subscribe("left", []nostr.Filter{byAuthor(alice)}))
	fixture.WaitUntil(t, "the query waits", func() bool { return blockedCount.Load() > 0 })
	c.Unsubscribe("left")

	// Other queries are cancelled in progress: the n-th when the node has read its clock n times for it.
	var queries sync.WaitGroup
	t.Cleanup(queries.Wait) // they end when the archive is unblocked
	for n := range int64(12) {
		ctx, cancel := context.WithCancel(t.Context())
		var clockReadCount atomic.Int64
		onClockRead.Store(new(func() {
			if clockReadCount.Add(1) > n {
				cancel()
			}
		}))
		queries.Go(func() { _, _ = c.Query(ctx, []nostr.Filter{byAuthor(alice)}) })
		wait.For(ctx, 10*time.Millisecond) // or else it has been waiting for the archive
		cancel()
	}

	c.expectQuery(byAuthor(bob), edge.Miss) // so that bob's notes are admitted to the cache
	createdAt := int64(baseTime)
	fixture.WaitUntil(t, "the old event is evicted", func() bool {
		createdAt++
		e := makeNote(bob, createdAt, strings.Repeat("y", 1<<19))
		archive.Add(e)
		for range 64 {
			c.query(nostr.ByIDs(e.ID))
		}
		_, kept := node.Store().Get(old.ID)
		return !kept
	})
}

func TestALargeAnswerStopsWaitingWhilePinsKeepTheCacheOverItsSize(t *testing.T) {
	const authors = 12
	manySubscriptions := nostr.RelayInfo{Limitation: nostr.Limitation{MaxSubscriptions: 100}}
	var events []*nostr.Event
	for i := range authors {
		events = append(events, makeNote(fixture.Key(100+i), baseTime, strings.Repeat("x", 1<<20-1000)))
	}
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 2 << 20}, mockrelay.Options{Info: manySubscriptions}, events...)
	isFirstPage := func(f *nostr.Filter) bool { return f.Authors != nil && f.Until == nostr.Forever }
	blockRequests(t, archive, func(f *nostr.Filter) bool { return !isFirstPage(f) })
	for i := range authors {
		fixture.Check(t, c.Subscribe(fmt.Sprint(i), []nostr.Filter{byAuthor(fixture.Key(100 + i))}))
		fixture.WaitUntil(t, "its first page is pinned", func() bool { return node.Status().Store.Events == i+1 })
	}
	ctx, cancel := context.WithTimeout(t.Context(), fixture.Timeout/2)
	defer cancel()
	answer, err := c.Query(ctx, []nostr.Filter{fixture.Filter(`{"kinds":[1]}`)})
	if err != nil || ctx.Err() != nil || answer.Complete() || len(answer.Events) != authors {
		t.Errorf("got %d events with hints %v, and %v; expected the cached events without waiting", len(answer.Events), answer.Hints.Words(), cmp.Or(err, ctx.Err()))
	}
}
