package edge_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

var (
	edgeKey            = fixture.Key(100)
	privateKindOptions = mockrelay.Options{
		PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4, 1059, 21059}}, AuthURLs: []string{edge.DefaultPublicURL}, Hints: true,
	}
)

func makeGiftWrap(recipient *nostr.SecretKey, createdAt int64) *nostr.Event {
	return fixture.Event(fixture.Key(99), 1059, createdAt, "sealed", []string{"p", recipient.PubKey().String()})
}

func TestPrivateKindsReachOnlyTheirRecipient(t *testing.T) {
	for name, node := range map[string]*edge.Node{
		"standalone": startNode(t, edge.Config{}),
		"edge":       startEdge(t, edge.Config{}, mockrelay.Start(t, privateKindOptions)),
	} {
		t.Run(name, func(t *testing.T) {
			stored, live := makeGiftWrap(bob, baseTime), makeGiftWrap(bob, baseTime+1)
			mention := makeNote(alice, baseTime-1, "hi", []string{"p", bob.PubKey().String()})
			recipient, other, anonymous := connect(t, node), connect(t, node), connect(t, node)
			anonymous.mustPublish(stored, mention)
			recipient.authenticateAs(bob)
			other.authenticateAs(carol)
			byKind, byTag := fixture.Filter(`{"kinds":[1059]}`), fixture.Filter(`{"#p":["%s"]}`, bob.PubKey())

			expectEvents(t, recipient.query(byKind).Events, stored)
			expectEvents(t, recipient.query(nostr.ByIDs(stored.ID)).Events, stored)
			expectEvents(t, recipient.query(byTag).Events, stored, mention)
			if !recipient.query(byTag).Private {
				t.Error("a private answer is not marked so")
			}
			if _, refusal := anonymous.request("q", byKind); refusal.Prefix != nostr.PrefixAuthRequired {
				t.Errorf("refusal %q", refusal)
			}
			for _, c := range []*client{recipient, other, anonymous} {
				c.subscribe("live", byTag)
			}
			last := makeNote(alice, baseTime+2, "last", []string{"p", bob.PubKey().String()})
			anonymous.mustPublish(live, last)
			recipient.waitForEvent("live", live)
			for _, c := range []*client{other, anonymous} {
				c.waitForEvent("live", last)
				expectEvents(t, c.getReceived("live"), mention, last)
				expectEvents(t, c.query(nostr.ByIDs(stored.ID, live.ID)).Events)
				if count, _, _ := c.Count(context.Background(), []nostr.Filter{byTag}); count != 2 {
					t.Errorf("counted %d, expected the 2 public ones", count)
				}
			}
		})
	}
}

func TestAPrivateEventLeakedToTheFeedIsNotAdmitted(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions)
	c.subscribe("all", nostr.All())
	feed, fetchCount := archive.Counters().Feeds[0], len(archive.Counters().Fetches)
	for _, e := range []*nostr.Event{makeGiftWrap(bob, baseTime), fixture.Event(alice, 21059, baseTime, "")} {
		archive.Add(e)
		archive.Reply(feed, nostr.AppendEvent(nil, feed.Sub, e))
	}
	fixture.WaitUntil(t, "the edge has fetched the event by id", func() bool { return len(archive.Counters().Fetches) > fetchCount })
	waitForFeedBarrier(t, node, archive)
	for _, e := range append(c.getReceived("all"), c.query(nostr.All()).Events...) {
		if e.Kind != 29999 {
			t.Errorf("leaked %s", e.JSON)
		}
	}
}

func TestPrivateKindsAreCachedWhereTheArchiveShowsThemToAll(t *testing.T) {
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	f, e := fixture.Filter(`{"kinds":[1059]}`), makeGiftWrap(bob, baseTime)
	c.subscribe("q", f)
	archive.Add(e)
	c.waitForEvent("q", e)
	c.expectQuery(f, edge.Hit, e)
}

func TestDedicatedConnectionsOpenOnDemandAndCloseWithEitherSide(t *testing.T) {
	e := makeNote(alice, baseTime, "public")
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions, e)
	const shared = 2 // the feed's, and one for reads
	c.expectQuery(byAuthor(alice), edge.Miss, e)
	if n := archive.Counters().Connections; n != shared {
		t.Errorf("a public query opened %d connections", n-shared)
	}
	c.authenticateAs(bob)
	c.expectQuery(byAuthor(alice), edge.Hit, e)
	c.Close()
	fixture.WaitUntil(t, "the dedicated connection closes", func() bool { return archive.Counters().Connections == shared })

	c = connect(t, node)
	c.authenticateAs(bob)
	archive.Cut()
	c.waitUntil("the client is disconnected", func() bool { return c.disconnected != "" })
}

func TestAuthWithTheWrongChallengeRelayOrTimeIsRefused(t *testing.T) {
	now := time.Now().Unix()
	for role, node := range map[string]*edge.Node{
		"standalone": startNode(t, edge.Config{}),
		"edge":       startEdge(t, edge.Config{}, mockrelay.Start(t, privateKindOptions)),
	} {
		c := connect(t, node)
		_, _ = c.request("q", fixture.Filter(`{"kinds":[4]}`))
		c.waitUntil("a challenge arrives", func() bool { return c.challenge != "" })
		for cause, draft := range map[string]nostr.Draft{
			"challenge":  nostr.AuthDraft(edge.DefaultPublicURL, "another", now),
			"relay":      nostr.AuthDraft("wss://elsewhere.example", c.challenge, now),
			"created_at": nostr.AuthDraft(edge.DefaultPublicURL, c.challenge, now-3600),
		} {
			if v := c.Authenticate(context.Background(), fixture.Sign(bob, draft)); v.Accepted || !strings.Contains(v.Message, cause) {
				t.Errorf("%s, wrong %s: %+v", role, cause, v)
			}
		}
	}
}

func TestAProtectedEventIsAcceptedOnlyFromItsAuthor(t *testing.T) {
	for role, node := range map[string]*edge.Node{
		"standalone": startNode(t, edge.Config{}),
		"edge":       startEdge(t, edge.Config{}, mockrelay.Start(t, privateKindOptions)),
	} {
		c, e := connect(t, node), makeNote(alice, baseTime, "mine", []string{"-"})
		if v := c.publish(e); v.Prefix() != nostr.PrefixAuthRequired {
			t.Errorf("%s, from an anonymous client: %+v", role, v)
		}
		c.waitUntil("the refusal comes with a challenge", func() bool { return c.challenge != "" })
		c.authenticateAs(bob)
		if c.publish(e).Accepted {
			t.Errorf("%s: accepted from a client other than the author", role)
		}
		c.authenticateAs(alice)
		c.mustPublish(e)
	}
}

func TestTheClientsAddressIsForwardedWithItsWrites(t *testing.T) {
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{ForwardClientIP: "X-Real-IP"}, mockrelay.Options{})
	archive.ResetCounters()
	c.mustPublish(makeNote(alice, baseTime, "a"))
	if headers := archive.Counters().Headers; len(headers) != 1 || headers[0].Get("X-Real-IP") != "127.0.0.1" {
		t.Errorf("handshakes: %v", headers)
	}
}

func TestARefusedFilterDoesNotCloseTheOthersInItsRequest(t *testing.T) {
	runInBothRolesWithAuth(t, func(t *testing.T, node *edge.Node) {
		c, e := connect(t, node), makeNote(alice, baseTime, "public")
		wrap := makeGiftWrap(bob, baseTime-1)
		c.mustPublish(e, wrap)
		c.subscribe("two filters", byAuthor(alice), fixture.Filter(`{"kinds":[1059]}`))
		c.subscribe("one filter", fixture.Filter(`{"kinds":[1,1059]}`))
		expectEvents(t, c.getReceived("two filters"), e)
		expectEvents(t, c.getReceived("one filter"), e)
		c.waitUntil("a challenge arrives", func() bool { return c.challenge != "" })
		c.authenticateAs(bob)
		expectEvents(t, c.query(fixture.Filter(`{"kinds":[1,1059]}`)).Events, e, wrap)
	})
}

func runInBothRolesWithAuth(t *testing.T, test func(*testing.T, *edge.Node)) {
	t.Run("standalone", func(t *testing.T) { test(t, startNode(t, edge.Config{})) })
	t.Run("edge", func(t *testing.T) {
		test(t, startEdge(t, edge.Config{}, mockrelay.Start(t, privateKindOptions)))
	})
}

func TestThePublicKindsOfAMixedFilterComeFromTheCache(t *testing.T) {
	events, f := makeNotes(alice, baseTime, 5), fixture.Filter(`{"kinds":[1,4]}`)
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions, events...)
	c.query(f)
	c.authenticateAs(bob)
	archive.ResetCounters()
	if expectEvents(t, c.query(f).Events, events...); archive.Counters().EventsSent > 0 {
		t.Error("the archive sent public events again")
	}
}

func TestListenersStayWithinTheArchivesLimits(t *testing.T) {
	options := privateKindOptions
	options.MaxSubscriptions, options.Info.Limitation.MaxSubscriptions, options.MaxFrame = 20, 20, 128<<10
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, options)
	c.authenticateAs(bob)
	wrap := makeGiftWrap(bob, baseTime)
	wide := fixture.Filter(`{"kinds":[1059],"authors":["%s"]}`, wrap.PubKey)
	for i := range 2500 {
		wide.Authors = append(wide.Authors, nostr.PubKey{byte(i), byte(i >> 8)})
	}
	wide.Normalize()
	filters := []nostr.Filter{wide}
	for i := range 30 {
		filters = append(filters, fixture.Filter(`{"#e":["%064x"]}`, i))
	}
	if end := c.subscribe("q", filters...); !end.Complete() {
		t.Errorf("hints %v", end.Hints.Words())
	}
	archive.Add(wrap)
	c.waitForEvent("q", wrap)
}

func TestAnArchiveThatStartsRequiringAuthEmptiesTheCache(t *testing.T) {
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions, makeNote(alice, baseTime, "now for members"))
	c.query(byAuthor(alice))
	archive.Set(func(o *mockrelay.Options) { o.Members = []nostr.PubKey{alice.PubKey()} })
	archive.Cut()
	archive.Restore()
	fixture.WaitUntil(t, "the cache is empty", func() bool { return node.Status().Store.Events == 0 })
}

func TestARepostMayNotEmbedAProtectedEvent(t *testing.T) {
	c := connect(t, startNode(t, edge.Config{}))
	c.mustPublish(fixture.Event(bob, 6, baseTime, makeNote(alice, baseTime, `not "-" protected`).JSON))
	if v := c.publish(fixture.Event(bob, 6, baseTime, makeNote(alice, baseTime, "mine", []string{"-"}).JSON)); v.Prefix() != nostr.PrefixBlocked {
		t.Errorf("verdict %+v", v)
	}
}

func TestAtAnArchiveOfGroupsEverythingIsReadAsTheClient(t *testing.T) {
	options := privateKindOptions
	options.Info.SupportedNIPs, options.PrivateKinds = nostr.NIPs{29}, nostr.KindSet{Kinds: []nostr.Kind{9, 1059}}
	archive := mockrelay.Start(t, options)
	chat := fixture.Event(alice, 9, baseTime, "for the group", []string{"p", bob.PubKey().String()})
	archive.Add(chat)
	node := startNode(t, withArchives(edge.Config{}, archive))
	member, f := connect(t, node), fixture.Filter(`{"kinds":[1,9]}`)
	member.authenticateAs(bob)
	member.expectQuery(f, edge.Bypass, chat)
	member.expectQuery(nostr.ByIDs(chat.ID), edge.Bypass, chat)
	connect(t, node).expectQuery(f, edge.Bypass)
	if cachedCount := node.Status().Store.Events; cachedCount != 0 || len(archive.Counters().Feeds) != 0 {
		t.Errorf("the edge holds %d events and opened %d feeds", cachedCount, len(archive.Counters().Feeds))
	}
}

func TestAuthBackfillsAnOpenSubscriptionOnlyUpToItsLimit(t *testing.T) {
	wraps := []*nostr.Event{makeGiftWrap(bob, baseTime), makeGiftWrap(bob, baseTime-1), makeGiftWrap(bob, baseTime-2)}
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{}, privateKindOptions, wraps...)
	c.subscribe("q", fixture.Filter(`{"#p":["%s"],"limit":2}`, bob.PubKey()))
	c.authenticateAs(bob)
	c.waitForEvent("q", wraps[0])
	expectEvents(t, c.getReceived("q"), wraps[:2]...)
}

func TestABurstOfPrivateEventsIsDeliveredCompletely(t *testing.T) {
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 32 << 20}, mockrelay.Options{})
	c.subscribe("wraps", fixture.Filter(`{"kinds":[1059]}`))
	c.subscribe("after", fixture.Filter(`{"kinds":[1]}`))
	confirm := make(chan struct{})
	archive.OnRequest(func(mockrelay.Request) { <-confirm }, nil)
	const wraps = 20 // more than one page may hold
	for i := range int64(wraps) {
		archive.Add(fixture.Event(alice, nostr.KindGiftWrap, baseTime+i, strings.Repeat("x", 1<<20-1000)))
	}
	last := makeNote(bob, baseTime, "after them")
	archive.Add(last)
	c.waitForEvent("after", last)
	close(confirm)
	c.waitUntil("all gift wraps have arrived", func() bool { return len(c.events["wraps"]) == wraps })
}

func TestAPrivateEventIsConfirmedWithRetriesOrItsSubscriptionsAreClosed(t *testing.T) {
	var transientRefusals atomic.Int64
	lost, late := makeGiftWrap(bob, baseTime), makeGiftWrap(bob, baseTime-1)
	refuse := func(r mockrelay.Request) string {
		switch {
		case r.Feed:
		case slices.Contains(r.Filters[0].IDs, lost.ID):
			return "blocked: not this one"
		case slices.Contains(r.Filters[0].IDs, late.ID) && transientRefusals.Add(1) <= 2:
			return "error: not now"
		}
		return ""
	}
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Refuse: refuse})
	makeInboxFilter := func(recipient *nostr.SecretKey) nostr.Filter {
		return fixture.Filter(`{"kinds":[1059],"#p":["%s"],"limit":0}`, recipient.PubKey())
	}
	c.subscribe("bob", makeInboxFilter(bob))
	c.subscribe("carol", makeInboxFilter(carol))
	archive.Add(late)
	c.waitForEvent("bob", late)

	all := fixture.Filter(`{"kinds":[1059]}`)
	c.expectQuery(all, edge.Miss, late)
	archive.Add(lost)
	c.waitUntil("the recipient's subscription is closed", func() bool { return strings.Contains(c.refusals["bob"].Detail, "missed") })
	c.expectQuery(all, edge.Miss, lost, late)
	c.waitUntil("no other subscription is closed", func() bool { return len(c.refusals) == 1 })
}
