package edge_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/workload"
)

func TestPagingFindsWhatASilentCapOrHiddenEventsOmit(t *testing.T) {
	events := workload.NewKeys(1, 1).Sign(func() (drafts []*nostr.Event) {
		for i := range 560 {
			drafts = append(drafts, nostr.Draft{Kind: 1, CreatedAt: baseTime - int64(i)}.Unsigned(workload.NewKeys(1, 1).PubKey(0)))
		}
		return drafts
	}())
	for name, c := range map[string]struct {
		options     mockrelay.Options
		storedCount int
		filter      string
	}{
		"8 behind a cap of 3":         {mockrelay.Options{PageCap: 3}, 8, `{"kinds":[1]}`},
		"30 of the first 500 hidden":  {mockrelay.Options{PageCap: 500, Hidden: func(e *nostr.Event) bool { return e.CreatedAt > baseTime-30 }}, 560, `{"kinds":[1],"limit":1000}`},
		"the whole first page hidden": {mockrelay.Options{Hidden: func(e *nostr.Event) bool { return e.CreatedAt > baseTime-30 }}, 40, `{"kinds":[1],"limit":1}`},
	} {
		t.Run(name, func(t *testing.T) {
			archive, _, client := startArchiveEdgeAndClient(t, edge.Config{}, c.options, events[:c.storedCount]...)
			f := fixture.Filter("%s", c.filter)
			client.expectQuery(f, edge.Miss, archive.Matching(f)...)
			client.expectQuery(f, edge.Hit, archive.Matching(f)...)
		})
	}
}

func TestTheFirstEventsComeAfterOneRoundTrip(t *testing.T) {
	events := makeNotes(alice, baseTime, 3)
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	archive.ResetCounters()
	release := make(chan struct{})
	archive.OnRequest(func(r mockrelay.Request) {
		if r.Filters[0].Until != nostr.Forever {
			<-release
		}
	}, nil)
	defer close(release)
	if err := c.Subscribe("q", []nostr.Filter{byAuthor(alice)}); err != nil {
		t.Fatal(err)
	}
	c.waitForEvent("q", events[1]) // all but the page's oldest second
	fixture.WaitUntil(t, "the second and the next page are requested concurrently", func() bool { return len(archive.Counters().Fetches) == 3 })
}

func TestALargeFollowListIsServedIntactAndAnOversizedEventKeepsTheConnection(t *testing.T) {
	large := workload.Large(workload.Config{Seed: 1}, 1)[0]
	small, huge := makeNote(alice, baseTime, "small"), makeNote(alice, baseTime+1, strings.Repeat("x", 2<<20))
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, large, small, huge)
	connections := len(archive.Counters().Headers)
	answer := c.query(byAuthor(alice))
	if expectEvents(t, answer.Events, small); answer.Complete() {
		t.Error("an answer without its largest event is marked complete")
	}
	if got := c.expectQuery(fixture.Filter(`{"kinds":[3]}`), edge.Miss, large); got.Events[0].JSON != large.JSON {
		t.Error("the follow list was modified in transit")
	}
	if n := len(archive.Counters().Headers); n != connections {
		t.Errorf("the edge reconnected %d times", n-connections)
	}
}

func TestALongAuthorListIsSplitToFitTheArchivesFrameLimit(t *testing.T) {
	keys := workload.NewKeys(1, 5000)
	f := byAuthor(alice)
	for i := range 5000 {
		f.Authors = append(f.Authors, keys.PubKey(i))
	}
	f.Normalize()
	e := makeNote(alice, baseTime, "a")
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 1 << 20}, mockrelay.Options{MaxFrame: 128 << 10}, e)
	c.expectQuery(f, edge.Miss, e)
}

func TestLongTagNamesAndAllOfAreAppliedAtTheEdge(t *testing.T) {
	both := makeNote(alice, baseTime, "both", []string{"t", "x"}, []string{"t", "y"}, []string{"title", "Both"})
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, both, makeNote(alice, baseTime+1, "one", []string{"t", "x"}))
	c.expectQuery(fixture.Filter(`{"&t":["x","y"]}`), edge.Miss, both)
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"#title":["Both"]}`, alice.PubKey()), edge.Miss, both)
	for _, r := range archive.Counters().Fetches {
		if !archiveclient.IsPortable(&r.Filters[0]) {
			t.Errorf("the archive received filters %v", r.Filters)
		}
	}
}

// makeDirectMessages returns n direct messages from alice to bob, which strfry hides after applying a limit.
func makeDirectMessages(n int) []*nostr.Event {
	keys := workload.NewKeys(1, 1)
	events := make([]*nostr.Event, n)
	for i := range events {
		events[i] = nostr.Draft{Kind: 4, CreatedAt: baseTime - int64(i), Tags: [][]string{{"p", bob.PubKey().String()}}}.Unsigned(keys.PubKey(0))
	}
	return events
}

var hiddenMessageOptions = mockrelay.Options{PageCap: 25, PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4}}}

// connectThenStore returns a client of an edge whose archive gained events after the feed was
// proven. An archive whose largest page holds only hidden events could not prove it.
func connectThenStore(t *testing.T, cfg edge.Config, options mockrelay.Options, events ...*nostr.Event) *client {
	t.Helper()
	archive, _, c := startArchiveEdgeAndClient(t, cfg, options)
	archive.AddSilently(events...)
	return c
}

func TestRevalidationIsCorrectWithHiddenEvents(t *testing.T) {
	var clock clock
	options, events := hiddenMessageOptions, makeNotes(alice, baseTime-1000, 24)
	options.Sync = true
	c := connectThenStore(t, edge.Config{Now: clock.now}, options, append(makeDirectMessages(80), events...)...)
	for range 2 {
		c.expectQuery(nostr.All(), edge.Miss, events...)
		clock.advance(edge.DefaultMaxAge)
	}
}

func TestAnUntilNearNowIsReachedOnABusyKey(t *testing.T) {
	now := time.Now().Unix()
	var events []*nostr.Event
	for i := range 900 {
		events = append(events, makeNote(alice, now-int64(i/8), fmt.Sprint(i)))
	}
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	f := fixture.Filter(`{"kinds":[1],"until":%d,"limit":20}`, now-100)
	c.expectQuery(f, edge.Miss, archive.Matching(f)...)
}

func TestAnEventThatTheArchiveMatchesLooselyIsOmittedAndKeepsCoverage(t *testing.T) {
	mention := makeNote(alice, baseTime, "hello", []string{"p", bob.PubKey().String()})
	uppercaseMention := makeNote(carol, baseTime+1, "hi", []string{"p", strings.ToUpper(bob.PubKey().String())})
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, mention)
	archive.OnRequest(nil, func(r mockrelay.Request) {
		if f := r.Filters[0]; f.Since <= baseTime+1 && f.Until >= baseTime+1 {
			archive.Reply(r, nostr.AppendEvent(nil, r.Sub, uppercaseMention))
		}
	})
	f := fixture.Filter(`{"#p":["%s"],"kinds":[1]}`, bob.PubKey())
	c.expectQuery(f, edge.Miss, mention)
	c.expectQuery(f, edge.Hit, mention)
}

func TestDeletedEventsDoNotCountTowardTheLimitOfAForwardedAnswer(t *testing.T) {
	events := makeNotes(alice, baseTime, 30)
	var targets [][]string
	for _, e := range events[:12] {
		targets = append(targets, []string{"e", e.ID.String()})
	}
	deletion := fixture.Event(alice, 5, baseTime+1, "", targets...)
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedRefused, IgnoreDeletions: true})
	archive.Add(append(events, deletion)...)
	c := connect(t, startNode(t, withArchives(edge.Config{}, archive)))
	c.query(nostr.ByIDs(deletion.ID))
	c.expectQuery(fixture.Filter(`{"kinds":[1],"limit":5}`), edge.Bypass, events[12:17]...)
}

func TestASearchKeepsTheArchivesRanking(t *testing.T) {
	best, newer := makeNote(alice, baseTime, "best"), makeNote(alice, baseTime+1, "newer")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, newer)
	archive.OnRequest(nil, func(r mockrelay.Request) { archive.Reply(r, nostr.AppendEvent(nil, r.Sub, best)) })
	c.expectQuery(fixture.Filter(`{"search":"x"}`), edge.Bypass, best, newer)
}
