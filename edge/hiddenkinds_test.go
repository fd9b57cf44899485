package edge_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

const kindWallet = 17375

var restrictedWalletOptions = mockrelay.Options{
	PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4, nostr.KindGiftWrap, kindWallet}},
	AuthURLs:     []string{edge.DefaultPublicURL},
}

func TestAKindThatOnlyTheArchiveRestrictsReachesItsOwnerAlone(t *testing.T) {
	t.Parallel()
	for name, filterFormat := range map[string]string{
		"by kind":           `{"authors":["%s"],"kinds":[17375]}`,
		"among others":      `{"authors":["%s"],"kinds":[1,17375]}`,
		"with no kind":      `{"authors":["%s"]}`,
		"of any author":     `{"kinds":[1,17375]}%.0s`,
		"with no condition": `{}%.0s`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			archive := mockrelay.Start(t, restrictedWalletOptions)
			public := makeNote(alice, baseTime, "public")
			archive.Add(public, fixture.Event(alice, kindWallet, baseTime+1, "wallet"))
			node := startEdge(t, edge.Config{}, archive)
			anonymous, owner, f := connect(t, node), connect(t, node), fixture.Filter(filterFormat, alice.PubKey())
			anonymous.expectAnswer(fixture.Filter(`{"authors":["%s"]}`, alice.PubKey()), public)
			anonymous.expectAnswer(fixture.Filter(`{"authors":["%s"],"kinds":[1,17375]}`, alice.PubKey()), public)
			owner.authenticateAs(alice)
			owner.expectAnswer(f, archive.Matching(f, alice.PubKey())...)
			if _, refusal := anonymous.request("q", fixture.Filter(`{"authors":["%s"],"kinds":[17375]}`, alice.PubKey())); refusal.Prefix != nostr.PrefixAuthRequired {
				t.Errorf("an anonymous request for the kind got %q, expected auth-required", refusal)
			}
			owner.expectAnswer(f, archive.Matching(f, alice.PubKey())...)
			anonymous.expectAnswer(fixture.Filter(`{"authors":["%s"]}`, alice.PubKey()), public)
		})
	}
}

func TestARestrictedKindLeakedToTheFeedIsNotCached(t *testing.T) {
	t.Parallel()
	options := restrictedWalletOptions
	options.ZeroLimitSkipsPolicy = true
	archive := mockrelay.Start(t, options)
	archive.Add(makeNote(bob, baseTime, "another event"))
	node := startEdge(t, edge.Config{}, archive)
	c, byAlice := connect(t, node), fixture.Filter(`{"authors":["%s"]}`, alice.PubKey())
	c.expectAnswer(byAlice)
	c.subscribe("live", byAlice)
	wallet, reaction := fixture.Event(alice, kindWallet, baseTime, "wallet"), fixture.Event(alice, 7, baseTime, "+")
	archive.Add(wallet, reaction)
	c.waitForEvent("live", reaction)
	c.expectAnswer(byAlice, reaction)
	c.expectAnswer(nostr.ByIDs(wallet.ID))
}

func TestAnOpenFeedDoesNotMakeAMembersOnlyArchivePublic(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{Members: []nostr.PubKey{alice.PubKey()}, ZeroLimitSkipsPolicy: true, AuthURLs: []string{edge.DefaultPublicURL}})
	node := startNode(t, withArchives(edge.Config{}, archive))
	member, anonymous, post := connect(t, node), connect(t, node), makeNote(alice, baseTime, "for members")
	member.authenticateAs(alice)
	member.subscribe("live", fixture.Filter(`{"kinds":[1]}`))
	member.mustPublish(post)
	member.waitForEvent("live", post)
	for _, f := range []nostr.Filter{nostr.ByIDs(post.ID), fixture.Filter(`{"kinds":[1]}`)} {
		if _, refusal := anonymous.request("q", f); refusal.Prefix != nostr.PrefixAuthRequired || len(anonymous.getReceived("q")) > 0 {
			t.Errorf("%v: an anonymous client got %d events and refusal %q", f, len(anonymous.getReceived("q")), refusal)
		}
	}
	if cachedCount := node.Status().Store.Events; cachedCount != 0 {
		t.Errorf("the cache holds %d events", cachedCount)
	}
}

func TestPrivateKindsAreWrittenOnlyToArchivesThatRestrictThem(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]mockrelay.Options{
		"no AUTH":              {},
		"AUTH for other kinds": {PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{9999}}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			open, restricting := mockrelay.Start(t, other), mockrelay.Start(t, restrictedWalletOptions)
			node := startEdge(t, edge.Config{}, open, restricting)
			wrap, wallet, public := makeGiftWrap(alice, baseTime), fixture.Event(alice, kindWallet, baseTime, "wallet"), makeNote(bob, baseTime, "public")
			connect(t, node).mustPublish(wrap, wallet, public)
			fixture.WaitUntil(t, "both archives have the public note", func() bool {
				return len(open.Matching(nostr.ByIDs(public.ID)))+len(restricting.Matching(nostr.ByIDs(public.ID))) == 2
			})
			expectEvents(t, open.Matching(nostr.All()), public)

			c, inbox := connect(t, node), fixture.Filter(`{"kinds":[1059],"#p":["%s"]}`, alice.PubKey())
			if _, refusal := c.request("inbox", inbox); refusal.Prefix != nostr.PrefixAuthRequired {
				t.Fatalf("an anonymous request for DMs got %q, expected auth-required", refusal)
			}
			c.authenticateAs(alice)
			c.expectAnswer(inbox, wrap)
		})
	}
}

func TestAPrivateKindIsNotWrittenWhileAnArchiveHasNeverBeenReached(t *testing.T) {
	t.Parallel()
	open, restricting := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, restrictedWalletOptions)
	restricting.Cut()
	c := connect(t, startNode(t, withArchives(edge.Config{}, open, restricting)))
	c.mustPublish(makeNote(bob, baseTime, "public"))
	if verdict := c.publish(makeGiftWrap(alice, baseTime)); verdict.Prefix() != nostr.PrefixError || open.Counters().Writes != 1 {
		t.Errorf("verdict %+v, and %d writes at the open archive", verdict, open.Counters().Writes)
	}
}

func TestARestrictedKindIsRememberedAcrossARestartWhileItsArchiveIsDown(t *testing.T) {
	t.Parallel()
	open, restricting := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, restrictedWalletOptions)
	cfg := edge.Config{DataDir: t.TempDir()}
	node := startEdge(t, cfg, open, restricting)
	connect(t, node).mustPublish(fixture.Event(alice, kindWallet, baseTime, "first"))
	fixture.WaitUntil(t, "the kind is saved", func() bool {
		return slices.ContainsFunc(node.Catalog().StateKeys("restricted-kinds."), func(key string) bool {
			kinds, _ := node.Catalog().State(key)
			return strings.Contains(kinds, "17375")
		})
	})
	fixture.Check(t, node.Close())
	restricting.Cut()
	verdict := connect(t, startNode(t, withArchives(cfg, open, restricting))).publish(fixture.Event(alice, kindWallet, baseTime+1, "second"))
	if verdict.Accepted || open.Counters().Writes != 0 {
		t.Errorf("verdict %+v, and %d writes at the open archive", verdict, open.Counters().Writes)
	}
}

func TestCountOmitsWhatTheArchiveHides(t *testing.T) {
	t.Parallel()
	options := restrictedWalletOptions
	options.CountsHidden, options.Sync, options.CountAppliesLimit = true, true, true
	archive, wrap := mockrelay.Start(t, options), makeGiftWrap(alice, baseTime)
	archive.Add(wrap)
	archive.Add(makeNotes(carol, baseTime, 12)...)
	c := connect(t, startEdge(t, edge.Config{Limits: edge.Limits{MaxLimit: 10, NoRateLimit: true}}, archive))
	for _, expected := range []struct {
		filter nostr.Filter
		count  int64
	}{
		{fixture.Filter(`{"#p":["%s"]}`, alice.PubKey()), 0},
		{fixture.Filter(`{"#p":["%s"],"kinds":[1,1059]}`, alice.PubKey()), 0},
		{nostr.ByIDs(wrap.ID), 0},
		{fixture.Filter(`{"authors":["%s"]}`, carol.PubKey()), 12},
		{fixture.Filter(`{"kinds":[1],"limit":3}`), 3},
	} {
		if count, _, err := c.Count(t.Context(), []nostr.Filter{expected.filter}); err != nil || count != expected.count {
			t.Errorf("%v: count %d and error %v, expected %d", expected.filter, count, err, expected.count)
		}
	}
}

func TestRelayInfoListsOnlyEndToEndCapabilities(t *testing.T) {
	t.Parallel()
	first := mockrelay.Start(t, mockrelay.Options{Info: nostr.RelayInfo{
		SupportedNIPs: nostr.NIPs{13, 17, 43, 59, 62, 86}, Limitation: nostr.Limitation{MaxMessageLength: 131072},
	}})
	second := mockrelay.Start(t, mockrelay.Options{IgnoreDeletions: true, Info: nostr.RelayInfo{SupportedNIPs: nostr.NIPs{13, 50}}})
	for _, c := range []struct {
		archives []*mockrelay.Relay
		expected nostr.NIPs
	}{
		{[]*mockrelay.Relay{first}, nostr.NIPs{1, 9, 11, 13, 17, 40, 43, 45, 59, 62, 67, 70, 77, 86}},
		{[]*mockrelay.Relay{second, first}, nostr.NIPs{1, 11, 13, 40, 45, 50, 67, 70, 77}},
	} {
		info := startEdge(t, edge.Config{}, c.archives...).Info(true)
		if !slices.Equal(info.SupportedNIPs, c.expected) || info.Limitation.MaxMessageLength != 131072 {
			t.Errorf("NIPs %v and max_message_length %d, expected %v and 131072", info.SupportedNIPs, info.Limitation.MaxMessageLength, c.expected)
		}
	}
}

func TestAReloadSwitchesArchivesEvenIfTheDataDirectoryFails(t *testing.T) {
	t.Parallel()
	before, after := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, mockrelay.Options{})
	oldNote, newNote := makeNote(alice, baseTime, "old archive"), makeNote(alice, baseTime, "new archive")
	before.Add(oldNote)
	after.Add(newNote)
	cfg := withArchives(edge.Config{DataDir: t.TempDir() + "/data", ArchiveTimeout: fixture.Timeout}, before)
	node := fixture.Must(edge.Start(cfg))
	defer func() { _ = node.Close() }() // it cannot write its last events
	c, allNotes := connect(t, node), fixture.Filter(`{"kinds":[1]}`)
	c.expectAnswer(allNotes, oldNote)
	fixture.Check(t, os.RemoveAll(cfg.DataDir))
	fixture.Check(t, os.WriteFile(cfg.DataDir, nil, 0o600))
	fixture.Check(t, node.Reload(withArchives(cfg, after)))
	harness.WaitForFeeds(t, node, true)
	c.expectAnswer(allNotes, newNote)
}
