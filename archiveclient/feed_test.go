package archiveclient_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestTheFeedCarriesNewEventsAndNeverStoredOnes(t *testing.T) {
	relay := mockrelay.Start(t, mockrelay.Options{})
	relay.OnRequest(func(q mockrelay.Request) { relay.Reply(q, nostr.AppendEvent(nil, q.Sub, newNote(1, "stored"))) }, nil)
	r := runArchive(t, relay, archiveclient.Config{})
	if heard := r.feed.getEntries(); !slices.Equal(heard, []string{"up"}) {
		t.Fatalf("by Ready the listener had heard %q", heard)
	}
	relay.Add(newNote(9, "new"), newNote(2, "backdated"))
	r.feed.expectEntries(t, "up", "new", "backdated")
}

// bounce breaks the link, adds an event meanwhile, and mends it.
func (r testArchive) bounce(t *testing.T, missed *nostr.Event) {
	t.Helper()
	r.relay.Cut()
	r.feed.expectEntries(t, "down")
	r.relay.Add(missed)
	r.relay.Restore()
}

func TestAFlappingArchiveIsFollowedThroughEveryBreak(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	for i := range 5 {
		r.feed.expectEntries(t, "up")
		r.relay.Add(newNote(i, "live"))
		r.feed.expectEntries(t, "live")
		r.bounce(t, newNote(i, "missed"))
	}
}

func TestAPerchArchivesFeedResumesUntilItIsRestarted(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Resumable: true}, archiveclient.Config{})
	r.relay.Add(newNote(1, "before"))
	// An event that brings no position of its own shows that the last one has been read.
	r.feed.expectEntries(t, "up", "before")
	feed := r.relay.Counters().Feeds[0]
	r.relay.Reply(feed, nostr.AppendEvent(nil, feed.Sub, newNote(1, "marker")))
	r.feed.expectEntries(t, "marker")
	r.bounce(t, newNote(2, "missed"))
	r.feed.expectEntries(t, "missed", "resumed")
	r.RestartFeed()
	r.feed.expectEntries(t, "down", "up")
}

func TestAFeedThatCannotResumeSaysSo(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Resumable: true}, archiveclient.Config{})
	r.relay.Add(newNote(1, "first"))
	r.feed.expectEntries(t, "up", "first")
	feed := r.relay.Counters().Feeds[0]
	r.relay.Reply(feed, nostr.AppendMessage(nil, nostr.VerbPosition, feed.Sub, "from another directory"))
	r.relay.Reply(feed, nostr.AppendEvent(nil, feed.Sub, newNote(1, "marker")))
	r.feed.expectEntries(t, "marker")
	r.bounce(t, newNote(2, "missed"))
	r.feed.expectEntries(t, "up")
}

func TestAnArchiveThatOffersFEEDAndDoesNotKnowItGetsAPlainRequest(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Info: nostr.RelayInfo{Perch: nostr.PerchInfo{Feed: true}}}, archiveclient.Config{})
	r.relay.Add(newNote(1, "live"))
	r.feed.expectEntries(t, "up", "live")
}

func TestASkippedEventIsAGapAndTheLinkStaysUp(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{MaxMessage: 4096})
	r.relay.Add(newNote(1, "a"), newNote(2, newPadding(100_000)), newNote(3, "b"))
	r.relay.SendRaw([]byte("\x00garbage"))
	r.relay.Add(newNote(4, "c"))
	r.feed.expectEntries(t, "up", "a", "down", "up", "b", "down", "up", "c")
	if n := len(r.relay.Counters().Headers); n != 2 {
		t.Errorf("%d connections were made, expected the first two only", n)
	}
}

func TestAFloodWaitsForAStalledListenerAndLosesNothing(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	expected := []string{"up"}
	const flood = 20_000
	for i := range flood {
		expected = append(expected, fmt.Sprint(i))
	}
	r.feed.stallLock.Lock()
	r.relay.Add(newNotes(flood)...)
	r.expectRelayResult(t, fixture.Filter(`{"limit":3}`))
	r.feed.stallLock.Unlock()
	r.feed.expectEntries(t, expected...)
}

func TestARefusedFeedLeavesReadsWorkingAndIsAskedForAgain(t *testing.T) {
	t.Parallel()
	r := startArchive(t, mockrelay.Options{Feed: mockrelay.FeedRefused}, archiveclient.Config{})
	fixture.WaitUntil(t, "the profile says why", func() bool { return r.Profile().LastError != "" })
	if p := r.Profile(); p.Feed || p.Gated || !p.Connected {
		t.Errorf("profile: %+v", p)
	}
	r.relay.Add(newNotes(2)...)
	r.expectRelayResult(t, nostr.All())
	r.relay.Set(func(o *mockrelay.Options) { o.Feed = mockrelay.FeedLive })
	r.feed.expectEntries(t, "up")
	feeds := r.relay.Counters().Feeds
	last := feeds[len(feeds)-1]
	r.relay.Reply(last, nostr.AppendMessage(nil, nostr.VerbClosed, last.Sub, "error: enough"))
	r.feed.expectEntries(t, "down", "up")
}

func TestAnArchiveOfGroupsIsNotAskedForAFeed(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Info: nostr.RelayInfo{SupportedNIPs: nostr.NIPs{29}}}, archiveclient.Config{})
	if p := r.Profile(); !p.Groups || p.Feed || !p.Connected || len(r.relay.Counters().Feeds) != 0 {
		t.Errorf("profile: %+v", p)
	}
}

func TestNIP11IsReadAgainOnReconnectAndAFailureKeepsIt(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	for _, change := range []func(*mockrelay.Options){
		func(o *mockrelay.Options) { o.Info.Limitation.MaxLimit = 42 },
		func(o *mockrelay.Options) { o.NoInfo = true },
	} {
		r.relay.Set(change)
		r.relay.Cut()
		fixture.WaitUntil(t, "it is down", func() bool { return !r.Profile().Connected })
		r.relay.Restore()
		fixture.WaitUntil(t, "it is back", func() bool { return r.Profile().Connected })
		if got := r.Profile().MaxLimit; got != 42 {
			t.Errorf("the limit is %d, expected 42", got)
		}
	}
}

func TestAnArchiveThatIsThisNodeIsRefused(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Info: nostr.RelayInfo{Perch: nostr.PerchInfo{Node: "me"}}}, archiveclient.Config{NodeID: "me"})
	_, err := r.Fetch(t.Context(), nostr.All())
	expectError(t, err, archiveclient.ErrSelf)
	_, err = r.Publish(t.Context(), newSignedNote("loop"))
	expectError(t, err, archiveclient.ErrSelf)
}
