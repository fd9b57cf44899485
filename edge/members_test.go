package edge_test

import (
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

func TestAMembersOnlyArchiveIsCachedForItsMembersAlone(t *testing.T) {
	e := makeNote(carol, baseTime, "for members")
	options := mockrelay.Options{Members: []nostr.PubKey{edgeKey.PubKey(), alice.PubKey()}, AuthURLs: []string{edge.DefaultPublicURL}}
	archive, node, member := startArchiveEdgeAndClient(t, edge.Config{ArchiveKey: edgeKey}, options, e)
	member.authenticateAs(alice)
	expectEvents(t, member.query(byAuthor(carol)).Events, e)
	archive.ResetCounters()
	member.expectQuery(byAuthor(carol), edge.Hit, e)
	if fetches := archive.Counters().Fetches; len(fetches) > 0 {
		t.Errorf("a member's repeated query asked for %v", fetches[0].Filters)
	}

	anonymous, nonMember := connect(t, node), connect(t, node)
	nonMember.authenticateAs(bob)
	for prefix, c := range map[nostr.Prefix]*client{nostr.PrefixAuthRequired: anonymous, nostr.PrefixRestricted: nonMember} {
		if _, refusal := c.request("q", byAuthor(carol)); refusal.Prefix != prefix {
			t.Errorf("read: %q, expected %s", refusal, prefix)
		}
		if v := c.publish(makeNote(bob, baseTime, "uninvited")); v.Prefix() != prefix {
			t.Errorf("write: %+v, expected %s", v, prefix)
		}
		if peeked, _ := c.Peek([]nostr.Filter{byAuthor(carol)}); len(peeked.Events) > 0 {
			t.Error("Peek shows the cache")
		}
	}
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	expectEvents(t, connect(t, node).query(byAuthor(carol)).Events)
}

func TestARevokedMemberLosesTheCacheWithinMaxAge(t *testing.T) {
	options := mockrelay.Options{Members: []nostr.PubKey{edgeKey.PubKey(), alice.PubKey()}, AuthURLs: []string{edge.DefaultPublicURL}}
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{ArchiveKey: edgeKey, MaxAge: 2 * time.Second}, options, makeNote(carol, baseTime, "for members"))
	c.authenticateAs(alice)
	c.subscribe("open", byAuthor(carol))
	archive.Set(func(o *mockrelay.Options) { o.Members = o.Members[:1] })
	c.waitUntil("the subscription is closed", func() bool { return c.refusals["open"].Prefix == nostr.PrefixRestricted })
	if _, refusal := c.request("q", byAuthor(carol)); refusal.Prefix != nostr.PrefixRestricted {
		t.Errorf("refusal %q", refusal)
	}
}

func TestReadingEventsAddressedToOneselfGrantsNoCacheAccess(t *testing.T) {
	// This archive shows everyone what is addressed to them, and the edge's key is no exception.
	forEdge := makeNote(carol, baseTime, "not for bob", []string{"p", edgeKey.PubKey().String()})
	forBoth := makeNote(carol, baseTime+1, "for the edge and bob", []string{"p", edgeKey.PubKey().String()}, []string{"p", bob.PubKey().String()})
	options := mockrelay.Options{PrivateKinds: nostr.KindSet{All: true}, AuthURLs: []string{edge.DefaultPublicURL}}
	for _, before := range [][]*nostr.Event{{forBoth, forEdge}, {forBoth}} {
		archive, _, c := startArchiveEdgeAndClient(t, edge.Config{ArchiveKey: edgeKey}, options, before...)
		c.authenticateAs(bob)
		archive.Add(forEdge)
		expectEvents(t, c.query(byAuthor(carol)).Events, forBoth)
	}
}

func TestAMemberRemovedByAReloadLosesItsSubscriptions(t *testing.T) {
	node := startNode(t, edge.Config{Members: []nostr.PubKey{alice.PubKey()}})
	c := connect(t, node)
	if v := c.publish(makeNote(alice, baseTime, "")); v.Prefix() != nostr.PrefixAuthRequired {
		t.Errorf("before AUTH: %+v", v)
	}
	c.authenticateAs(alice)
	c.subscribe("open", nostr.All())
	if err := node.Reload(edge.Config{Members: []nostr.PubKey{}}); err != nil {
		t.Fatal(err)
	}
	c.waitUntil("the subscription is closed", func() bool { return c.refusals["open"].Prefix == nostr.PrefixRestricted })
}

func TestASoleAuthorIsAdmittedWhereUnknownKeysAreRefused(t *testing.T) {
	e := makeNote(alice, baseTime, "mine")
	options := mockrelay.Options{Members: []nostr.PubKey{edgeKey.PubKey(), alice.PubKey()}, AuthURLs: []string{edge.DefaultPublicURL}}
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{ArchiveKey: edgeKey}, options, e)
	c.authenticateAs(alice)
	c.query(byAuthor(alice))
	c.expectQuery(byAuthor(alice), edge.Hit, e)
}

func TestAFormerMemberMayPublishOnlyAVanishRequest(t *testing.T) {
	node := startNode(t, edge.Config{Members: []nostr.PubKey{bob.PubKey()}})
	member := connect(t, node)
	member.authenticateAs(bob)
	member.mustPublish(makeNote(bob, baseTime, "hi"))
	if err := node.Reload(edge.Config{Members: []nostr.PubKey{}}); err != nil {
		t.Fatal(err)
	}
	c, allRelaysTag := connect(t, node), []string{"relay", "ALL_RELAYS"}
	expectRefused := func(description string, e *nostr.Event) {
		if v := c.publish(e); v.Prefix() != nostr.PrefixAuthRequired {
			t.Errorf("%s: %+v", description, v)
		}
	}
	expectRefused("for another relay", fixture.Event(bob, 62, baseTime, "", []string{"relay", "wss://elsewhere.example"}))
	expectRefused("large", fixture.Event(bob, 62, baseTime, strings.Repeat("x", 100_000), allRelaysTag))
	expectRefused("forged", nostr.Draft{Kind: 62, CreatedAt: baseTime, Tags: [][]string{allRelaysTag}}.Unsigned(bob.PubKey()))
	c.mustPublish(fixture.Event(bob, 62, baseTime, "", allRelaysTag))
	expectRefused("again", fixture.Event(bob, 62, baseTime+1, "", allRelaysTag))
}
