package edge_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/workload"
)

// runInBothRoles runs a test on a standalone node and on an edge.
func runInBothRoles(t *testing.T, test func(*testing.T, *edge.Node)) {
	t.Run("standalone", func(t *testing.T) { test(t, startNode(t, edge.Config{DataDir: t.TempDir()})) })
	t.Run("edge", func(t *testing.T) {
		test(t, startEdge(t, edge.Config{}, mockrelay.Start(t, mockrelay.Options{FeedDelay: 2 * time.Millisecond})))
	})
}

func TestAWriterReadsItsOwnWriteWithoutWaitingForTheOK(t *testing.T) {
	runInBothRoles(t, func(t *testing.T, node *edge.Node) {
		c := connect(t, node)
		c.query(byAuthor(alice))
		events := makeNotes(alice, baseTime, 20)
		setWatchedPeers(node, fakeCluster{})
		for _, e := range events {
			c.Publish(e, func(nostr.Verdict) {})
		}
		answer := c.query(byAuthor(alice))
		if node.Status().Role == "edge" && hasVisibilityTimedOut(node) {
			fixture.WaitUntil(t, "the late echoes are cached", func() bool {
				answer = c.query(byAuthor(alice))
				return len(answer.Events) == len(events)
			})
		}
		if expectEvents(t, answer.Events, events...); !answer.Complete() || answer.Cache != edge.Hit {
			t.Errorf("a %v with hints %v, expected a complete hit", answer.Cache, answer.Hints.Words())
		}
	})
}

func TestAForgeryDoesNotBlockTheGenuineEvent(t *testing.T) {
	runInBothRoles(t, func(t *testing.T, node *edge.Node) {
		c := connect(t, node)
		draft := nostr.Draft{Kind: 1, CreatedAt: baseTime}
		forged, genuine := draft.Unsigned(alice.PubKey()), fixture.Sign(alice, draft)
		for _, e := range []*nostr.Event{forged, genuine, forged} {
			if v := c.publish(e); v.Accepted != (e == genuine) {
				t.Errorf("verdict %+v", v)
			}
		}
		if v := c.publish(genuine); !v.Accepted || v.Prefix() != nostr.PrefixDuplicate {
			t.Errorf("the second time: %+v", v)
		}
		if got := c.query(nostr.ByIDs(genuine.ID)).Events; len(got) != 1 || !got[0].Verify() {
			t.Errorf("served %v", got)
		}
	})
}

func TestWritesThatNoRelayShouldAcceptAreRefusedByCause(t *testing.T) {
	now := time.Now().Unix()
	runInBothRoles(t, func(t *testing.T, node *edge.Node) {
		for cause, e := range map[string]*nostr.Event{
			"max-future": makeNote(alice, now+3600, ""),
			"expired":    makeNote(alice, baseTime, "", []string{"expiration", fmt.Sprint(now - 1)}),
			"protected":  makeNote(alice, baseTime, "", []string{"-"}),
			"AUTH":       fixture.Sign(alice, nostr.AuthDraft("ws://relay", "challenge", now)),
		} {
			if v := connect(t, node).publish(e); v.Accepted || !strings.Contains(v.Message, cause) {
				t.Errorf("%s: %+v", cause, v)
			}
		}
	})
}

func TestNoEventIsLostOrDuplicatedBetweenReplayAndLive(t *testing.T) {
	keys := workload.NewKeys(1, 1)
	var events []*nostr.Event
	for i := range 300 {
		events = append(events, nostr.Draft{Kind: 1, CreatedAt: baseTime + int64(i*7%50), Content: fmt.Sprint(i)}.Unsigned(keys.PubKey(0)))
	}
	events = keys.Sign(events)
	runInBothRoles(t, func(t *testing.T, node *edge.Node) {
		writer, reader := connect(t, node), connect(t, node)
		var written sync.WaitGroup
		var subs []string
		for i, e := range events {
			written.Add(1)
			writer.Publish(e, func(nostr.Verdict) { written.Done() })
			if i%5 == 0 {
				subs = append(subs, fmt.Sprint(i))
				reader.subscribe(subs[len(subs)-1], fixture.Filter(`{"kinds":[1]}`), fixture.Filter(`{"authors":["%s"]}`, keys.PubKey(0)))
			}
		}
		written.Wait()
		last := makeNote(alice, baseTime, "last")
		writer.mustPublish(last)
		for _, sub := range subs {
			reader.waitForEvent(sub, last)
			reader.waitUntil("every event has arrived", func() bool { return len(reader.events[sub]) >= len(events)+1 })
			got := fixture.IDs(reader.getReceived(sub))
			if total, distinct := len(got), len(nostr.ByIDs(got...).IDs); total != len(events)+1 || distinct != total {
				t.Fatalf("subscription %s got %d events, %d of them distinct, expected %d", sub, total, distinct, len(events)+1)
			}
		}
	})
}

func TestAnEphemeralEventReachesSubscribersAndIsNotStored(t *testing.T) {
	runInBothRoles(t, func(t *testing.T, node *edge.Node) {
		c, e := connect(t, node), fixture.Event(alice, 20001, baseTime, "")
		c.subscribe("q", fixture.Filter(`{"kinds":[20001]}`))
		c.mustPublish(e)
		c.waitForEvent("q", e)
		expectEvents(t, c.query(nostr.ByIDs(e.ID)).Events)
	})
}

func TestAnArchivesRefusalReachesTheWriterAndTheEventIsNotServed(t *testing.T) {
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{RefuseWrites: "ERROR: blocked: pay first"})
	e := makeNote(alice, baseTime, "a")
	if v := c.publish(e); v != (nostr.Verdict{Message: "blocked: pay first"}) {
		t.Errorf("verdict %+v", v)
	}
	c.expectQuery(nostr.ByIDs(e.ID), edge.Miss)
}

func TestAWriteThatTheArchiveShowsToNobodyIsNotCached(t *testing.T) {
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hidden: func(*nostr.Event) bool { return true }})
	e := makeNote(alice, baseTime, "shadow-banned")
	c.mustPublish(e)
	c.expectQuery(nostr.ByIDs(e.ID), edge.Miss)
}

func TestWithEveryArchiveDownAWriteIsRefusedWithoutNamingThem(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	if v := c.publish(makeNote(alice, baseTime, "a")); v.Accepted || v.Prefix() != nostr.PrefixError || strings.Contains(v.Message, archive.Addr()) {
		t.Errorf("verdict %+v", v)
	}
}

func TestAFullStandaloneNodeRefusesAndKeepsItsEvents(t *testing.T) {
	c := connect(t, startNode(t, edge.Config{CacheSize: 256 << 10}))
	stored := 0
	for c.publish(makeNote(alice, baseTime+int64(stored), strings.Repeat("x", 10_000))).Accepted {
		stored++
	}
	if v := c.publish(makeNote(bob, baseTime, strings.Repeat("x", 10_000))); !strings.Contains(v.Message, "cache-size") {
		t.Errorf("verdict %+v", v)
	}
	if got := len(c.query(byAuthor(alice)).Events); got != stored || stored == 0 {
		t.Errorf("%d of %d events are served", got, stored)
	}
}

func TestAFeedResumesFromItsCursorAcrossARestart(t *testing.T) {
	cfg := edge.Config{DataDir: t.TempDir()}
	node := startNode(t, cfg)
	follower := connect(t, node)
	if err := follower.Follow("feed", ""); err != nil {
		t.Fatal(err)
	}
	seen, missed := makeNote(alice, baseTime, "seen"), makeNote(alice, baseTime-3600, "missed")
	follower.mustPublish(seen)
	follower.Unsubscribe("feed")
	follower.mustPublish(missed, fixture.Event(alice, 4, baseTime, "private"))
	if err := node.Close(); err != nil {
		t.Fatal(err)
	}

	returned := connect(t, startNode(t, cfg))
	for cursor, expected := range map[string][]*nostr.Event{follower.cursor: {missed}, "another-store.1": nil} {
		if err := returned.Follow(cursor, cursor); err != nil {
			t.Fatal(err)
		}
		expectEvents(t, returned.getReceived(cursor), expected...)
		if resumed := returned.ends[cursor].Hints.Has(nostr.Resumed); resumed != (expected != nil) {
			t.Errorf("from %q: resumed is %v", cursor, resumed)
		}
	}
}

func TestARequestToVanishFollowsAReloadedPublicURL(t *testing.T) {
	const renamed = "wss://renamed.example"
	node := startNode(t, edge.Config{})
	c := connect(t, node)
	c.mustPublish(makeNote(alice, baseTime, "a"), makeNote(bob, baseTime, "b"), fixture.Event(alice, 62, baseTime, "", []string{"relay", renamed}))
	if err := node.Reload(edge.Config{PublicURL: renamed}); err != nil {
		t.Fatal(err)
	}
	c.mustPublish(fixture.Event(bob, 62, baseTime, "", []string{"relay", renamed}))
	c.expectQuery(fixture.Filter(`{"kinds":[1]}`), edge.Hit)
}
