package edge_test

import (
	"context"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/workload"
)

// startArchiveEdgeAndClient starts an archive that holds the events, an edge, and a client of the edge.
func startArchiveEdgeAndClient(t *testing.T, cfg edge.Config, options mockrelay.Options, events ...*nostr.Event) (*mockrelay.Relay, *edge.Node, *client) {
	t.Helper()
	archive := mockrelay.Start(t, options)
	archive.Add(events...)
	node := startEdge(t, cfg, archive)
	return archive, node, connect(t, node)
}

func byAuthor(key *nostr.SecretKey) nostr.Filter {
	return fixture.Filter(`{"authors":["%s"],"kinds":[1]}`, key.PubKey())
}

func TestAMissBecomesAHitWithNoArchiveRequest(t *testing.T) {
	events := makeNotes(alice, baseTime, 5)
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[0]}`, bob.PubKey()), edge.Miss)
	archive.ResetCounters()

	if answer := c.expectQuery(byAuthor(alice), edge.Hit, events...); answer.Hints != nostr.Finish {
		t.Errorf("hints %v, expected finish", answer.Hints.Words())
	}
	if answer := c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[1],"limit":2}`, alice.PubKey()), edge.Hit, events[:2]...); answer.Hints != nostr.More {
		t.Errorf("hints %v, expected more", answer.Hints.Words())
	}
	c.expectQuery(nostr.ByIDs(events[3].ID), edge.Hit, events[3])
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[1],"since":%d,"until":%[2]d}`, alice.PubKey(), baseTime-1), edge.Hit, events[1])
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[0]}`, bob.PubKey()), edge.Hit)
	if fetches := archive.Counters().Fetches; len(fetches) > 0 {
		t.Errorf("the archive received filters %v", fetches[0].Filters)
	}
}

func TestOnlyUncoveredAuthorsAreFetched(t *testing.T) {
	a, b := makeNote(alice, baseTime, "a"), makeNote(bob, baseTime-1, "b")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, a, b)
	c.expectQuery(byAuthor(alice), edge.Miss, a)
	archive.ResetCounters()
	c.expectQuery(fixture.Filter(`{"authors":["%s","%s"],"kinds":[1]}`, alice.PubKey(), bob.PubKey()), edge.Miss, a, b)
	for _, r := range archive.Counters().Fetches {
		if !slices.Equal(r.Filters[0].Authors, []nostr.PubKey{bob.PubKey()}) {
			t.Errorf("the archive received filters %v", r.Filters)
		}
	}
}

func TestManyClientsWithOneColdFilterShareOneFetch(t *testing.T) {
	events := makeNotes(alice, baseTime, 5)
	archive, node, _ := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{Hints: true}, events...)
	archive.ResetCounters()
	release := make(chan struct{})
	archive.OnRequest(func(mockrelay.Request) { <-release }, nil)
	var clients []*client
	for range 100 {
		c := connect(t, node)
		if err := c.Subscribe("q", []nostr.Filter{byAuthor(alice)}); err != nil {
			t.Fatal(err)
		}
		clients = append(clients, c)
	}
	fixture.WaitUntil(t, "the archive receives a fetch", func() bool { return len(archive.Counters().Fetches) > 0 })
	clients[0].Close() // the fetch may be this client's, and must outlive it
	close(release)
	for _, c := range clients[1:] {
		c.waitUntil("the answer ends", func() bool { return c.ends["q"].Hints == nostr.Finish })
		expectEvents(t, c.getReceived("q"), events...)
	}
	if n := len(archive.Counters().Fetches); n != 1 {
		t.Errorf("%d fetches, expected 1", n)
	}
}

func TestEventsThatAnArchiveDropsSilentlyExpireWithinMaxAge(t *testing.T) {
	var clock clock
	events := makeNotes(alice, baseTime, 3)
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{Now: clock.now}, mockrelay.Options{}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	archive.Drop(events[0].ID)
	archive.Drop(events[1].ID)
	clock.advance(edge.DefaultMaxAge)
	c.expectQuery(nostr.ByIDs(events[0].ID), edge.Miss)
	c.expectQuery(byAuthor(alice), edge.Miss, events[2])
}

func TestARefusalIsForwardedAndNeverCached(t *testing.T) {
	e := makeNote(alice, baseTime, "a")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, e)
	refuse := func(reason string) {
		archive.Set(func(o *mockrelay.Options) { o.Refuse = func(mockrelay.Request) string { return reason } })
	}
	refuse("ERROR: blocked: not today")
	if _, refusal := c.request("q", byAuthor(alice)); refusal.Error() != "blocked: not today" {
		t.Errorf("refusal %q", refusal)
	}
	refuse("error: the database is unavailable")
	if c.query(byAuthor(alice)).Complete() {
		t.Error("the answer is marked complete after an archive error")
	}
	refuse("")
	c.expectQuery(byAuthor(alice), edge.Miss, e)
}

func TestForgedEventsFromAnArchiveAreDropped(t *testing.T) {
	genuine := makeNote(alice, baseTime, "real")
	forged := nostr.Draft{Kind: 1, CreatedAt: baseTime + 1, Content: "forged"}.Unsigned(alice.PubKey())
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, genuine, forged)
	c.subscribe("q", byAuthor(alice))
	archive.Add(nostr.Draft{Kind: 1, CreatedAt: baseTime + 2}.Unsigned(alice.PubKey()))
	waitForFeedBarrier(t, node, archive)
	expectEvents(t, c.getReceived("q"), genuine)
	c.expectQuery(byAuthor(alice), edge.Hit, genuine)
}

func TestAnArchiveThatIgnoredADeletionDoesNotRestoreTheEvent(t *testing.T) {
	e := makeNote(alice, baseTime, "regretted")
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{IgnoreDeletions: true}, e)
	c.mustPublish(fixture.Event(alice, 5, baseTime+1, "", []string{"e", e.ID.String()}))
	waitForFeedBarrier(t, node, archive) // the OK does not wait for a late echo
	c.expectQuery(nostr.ByIDs(e.ID), edge.Miss)
	c.expectQuery(byAuthor(alice), edge.Miss)
}

func TestTheJournalKeepsAFetchFromUndoingTheFeed(t *testing.T) {
	old := fixture.Event(alice, 0, baseTime, "old")
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 1}, mockrelay.Options{Hints: true}, old)
	current := fixture.Event(alice, 0, baseTime+1, "new")
	var once sync.Once
	archive.OnRequest(nil, func(mockrelay.Request) {
		once.Do(func() { // the page holds the old profile; the new one comes and is evicted
			archive.Add(current)
			waitForFeedBarrier(t, node, archive)
		})
	})
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[0]}`, alice.PubKey()), edge.Miss, current)
}

func TestSearchIsForwardedEveryTime(t *testing.T) {
	e := makeNote(alice, baseTime, "needle")
	archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, e)
	archive.ResetCounters()
	for range 2 {
		c.expectQuery(fixture.Filter(`{"search":"needle"}`), edge.Bypass, e)
	}
	if fetches := archive.Counters().Fetches; len(fetches) != 2 || fetches[1].Filters[0].Extra != `"search":"needle"` {
		t.Errorf("fetches: %v", fetches)
	}
}

func TestCountComesFromCoverageOrElseTheArchive(t *testing.T) {
	for name, options := range map[string]mockrelay.Options{"with COUNT": {}, "without": {NoCount: true}} {
		archive, _, c := startArchiveEdgeAndClient(t, edge.Config{}, options, makeNotes(alice, baseTime, 7)...)
		for _, state := range []string{"cold", "warm"} {
			archive.ResetCounters()
			count, approximate, err := c.Count(context.Background(), []nostr.Filter{byAuthor(alice)})
			if counters := archive.Counters(); count != 7 || approximate || err != nil || (state == "warm") != (counters.Counts+len(counters.Fetches) == 0) {
				t.Errorf("%s, %s: %d, %v, %v after %d counts and %d fetches", name, state, count, approximate, err, counters.Counts, len(counters.Fetches))
			}
			c.query(byAuthor(alice))
		}
	}
}

func TestRandomIdsAndDeepHistoryDoNotFlushTheHotSet(t *testing.T) {
	hot := makeNotes(alice, baseTime, 20)
	corpus := workload.Generate(workload.Config{Seed: 1, Events: 2000})
	_, _, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 512 << 10}, mockrelay.Options{Hints: true}, append(corpus, hot...)...)
	for range 10 {
		c.query(byAuthor(alice))
	}
	deep := fixture.Filter(`{"kinds":[1,6,7],"since":%d,"limit":200}`, baseTime+1)
	for page := 0; ; page++ {
		events := c.query(deep).Events
		if len(events) == 0 {
			break
		}
		deep.Until = events[len(events)-1].CreatedAt - 1
		ids := make([]nostr.ID, 100)
		for i := range ids {
			ids[i] = nostr.ID{byte(page), byte(i)}
		}
		c.query(nostr.ByIDs(ids...))
	}
	c.expectQuery(byAuthor(alice), edge.Hit, hot...)
}

func TestAMissUnderWiderCoverageInAFullCacheTakesFewFetches(t *testing.T) {
	var events, reactions []*nostr.Event
	for i := range int64(600) {
		e := fixture.Event(alice, []nostr.Kind{1, 7}[i%2], baseTime-i, strings.Repeat("x", 1000))
		if events = append(events, e); e.Kind == 7 {
			reactions = append(reactions, e)
		}
	}
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{CacheSize: 700 << 10}, mockrelay.Options{Hints: true}, events...)
	c.query(fixture.Filter(`{"authors":["%s"]}`, alice.PubKey()))
	fixture.WaitUntil(t, "the cache is within its size", func() bool { return node.Status().Store.Bytes <= 700<<10 })
	archive.ResetCounters()

	// New notes keep evicting the oldest, which the coverage of the newer reactions depends on.
	var added atomic.Int64
	archive.OnRequest(func(mockrelay.Request) {
		e := makeNote(alice, baseTime+added.Add(1), strings.Repeat("x", 4000))
		archive.Add(e)
		for _, isCached := node.Store().Get(e.ID); !isCached && t.Context().Err() == nil; _, isCached = node.Store().Get(e.ID) {
			runtime.Gosched()
		}
	}, nil)
	limit := node.Status().Store.Events/2 + 5
	c.expectQuery(fixture.Filter(`{"authors":["%s"],"kinds":[7],"limit":%d}`, alice.PubKey(), limit), edge.Miss, reactions[:limit]...)
	if fetches := archive.Counters().Fetches; len(fetches) > 2 {
		t.Errorf("it took %d fetches, expected one below the coverage and one from the newest event", len(fetches))
	}
}
