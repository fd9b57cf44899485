package edge_test

import (
	"context"
	"fmt"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

// startTwoTiers starts a shield in front of archive, and an edge in front of the shield.
func startTwoTiers(t *testing.T, archive *mockrelay.Relay) (shield, lower *edge.Node) {
	t.Helper()
	shield = startEdge(t, edge.Config{}, archive)
	handler := handlers.New(shield, handlers.Config{})
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		fixture.Check(t, handler.Shutdown(context.Background()))
		server.Close()
	})
	lower = startNode(t, edge.Config{Archives: []edge.ArchiveConfig{{URL: "ws" + strings.TrimPrefix(server.URL, "http") + "/?hints=1"}}})
	harness.WaitForFeeds(t, lower, true)
	return shield, lower
}

// makeDenseNotes returns count distinct notes by alice, 400 for each second from firstCreatedAt.
func makeDenseNotes(firstCreatedAt int64, count int) (events []*nostr.Event) {
	for i := range count {
		events = append(events, makeNote(alice, firstCreatedAt+int64(i/400), fmt.Sprint(i)))
	}
	return events
}

// addDuringBreak adds events to archive while node is disconnected from it.
func addDuringBreak(t *testing.T, node *edge.Node, archive *mockrelay.Relay, events ...*nostr.Event) {
	t.Helper()
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	archive.Add(events...)
	archive.Restore()
	harness.WaitForFeeds(t, node, true)
}

// waitForDelivery waits until sub has all expected events or is closed with
// "error:". It fails on a duplicate or unexpected event.
func (c *client) waitForDelivery(sub string, expected ...*nostr.Event) (isClosed bool) {
	c.tb.Helper()
	c.waitUntil(sub+" has every event or is closed", func() bool {
		isClosed = c.refusals[sub].Prefix == nostr.PrefixError
		return isClosed || len(c.events[sub]) >= len(expected)
	})
	outstanding := map[nostr.ID]bool{}
	for _, e := range expected {
		outstanding[e.ID] = true
	}
	for _, e := range c.getReceived(sub) {
		if !outstanding[e.ID] {
			c.tb.Fatalf("subscription %q received a duplicate or unexpected event with created_at %d", sub, e.CreatedAt)
		}
		delete(outstanding, e.ID)
	}
	return isClosed
}

// expectDelivery is waitForDelivery for a subscription that must stay open.
func (c *client) expectDelivery(sub string, expected ...*nostr.Event) {
	c.tb.Helper()
	if c.waitForDelivery(sub, expected...) {
		var refusal nostr.Refusal
		c.withLock(func() { refusal = c.refusals[sub] })
		c.tb.Fatalf("subscription %q was closed after %d of %d events: %v", sub, len(c.getReceived(sub)), len(expected), refusal)
	}
}

func withLimit(f nostr.Filter, limit int) nostr.Filter {
	f.Limit = limit
	return f
}

func TestTwoTiersDeliverEachEventOnceAcrossBreaks(t *testing.T) {
	// Each phase is 4 s at 400 events a second. The odd phases are breaks.
	// Events are backdated by up to 59 s.
	const phaseCount, phaseSize, batchSize = 5, 1600, 40
	t.Parallel()
	for name, options := range map[string]mockrelay.Options{"plain": {}, "resumable": {Resumable: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			archive := mockrelay.Start(t, options)
			_, lower := startTwoTiers(t, archive)
			c := connect(t, lower)
			c.subscribe("q", byAuthor(alice))
			ticker := time.NewTicker(time.Second / 10)
			defer ticker.Stop()
			var events []*nostr.Event
			for phase := range phaseCount {
				if archive.Restore(); phase%2 == 1 {
					c.expectDelivery("q", events...) // a break during a catch-up may close it
					archive.Cut()
				}
				for range phaseSize / batchSize {
					<-ticker.C
					for range batchSize {
						events = append(events, makeNote(alice, time.Now().Unix()-int64(len(events)%60), fmt.Sprint(len(events))))
					}
					archive.Add(events[len(events)-batchSize:]...)
				}
			}
			c.expectDelivery("q", events...)
			waitForFeedBarrier(t, lower, archive)
			c.expectDelivery("q", events...)
		})
	}
}

func TestALowerTierResumesOnlyIfTheShieldDoes(t *testing.T) {
	for _, isResumable := range []bool{true, false} {
		t.Run(fmt.Sprint("resumable=", isResumable), func(t *testing.T) {
			archive := mockrelay.Start(t, mockrelay.Options{Resumable: isResumable})
			archive.Add(makeNotes(alice, baseTime, 30)...)
			shield, lower := startTwoTiers(t, archive)
			c := connect(t, lower)
			c.subscribe("q", withLimit(byAuthor(alice), 0))
			waitForFeedBarrier(t, lower, archive)
			missed := makeNote(alice, baseTime-100, "backdated")
			addDuringBreak(t, shield, archive, missed)
			if isClosed := c.waitForDelivery("q", missed); isClosed == isResumable {
				t.Errorf("isClosed = %v with isResumable = %v", isClosed, isResumable)
			}
		})
	}
}

func TestBackdatedEventsInABreakAreDeliveredOrTheSubscriptionIsClosed(t *testing.T) {
	now := time.Now().Unix()
	history := makeNotes(alice, now-10, 40)
	var wraps []*nostr.Event
	for i := range int64(50) {
		wraps = append(wraps, makeGiftWrap(bob, now-i*3456))
	}
	for name, test := range map[string]struct {
		filter         nostr.Filter
		stored, missed []*nostr.Event
	}{
		"limit 10":    {withLimit(byAuthor(alice), 10), history[:10], makeDenseNotes(now-55, 800)},
		"gift wraps":  {fixture.Filter(`{"kinds":[1059],"limit":0}`), nil, wraps},
		"old history": {withLimit(byAuthor(alice), 0), nil, []*nostr.Event{makeNote(alice, now+5, "new")}},
	} {
		t.Run(name, func(t *testing.T) {
			archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, history...)
			c.subscribe("q", test.filter)
			addDuringBreak(t, node, archive, test.missed...)
			c.waitForDelivery("q", slices.Concat(test.stored, test.missed)...)
		})
	}
}

func TestASubscriptionOpenedDuringABreakHasNoSilentGap(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	c.subscribe("limited", withLimit(byAuthor(alice), 2))
	c.subscribe("unlimited", byAuthor(alice))
	missed := makeNotes(alice, baseTime, 5)
	archive.Add(missed...)
	archive.Restore()
	c.waitForDelivery("limited", missed...)
	c.expectDelivery("unlimited", missed...)
}

func TestASubscriptionOpenedDuringABreakSurvivesTheNextOne(t *testing.T) {
	history := makeNotes(alice, baseTime, 5)
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, history...)
	c.query(byAuthor(alice)) // the history is cached before the subscription opens
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	c.subscribe("s", byAuthor(alice))
	history = append(history, makeNote(alice, baseTime+1, "missed"))
	archive.Add(history[5])
	archive.Restore()
	c.expectDelivery("s", history...)
	harness.WaitForFeeds(t, node, true)
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	// With the cache purged, only the subscription's own state can show that the backdated event is new.
	fixture.Must(node.Purge(edge.Purge{Authors: []nostr.PubKey{alice.PubKey()}}))
	backdated := makeNote(alice, baseTime-100, "backdated")
	archive.Add(backdated)
	archive.Restore()
	c.expectDelivery("s", append(history, backdated)...)
}

func TestProvableSubscriptionsSurviveABreak(t *testing.T) {
	now := time.Now().Unix()
	history, profile := makeNotes(alice, baseTime, 30), fixture.Event(bob, 0, baseTime, "{}")
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, append(history, profile)...)
	backdated, update := makeNote(alice, baseTime-3*86400, "backdated"), fixture.Event(bob, 0, baseTime+1, "{}")
	reaction, ephemeral := fixture.Event(bob, 7, now+60, "+"), fixture.Event(bob, 24133, now, "")
	c.subscribe("uncut", byAuthor(alice))
	c.subscribe("covered", withLimit(byAuthor(alice), 10))
	c.subscribe("id", nostr.ByIDs(backdated.ID))
	c.subscribe("profile", fixture.Filter(`{"kinds":[0],"authors":["%s"],"limit":1}`, bob.PubKey()))
	c.subscribe("no history", fixture.Filter(`{"kinds":[7],"limit":0}`))
	c.subscribe("ephemeral", fixture.Filter(`{"kinds":[24133],"limit":0}`))
	addDuringBreak(t, node, archive, backdated, update, reaction, fixture.Event(bob, 24133, now-1, ""))
	c.expectDelivery("uncut", append(history, backdated)...)
	c.expectDelivery("covered", append(history[:10:10], backdated)...)
	c.expectDelivery("id", backdated)
	c.expectDelivery("profile", profile, update)
	c.expectDelivery("no history", reaction)
	archive.Add(ephemeral)
	c.expectDelivery("ephemeral", ephemeral)
}

func TestAnEventSkippedByTheFeedAndCachedByAQueryIsNoSilentGap(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Feed: mockrelay.FeedDead})
	c.subscribe("q", withLimit(byAuthor(alice), 0))
	skipped := makeNote(alice, time.Now().Unix()-5, "skipped")
	archive.Add(skipped)
	c.query(nostr.ByIDs(skipped.ID))
	addDuringBreak(t, node, archive)
	c.waitForDelivery("q", skipped)
}

func TestAnOversizedEventClosesOnlyMatchingSubscriptions(t *testing.T) {
	for name, feed := range map[string]mockrelay.FeedMode{"feed": mockrelay.FeedLive, "dedicated connection": mockrelay.FeedRefused} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			archive := mockrelay.Start(t, mockrelay.Options{Feed: feed})
			node := startNode(t, withArchives(edge.Config{Limits: edge.Limits{MaxMessage: 64 << 10, NoRateLimit: true}}, archive))
			c := connect(t, node)
			c.subscribe("matching", withLimit(byAuthor(alice), 0))
			c.subscribe("other", byAuthor(bob))
			time.Sleep(time.Second / 2) // lets the catch-up that follows start-up run first
			oversized, later := makeNote(alice, baseTime, strings.Repeat("x", 100<<10)), makeNote(bob, baseTime, "later")
			archive.Add(oversized)
			c.waitForDelivery("matching", oversized)
			archive.Add(later)
			c.expectDelivery("other", later)
		})
	}
}

func TestALateCopyFromADedicatedConnectionIsNotDeliveredAgain(t *testing.T) {
	first, second := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedRefused})
	c := connect(t, startNode(t, withArchives(edge.Config{}, first, second)))
	c.subscribe("q", byAuthor(alice))
	events := makeDenseNotes(baseTime, 2201)
	first.Add(events[:2200]...)
	c.expectDelivery("q", events[:2200]...)
	second.Add(events[0], events[2200])
	c.waitForEvent("q", events[2200])
	c.expectDelivery("q", events...)
}
