package edge_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

func TestABreakMarksAnswersStaleUntilCatchUp(t *testing.T) {
	for name, options := range map[string]mockrelay.Options{"plain": {}, "with NIP-77": {Sync: true}, "resumable": {Resumable: true}} {
		t.Run(name, func(t *testing.T) {
			now := time.Now().Unix()
			events := makeNotes(alice, now-10, 30)
			archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, options, events...)
			c.subscribe("open", byAuthor(alice))
			waitForFeedBarrier(t, node, archive) // a feed's first position follows its EOSE, and it cannot resume without one

			archive.Cut()
			harness.WaitForFeeds(t, node, false)
			for _, f := range []nostr.Filter{byAuthor(alice), nostr.ByIDs(fixture.IDs(events)...)} {
				stale := c.query(f)
				if expectEvents(t, stale.Events, events...); stale.Complete() || stale.Cache != edge.Stale {
					t.Errorf("with the archive down: a %v with hints %v", stale.Cache, stale.Hints.Words())
				}
			}
			added, backdated := makeNote(alice, now, "new"), makeNote(alice, now-3600, "an hour back")
			archive.Add(added, backdated, fixture.Event(alice, 5, now, "", []string{"e", events[4].ID.String()}))
			archive.ResetCounters()
			archive.Restore()

			c.waitForEvent("open", added)
			c.waitForEvent("open", backdated)
			harness.WaitForFeeds(t, node, true)
			answer := c.query(byAuthor(alice))
			expectEvents(t, answer.Events, archive.Matching(byAuthor(alice))...)
			if got := len(c.getReceived("open")); got != len(events)+2 || !answer.Complete() {
				t.Errorf("the subscription got %d events, expected %d; hints %v", got, len(events)+2, answer.Hints.Words())
			}
			const baselineEventCount = 20 // fetched whenever the feed opens
			if sent := archive.Counters().EventsSent; name != "plain" && sent > 5+baselineEventCount {
				t.Errorf("the archive sent %d events for a catch-up of 3", sent)
			}
		})
	}
}

func TestASlowArchiveGivesAnIncompleteAnswerAndLateEventsAreDelivered(t *testing.T) {
	e := makeNote(alice, baseTime, "late")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{ArchiveTimeout: 50 * time.Millisecond}, mockrelay.Options{}, e)
	release := make(chan struct{})
	archive.OnRequest(func(mockrelay.Request) { <-release }, nil)
	if end := c.subscribe("q", byAuthor(alice)); end.Complete() {
		t.Error("the answer is marked complete after a timeout")
	}
	close(release)
	c.waitForEvent("q", e)
}

func TestAnArchiveWithoutAFeedIsForwardedToAndOnlyIdsAreCached(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedRefused, PageCap: 3})
	events := makeNotes(alice, baseTime, 8)
	archive.Add(events...)
	c := connect(t, startNode(t, withArchives(edge.Config{}, archive)))
	c.expectQuery(byAuthor(alice), edge.Bypass, events...)
	c.expectQuery(byAuthor(alice), edge.Bypass, events...)
	c.expectQuery(nostr.ByIDs(events[0].ID), edge.Bypass, events[0])
	c.expectQuery(nostr.ByIDs(events[0].ID), edge.Hit, events[0])

	c.subscribe("live", fixture.Filter(`{"kinds":[1],"limit":0}`))
	next := makeNote(bob, baseTime, "live")
	archive.Add(next)
	c.waitForEvent("live", next)
}

func TestADeadFeedIsDetected(t *testing.T) {
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{FeedCheck: 60 * time.Millisecond}, mockrelay.Options{Feed: mockrelay.FeedDead})
	c.expectQuery(byAuthor(alice), edge.Miss)
	e := makeNote(alice, time.Now().Unix()+1, "never on the feed")
	archive.Add(e)
	fixture.WaitUntil(t, "the event is served", func() bool { return len(c.query(byAuthor(alice)).Events) == 1 })
}

func TestOneArchivesOutageDoesNotDiscardTheOthersAnswer(t *testing.T) {
	up, down := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, mockrelay.Options{})
	a, b := makeNote(alice, baseTime, "a"), makeNote(alice, baseTime-1, "b")
	up.Add(a)
	down.Add(b)
	node := startEdge(t, edge.Config{}, up, down)
	c := connect(t, node)
	down.Cut()
	fixture.WaitUntil(t, "the feed is down", func() bool { return hasConnectionState(node.Status().Archives[1], false) })
	answer := c.query(byAuthor(alice))
	if expectEvents(t, answer.Events, a); answer.Complete() {
		t.Error("the answer is marked complete with one archive down")
	}
	c.mustPublish(makeNote(bob, baseTime, "stored by one is stored"))
	down.Restore()
	harness.WaitForFeeds(t, node, true)
	c.expectQuery(byAuthor(alice), edge.Miss, a, b)
}

func TestReloadingTheArchivesKeepsClientsAndDropsTheOldEvents(t *testing.T) {
	old, next := makeNote(alice, baseTime, "old"), makeNote(alice, baseTime+1, "next")
	_, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, old)
	c.subscribe("q", byAuthor(alice))
	other := mockrelay.Start(t, mockrelay.Options{})
	other.Add(next)
	if err := node.Reload(edge.Config{Archives: []edge.ArchiveConfig{{URL: "http://wrong"}}}); err == nil {
		t.Error("Reload accepted an http:// archive URL")
	}
	c.expectQuery(byAuthor(alice), edge.Hit, old)
	if err := node.Reload(withArchives(edge.Config{ArchiveTimeout: fixture.Timeout}, other)); err != nil {
		t.Fatal(err)
	}
	c.waitForEvent("q", next)
	expectEvents(t, c.query(byAuthor(alice)).Events, next)
}

func TestABackdatedEventMissedInABreakReachesSubscriptionsWhateverTheirLimit(t *testing.T) {
	now := time.Now().Unix()
	events := makeNotes(alice, now-10, 24)
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	limits := map[string]int{"500": len(events), "20": 20, "0": 0}
	c.query(byAuthor(alice))
	for limit := range limits {
		c.subscribe(limit, fixture.Filter(`{"authors":["%s"],"kinds":[1],"limit":%s}`, alice.PubKey(), limit))
	}
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	missed := makeNote(alice, now-3600, "an hour back")
	archive.Add(missed)
	archive.Restore()
	for limit, stored := range limits {
		c.waitForEvent(limit, missed)
		expectEvents(t, c.getReceived(limit), append(slices.Clone(events[:stored]), missed)...)
	}
}

// refuseFirstRequests makes the archive refuse the first 3 matching requests with a transient error.
func refuseFirstRequests(archive *mockrelay.Relay, matches func(mockrelay.Request) bool) {
	var refused atomic.Int64
	archive.Set(func(o *mockrelay.Options) {
		o.Refuse = func(r mockrelay.Request) string {
			if !r.Feed && matches(r) && refused.Add(1) <= 3 {
				return "error: starting up"
			}
			return ""
		}
	})
}

func TestCatchUpRetriesUntilItSucceeds(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	c.subscribe("q", byAuthor(alice))
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	missed := makeNote(alice, baseTime, "missed")
	archive.Add(missed)
	refuseFirstRequests(archive, func(mockrelay.Request) bool { return true })
	archive.Restore()
	c.waitForEvent("q", missed)
}

func TestASubscriptionThatMissedMoreThanOneAnswerHoldsIsClosed(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{Limits: edge.Limits{MaxLimit: 5}}, mockrelay.Options{})
	c.subscribe("q", byAuthor(alice))
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	archive.Add(makeNotes(alice, baseTime, 8)...)
	archive.Restore()
	c.waitUntil("the subscription is closed", func() bool { return c.refusals["q"].Prefix == nostr.PrefixError })
}

func TestASubscriptionThatCannotListenAtFirstStillGetsNewEvents(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedRefused})
	refuseFirstRequests(archive, func(r mockrelay.Request) bool { return r.Filters[0].Limit == 0 })
	c := connect(t, startNode(t, withArchives(edge.Config{}, archive)))
	c.subscribe("q", byAuthor(alice))
	e := makeNote(alice, baseTime, "new")
	archive.Add(e)
	c.waitForEvent("q", e)
}

func TestAnArchiveThatAnswersNothingIsNotWaitedFor(t *testing.T) {
	e := makeNote(alice, baseTime, "late")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{ArchiveTimeout: 100 * time.Millisecond}, mockrelay.Options{}, e)
	release := make(chan struct{})
	archive.OnRequest(func(mockrelay.Request) { <-release }, nil)
	kind := 100
	fixture.WaitUntil(t, "a cold query is answered without a fetch", func() bool {
		kind++
		f := fixture.Filter(`{"kinds":[%d]}`, kind)
		return !c.query(f).Complete() &&
			!slices.ContainsFunc(archive.Counters().Fetches, func(r mockrelay.Request) bool { return slices.Equal(r.Filters[0].Kinds, f.Kinds) })
	})
	c.subscribe("q", byAuthor(alice))
	close(release)
	c.waitForEvent("q", e)
}

func TestAReloadDoesNotResetTheAgeOfCachedEvents(t *testing.T) {
	var clock clock
	cfg, e := edge.Config{Now: clock.now, ArchiveTimeout: fixture.Timeout}, makeNote(alice, baseTime, "dropped")
	archive, node, c := startArchiveEdgeAndClient(t, cfg, mockrelay.Options{}, e)
	clock.advance(30 * 24 * time.Hour)
	c.expectQuery(byAuthor(alice), edge.Miss, e)
	cfg.ArchiveTimeout++
	if err := node.Reload(withArchives(cfg, archive)); err != nil {
		t.Fatal(err)
	}
	harness.WaitForFeeds(t, node, true)
	archive.Drop(e.ID)
	c.expectQuery(nostr.ByIDs(e.ID), edge.Miss)
}

func TestAPermanentRefusalIsNotRetriedIndefinitely(t *testing.T) {
	t.Parallel()
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	c.subscribe("pending", byAuthor(alice))
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	archive.Set(func(o *mockrelay.Options) {
		o.Refuse = func(r mockrelay.Request) string {
			if r.Feed {
				return ""
			}
			return "ERROR: bad req: no prefix"
		}
	})
	archive.Restore()
	c.waitUntil("the subscription is closed", func() bool { return c.refusals["pending"].Prefix == nostr.PrefixInvalid })
}

func TestARefusedFilterDoesNotCloseItsRequestAfterABreakEither(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions)
	c.subscribe("q", byAuthor(alice), fixture.Filter(`{"kinds":[1059],"limit":0}`))
	fetchCount := len(archive.Counters().Fetches)
	archive.Reply(archive.Counters().Feeds[0], nostr.AppendMessage(nil, nostr.VerbClosed, archive.Counters().Feeds[0].Sub, "error: gone"))
	fixture.WaitUntil(t, "the feed is reopened", func() bool { return len(archive.Counters().Feeds) > 1 })
	fixture.WaitUntil(t, "the subscription has requested the refused filter again", func() bool {
		return slices.ContainsFunc(archive.Counters().Fetches[fetchCount:], func(r mockrelay.Request) bool {
			return slices.Contains(r.Filters[0].Kinds, 1059)
		})
	})
	waitForFeedBarrier(t, node, archive)
	e := makeNote(alice, baseTime, "still open")
	archive.Add(e)
	c.waitForEvent("q", e)
}
