package archiveclient_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestFetchReturnsThePageWithItsHintsAndClosesItsSubscription(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Hints: true}, archiveclient.Config{})
	r.relay.Add(newNotes(8)...)
	r.expectRelayResult(t, fixture.Filter(`{"until":6,"limit":3}`))
	for filter, expected := range map[string]nostr.Hints{`{"limit":3}`: nostr.More, `{}`: nostr.Finish} {
		if got := r.fetchPage(t, fixture.Filter("%s", filter)).Hints; got != expected {
			t.Errorf("%s has hints %v, expected %v", filter, got.Words(), expected.Words())
		}
	}
	if n, _, err := r.Count(t.Context(), []nostr.Filter{fixture.Filter(`{"since":3}`)}); n != 6 || err != nil {
		t.Errorf("counted %d, %v", n, err)
	}
	fixture.WaitUntil(t, "only the feed is open", func() bool { return r.relay.Counters().Subscriptions == 1 })
}

func TestRealEventsArriveByteForByte(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Info: newRelayInfo(nostr.Limitation{MaxLimit: 5000})}, archiveclient.Config{})
	r.relay.Add(fixture.RealEvents(t)...)
	f := fixture.Filter(`{"limit":5000}`)
	got, expected := r.fetchPage(t, f).Events, r.relay.Matching(f)
	if len(expected) == 0 || !slices.EqualFunc(got, expected, func(a, b *nostr.Event) bool { return *a == *b }) {
		t.Errorf("got %d events, unlike the relay's %d", len(got), len(expected))
	}
}

func TestUnexpectedMessagesAreDroppedFromAPageAndTheLinkStaysUp(t *testing.T) {
	good := newNote(5, "good")
	event := func(e *nostr.Event) func(string) []byte {
		return func(sub string) []byte { return nostr.AppendEvent(nil, sub, e) }
	}
	raw := func(text string) func(string) []byte { return func(string) []byte { return []byte(text) } }
	forged := *newNote(6, "forged")
	forged.JSON = forged.JSON[:7] + good.ID.String() + forged.JSON[71:]
	for name, c := range map[string]struct {
		message  func(sub string) []byte
		expected nostr.Hints
	}{
		"not JSON":               {raw("<html>"), nostr.Incomplete},
		"an event for nobody":    {raw(`["EVENT",7]`), nostr.Incomplete},
		"an event with false id": {event(&forged), nostr.Finish},
		"an event not asked for": {event(newNote(50, "too new")), nostr.Incomplete},
		"an oversized event":     {event(newNote(6, newPadding(9000))), nostr.Incomplete},
		"a repeat":               {event(good), nostr.Finish},
		"an unknown verb":        {raw(`["HELLO",{}]`), nostr.Finish},
		"another's event":        {raw(`["EVENT","other",` + newNote(6, newPadding(9000)).JSON + `]`), nostr.Finish},
		"a stray OK":             {raw(`["OK","` + good.ID.String() + `",true,""]`), nostr.Finish},
	} {
		t.Run(name, func(t *testing.T) {
			r := startArchive(t, mockrelay.Options{Hints: true}, archiveclient.Config{MaxMessage: 4096})
			r.relay.Add(good)
			r.relay.OnRequest(func(q mockrelay.Request) { r.relay.Reply(q, c.message(q.Sub)) }, nil)
			page := r.fetchPage(t, fixture.Filter(`{"until":10}`))
			if page.Hints != c.expected || !slices.Equal(fixture.IDs(page.Events), []nostr.ID{good.ID}) {
				t.Errorf("got %d events %v, expected 1 %v", len(page.Events), page.Hints.Words(), c.expected.Words())
			}
			r.relay.OnRequest(nil, nil)
			r.expectRelayResult(t, nostr.All())
			if n := len(r.relay.Counters().Headers); n != 2 {
				t.Errorf("%d connections were made, expected the first two only", n)
			}
		})
	}
}

func TestAPageIsBoundedByTheLimitAsked(t *testing.T) {
	for sent, expected := range map[int]nostr.Hints{8: nostr.More, 2000: nostr.More | nostr.Incomplete} {
		r := startArchive(t, mockrelay.Options{Hints: true}, archiveclient.Config{})
		r.relay.OnRequest(func(q mockrelay.Request) {
			for _, e := range slices.Backward(newNotes(sent)) {
				r.relay.Reply(q, nostr.AppendEvent(nil, q.Sub, e))
			}
		}, nil)
		page := r.fetchPage(t, fixture.Filter(`{"limit":5}`))
		if len(page.Events) != 5 || page.Events[0].CreatedAt != int64(sent) || page.Hints != expected {
			t.Errorf("of %d events it kept %d, with %v", sent, len(page.Events), page.Hints.Words())
		}
	}
}

func TestCancelledCallersLeaveTheSharedConnectionOpen(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.Add(newNotes(3)...)
	release := r.stallFetches(t)
	runConcurrently(100, func(i int) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*200*time.Microsecond)
		defer cancel()
		if page, err := r.Fetch(ctx, newAuthorsFilter(100)); err == nil || !page.Hints.Has(nostr.Incomplete) {
			t.Errorf("an unanswered fetch gave %v, %v", page.Hints.Words(), err)
		}
	})()
	release()
	r.expectRelayResult(t, nostr.All())
	fixture.WaitUntil(t, "only the feed is open", func() bool { return r.relay.Counters().Subscriptions == 1 })
	if n := len(r.relay.Counters().Headers); n != 2 {
		t.Errorf("%d connections were made, expected the first two only", n)
	}
}

func TestADisconnectFailsOpenAndNewFetchesUntilTheReconnect(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.Add(newNotes(3)...)
	r.relay.OnRequest(nil, func(mockrelay.Request) { r.relay.Cut() })
	for range 2 {
		_, err := r.Fetch(t.Context(), nostr.All())
		expectError(t, err, archiveclient.ErrUnavailable)
	}
	fixture.WaitUntil(t, "the profile says why", func() bool { p := r.Profile(); return !p.Connected && p.LastError != "" })
	r.relay.OnRequest(nil, nil)
	r.relay.Restore()
	fixture.WaitUntil(t, "all is well", func() bool { p := r.Profile(); return p.Connected && p.Feed && p.LastError == "" })
	r.expectRelayResult(t, nostr.All())
}

func TestARefusalKeepsItsPrefixBehindStrfrysOwn(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Refuse: func(mockrelay.Request) string { return "ERROR: blocked: no" }}, archiveclient.Config{})
	_, err := r.Fetch(t.Context(), nostr.All())
	expectRefusal(t, err, nostr.PrefixBlocked)
}

func TestSyncFindsWhatIsMissingAndReleasesItsSlot(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Sync: true}, archiveclient.Config{})
	events := newNotes(600)
	r.relay.Add(events...)
	runConcurrently(12, func(missing int) {
		var items []negentropy.Item
		for _, e := range slices.Delete(slices.Clone(events), missing, missing+1) {
			items = append(items, negentropy.Item{CreatedAt: e.CreatedAt, ID: e.ID})
		}
		s := r.Sync(nostr.All())
		defer s.Close()
		_, need, err := negentropy.NewSet(items).Reconcile(t.Context(), 50_000, 10, s.Exchange)
		if err != nil || !slices.Equal(need, []nostr.ID{events[missing].ID}) {
			t.Errorf("needs %v, %v", need, err)
		}
	})()
	if !r.Profile().Sync {
		t.Error("the profile does not show NIP-77")
	}
}

func TestAVerbAnsweredOnlyByANoticeIsRefusedWithoutATimeout(t *testing.T) {
	r := startArchive(t, mockrelay.Options{NoCount: true}, archiveclient.Config{})
	_, _, err := r.Count(t.Context(), []nostr.Filter{nostr.All()})
	expectRefusal(t, err, nostr.PrefixUnsupported)
	_, err = r.Sync(nostr.All()).Exchange(t.Context(), negentropy.NewSet(nil).Open())
	expectRefusal(t, err, nostr.PrefixUnsupported)
}

// verifyFunc is an Environment with a custom Verify.
type verifyFunc func([]*nostr.Event) []*nostr.Event

func (v verifyFunc) Verify(events []*nostr.Event) []*nostr.Event { return v(events) }
func (verifyFunc) IsObsolete(*nostr.Event) bool                  { return false }
func (verifyFunc) Now() int64                                    { return 1 }

func TestAnExhaustedIntakeBlocksTheReaderButNotACancelledFetch(t *testing.T) {
	registry, intake := prometheus.NewRegistry(), budget.New(nil, 1<<20)
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{Intake: intake, Metrics: archiveclient.NewMetrics(registry)})
	r.relay.Add(newNotes(3)...)
	countReceived := func() float64 { return fixture.Metric(t, registry, "perch_archive_events_total", "read") }
	intake.ForceReserve(intake.Limit())

	ctx, cancel := context.WithCancel(fixture.NewContext(t))
	wait := runConcurrently(1, func(int) {
		if page, err := r.Fetch(ctx, nostr.All()); !errors.Is(err, context.Canceled) || len(page.Events) > 0 {
			t.Errorf("got %d unverified events and %v, expected context.Canceled", len(page.Events), err)
		}
	})
	fixture.WaitUntil(t, "the first page has been read", func() bool { return countReceived() == 3 })
	brief, stop := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer stop()
	if _, err := r.Fetch(brief, nostr.All()); err == nil || countReceived() != 3 {
		t.Errorf("%v events were read, expected 3; error %v", countReceived(), err)
	}
	cancel()
	wait()
	intake.Release(intake.Limit())
	r.expectRelayResult(t, nostr.All())
}

func TestPagesUseTheBudgetUntilVerifiedAndFailLaterOnes(t *testing.T) {
	const pageBytes = 100 << 10
	verifying, verified := make(chan struct{}), make(chan struct{})
	var first atomic.Bool
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{PageBytes: pageBytes, Environment: verifyFunc(func(events []*nostr.Event) []*nostr.Event {
		if len(events) > 0 && !first.Swap(true) {
			close(verifying)
			<-verified
		}
		return events
	})})
	for at := range 15 {
		r.relay.Add(newNote(at, newPadding(pageBytes/10)))
	}
	wait := runConcurrently(1, func(int) { _, _ = r.Fetch(fixture.NewContext(t), nostr.All()) })
	<-verifying
	page, err := r.Fetch(fixture.NewContext(t), nostr.All())
	close(verified)
	wait()
	if expectError(t, err, archiveclient.ErrBusy); len(page.Events) == 0 || !page.Hints.Has(nostr.Incomplete) {
		t.Errorf("got %d events with hints %v, expected the start of the page, marked", len(page.Events), page.Hints.Words())
	}
	r.expectRelayResult(t, nostr.All())
}

func TestConcurrentPagesOnDedicatedConnectionsAreLimited(t *testing.T) {
	const atOnce, clients = 4, 12
	var reading, most atomic.Int64
	r := startArchive(t, mockrelay.Options{ReplyDelay: 10 * time.Millisecond}, archiveclient.Config{
		PageBytes: atOnce * 256 << 10, Timeout: time.Hour,
		Environment: verifyFunc(func(events []*nostr.Event) []*nostr.Event { reading.Add(-1); return events }),
	})
	r.relay.OnRequest(func(request mockrelay.Request) {
		if !isQuery(request) {
			return
		}
		if now := reading.Add(1); now > atOnce {
			most.Store(now)
		}
	}, nil)
	r.relay.Add(newNote(1, newPadding(20_000)))
	var own []*archiveclient.Conn
	for range clients {
		own = append(own, r.dialDedicated(t, nil))
	}
	runConcurrently(clients, func(i int) {
		if page, err := own[i].Fetch(fixture.NewContext(t), nostr.All()); err != nil || len(page.Events) != 1 {
			t.Errorf("got %d events, and %v", len(page.Events), err)
		}
	})()
	if most.Load() > 0 {
		t.Errorf("%d pages were read at once", most.Load())
	}
}

func TestSlowPagesOnOneDedicatedConnectionDoNotBlockAnother(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{PageBytes: 1 << 20, Timeout: 2 * time.Second})
	r.relay.Add(newNotes(1)...)
	var waiting atomic.Int64
	r.relay.OnRequest(func(request mockrelay.Request) {
		if !request.Feed && request.Filters[0].Limit == 7 {
			waiting.Add(1)
			<-t.Context().Done()
		}
	}, nil)
	const slow = 8 // twice as many as are read at once
	slowConn, other := r.dialDedicated(t, nil), r.dialDedicated(t, nil)
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer runConcurrently(slow, func(int) { _, _ = slowConn.Fetch(ctx, fixture.Filter(`{"limit":7}`)) })()
	defer cancel()
	fixture.WaitUntil(t, "the slow pages have been asked for", func() bool { return waiting.Load() == slow })
	if page, err := other.Fetch(fixture.NewContext(t), nostr.All()); err != nil || len(page.Events) != 1 {
		t.Errorf("got %d events, and %v", len(page.Events), err)
	}
}

func TestAPageThatIsReadAloneMayExceedReadBytes(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{PageBytes: 8 << 20, ReadBytes: 1 << 20})
	for at := range 20 {
		r.relay.Add(newNote(at, newPadding(100_000)))
	}
	r.expectRelayResult(t, nostr.All())
}
