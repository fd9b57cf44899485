package archiveclient_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestStatedLimitsAreKept(t *testing.T) {
	r := startArchive(t, mockrelay.Options{
		Info:             newRelayInfo(nostr.Limitation{MaxSubscriptions: 3, MaxLimit: 7, MaxMessageLength: 4000}),
		MaxSubscriptions: 3, MaxFrame: 4000, ReplyDelay: 2 * time.Millisecond,
	}, archiveclient.Config{})
	r.relay.Add(newNotes(20)...)
	r.relay.ResetCounters()
	runConcurrently(40, func(int) {
		if n := len(r.fetchPage(t, fixture.Filter(`{"limit":100}`)).Events); n != 7 {
			t.Errorf("got %d events, expected 7", n)
		}
	})()
	_, err := r.Fetch(t.Context(), newAuthorsFilter(100))
	expectError(t, err, archiveclient.ErrTooLarge)
	_, err = r.Publish(t.Context(), newSignedNote(newPadding(5000)))
	expectError(t, err, archiveclient.ErrTooLarge)
	if n := r.relay.Counters(); n.Crowded != 0 || countQueries(n) != 40 || n.Fetches[0].Filters[0].Limit != 7 {
		t.Errorf("the relay turned away %d of %d fetches", n.Crowded, len(n.Fetches))
	}
}

func TestAnArchiveThatStatesNothingGetsDefaultLimits(t *testing.T) {
	p := startArchive(t, mockrelay.Options{NoInfo: true}, archiveclient.Config{}).Profile()
	if p.Info != nil || !p.Feed || p.MaxLimit != 500 || p.MaxMessage != 120_000 || p.MaxSubscriptions != 20 {
		t.Errorf("profile: %+v", p)
	}
}

func TestEOSEAndANoticeNeverPassForAnEmptyPage(t *testing.T) {
	for _, most := range []int{1, 3, 8} {
		r := startArchive(t, mockrelay.Options{
			Info: newRelayInfo(nostr.Limitation{MaxSubscriptions: 50}), MaxSubscriptions: most,
		}, archiveclient.Config{})
		r.relay.Add(newNotes(5)...)
		release := r.stallFetches(t)
		wait := runConcurrently(60, func(i int) { r.expectRelayResult(t, fixture.Filter(`{"kinds":[%d]}`, 1+i%2)) })
		fixture.WaitUntil(t, "the relay has turned one away", func() bool { return r.relay.Counters().Crowded > 0 })
		release()
		wait()
		if learnt := r.Profile().MaxSubscriptions; learnt >= 50 {
			t.Errorf("still sends %d at once to a relay that takes %d", learnt, most)
		}
	}
}

func TestASubscriptionThatTheArchiveDropsWithANoticeIsClosed(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxSubscriptions: 1}, archiveclient.Config{})
	c, first, second := r.dialDedicated(t, nil), &recorder{}, &recorder{}
	for _, d := range []*recorder{first, second} {
		if _, err := c.Subscribe(t.Context(), []nostr.Filter{nostr.All()}, d); err != nil {
			t.Fatal(err)
		}
	}
	second.expectEntries(t, "closed:rate-limited")
	first.expectEntries(t, "eose[]")
	r.relay.Add(newNote(1, "live"))
	first.expectEntries(t, "live")
}

func TestAResetAfterALargeFrameLowersTheLimit(t *testing.T) {
	for _, c := range []struct{ frame, authors int }{{40_000, 1500}, {3000, 150}} {
		r := startArchive(t, mockrelay.Options{Info: newRelayInfo(nostr.Limitation{MaxMessageLength: 1 << 20}), MaxFrame: c.frame}, archiveclient.Config{})
		r.relay.Add(newNotes(2)...)
		authors := c.authors
		fixture.WaitUntil(t, "a fetch fits", func() bool {
			_, err := r.Fetch(t.Context(), newAuthorsFilter(authors))
			if errors.Is(err, archiveclient.ErrTooLarge) {
				authors = r.Profile().MaxMessage / 70
			}
			return err == nil
		})
		if learnt := r.Profile().MaxMessage; learnt > c.frame || learnt < c.frame/2 {
			t.Errorf("learnt %d bytes of a relay that takes %d", learnt, c.frame)
		}
		if heard := r.feed.getEntries(); heard[0] != "up" || len(r.relay.Counters().Feeds) != 1 {
			t.Errorf("the feed was disturbed: %q", heard)
		}
	}
}

func TestOneOutageDuringASmallRequestLowersNoLimit(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.OnRequest(func(mockrelay.Request) { r.relay.Cut() }, nil)
	_, err := r.Fetch(t.Context(), newAuthorsFilter(200))
	expectError(t, err, archiveclient.ErrUnavailable)
	if got := r.Profile().MaxMessage; got != 120_000 {
		t.Errorf("the longest message is now %d", got)
	}
}

func TestADedicatedConnectionLowersNoSharedLimit(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxFrame: 40_000}, archiveclient.Config{})
	_, err := r.dialDedicated(t, nil).Fetch(t.Context(), newAuthorsFilter(1500))
	expectError(t, err, archiveclient.ErrTooLarge)
	if got := r.Profile().MaxMessage; got != 120_000 {
		t.Errorf("the longest message is now %d", got)
	}
}

func TestARefusedLimitIsLoweredAndAskedAgain(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Refuse: func(q mockrelay.Request) string {
		if q.Filters[0].Limit > 100 {
			return "invalid: limit must be less than or equal to 100"
		}
		return ""
	}}, archiveclient.Config{})
	r.relay.Add(newNotes(5)...)
	r.expectRelayResult(t, nostr.All())
	if learnt := r.Profile().MaxLimit; learnt > 100 || learnt < 50 {
		t.Errorf("learnt a limit of %d", learnt)
	}
}

func TestARateLimitedReadWaitsAndIsAskedAgain(t *testing.T) {
	var refusedAt atomic.Pointer[time.Time]
	r := startArchive(t, mockrelay.Options{Refuse: func(q mockrelay.Request) string {
		now := time.Now()
		if isQuery(q) && (refusedAt.CompareAndSwap(nil, &now) || now.Sub(*refusedAt.Load()) < 200*time.Millisecond) {
			return "rate-limited: slow down"
		}
		return ""
	}}, archiveclient.Config{})
	r.relay.Add(newNotes(2)...)
	r.expectRelayResult(t, nostr.All())
	if n := countQueries(r.relay.Counters()); n != 2 {
		t.Errorf("asked %d times, expected twice", n)
	}
}

func TestRequestsUseSlowStartAfterAReconnect(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Info: newRelayInfo(nostr.Limitation{MaxSubscriptions: 200})}, archiveclient.Config{})
	r.relay.Add(newNotes(2)...)
	r.relay.Cut()
	fixture.WaitUntil(t, "it is down", func() bool { return !r.Profile().Connected })
	r.relay.Restore()
	fixture.WaitUntil(t, "it is back", func() bool { return r.Profile().Connected })
	release := r.stallFetches(t)
	wait := runConcurrently(100, func(int) { r.expectRelayResult(t, nostr.All()) })
	fixture.WaitUntil(t, "the first fetches arrive", func() bool { return countQueries(r.relay.Counters()) >= 4 })
	_, _ = r.Publish(t.Context(), newSignedNote("a round trip, in which more could arrive"))
	if n := countQueries(r.relay.Counters()); n != 4 {
		t.Errorf("%d fetches were sent before any was answered", n)
	}
	r.relay.Drop(newSignedNote("a round trip, in which more could arrive").ID)
	release()
	wait()
}
