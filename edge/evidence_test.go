package edge_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

// expectAnswer checks that a query is answered completely with those events, from the cache or not.
func (c *client) expectAnswer(f nostr.Filter, expected ...*nostr.Event) {
	c.tb.Helper()
	answer := c.query(f)
	expectEvents(c.tb, answer.Events, expected...)
	if !answer.Complete() {
		c.tb.Fatalf("%v: the answer is incomplete", f)
	}
}

// waitForAnswer repeats a query until it has that many events.
func (c *client) waitForAnswer(f nostr.Filter, eventCount int) {
	c.tb.Helper()
	fixture.WaitUntil(c.tb, fmt.Sprintf("%v has %d events", f, eventCount), func() bool { return len(c.query(f).Events) == eventCount })
}

// padFilter returns the filter with its only list extended to that length by values that match nothing.
func padFilter(f nostr.Filter, length int) nostr.Filter {
	for i := 1; i < length; i++ {
		hash := [32]byte{30: byte(i >> 8), 31: byte(i)}
		switch {
		case f.IDs != nil:
			f.IDs = append(f.IDs, hash)
		case f.Authors != nil:
			f.Authors = append(f.Authors, hash)
		case f.Kinds != nil:
			f.Kinds = append(f.Kinds, nostr.Kind(5000+i))
		default:
			f.Tags[0].Values = append(f.Tags[0].Values, nostr.ID(hash).String())
		}
	}
	f.Normalize()
	return f
}

func TestAFilterOverAnUnstatedListLimitIsSplitAndEmptiesNoOtherFilter(t *testing.T) {
	t.Parallel()
	root := makeNote(bob, baseTime-1, "root")
	reply := fixture.Event(alice, 1111, baseTime, "reply", []string{"e", root.ID.String()})
	for name, c := range map[string]struct {
		filter string
		length int
		limits mockrelay.Options
	}{
		"kinds":      {`{"kinds":[1111]}`, 11, mockrelay.Options{MaxKinds: 10}},
		"few kinds":  {`{"kinds":[1111]}`, 4, mockrelay.Options{MaxKinds: 3}},
		"authors":    {fmt.Sprintf(`{"authors":["%s"]}`, alice.PubKey()), 501, mockrelay.Options{MaxAuthors: 500}},
		"tag values": {fmt.Sprintf(`{"#e":["%s"]}`, root.ID), 11, mockrelay.Options{MaxTagValues: 10}},
		"many tags":  {fmt.Sprintf(`{"#e":["%s"]}`, root.ID), 45, mockrelay.Options{MaxTagValues: 10}},
		"ids":        {fmt.Sprintf(`{"ids":["%s"]}`, reply.ID), 30, mockrelay.Options{MaxIDs: 20}},
	} {
		for _, silent := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, silent %v", name, silent), func(t *testing.T) {
				t.Parallel()
				limits := c.limits
				limits.FailSilently = silent
				archive := mockrelay.Start(t, limits)
				archive.Add(root, reply)
				node := startEdge(t, edge.Config{}, archive)
				connect(t, node).expectQuery(padFilter(fixture.Filter("%s", c.filter), c.length), edge.Miss, reply)
				connect(t, node).expectQuery(fixture.Filter("%s", c.filter), edge.Hit, reply)
			})
		}
	}
}

func TestAFailedQueryIsNotCachedAsEmpty(t *testing.T) {
	t.Parallel()
	stored, byAlice := makeNote(alice, baseTime, "stored"), fixture.Filter(`{"authors":["%s"]}`, alice.PubKey())
	archive := mockrelay.Start(t, mockrelay.Options{})
	archive.Add(stored)
	c := connect(t, startEdge(t, edge.Config{}, archive))
	var failuresLeft atomic.Int32
	archive.Set(func(o *mockrelay.Options) {
		o.FailQuery = func(mockrelay.Request) string {
			if failuresLeft.Add(-1) >= 0 {
				return "database is locked"
			}
			return ""
		}
	})
	failuresLeft.Store(1000)
	if answer := c.query(byAlice); answer.Complete() {
		t.Fatal("an answer that the archive failed to give is marked complete")
	}
	failuresLeft.Store(1)
	c.expectAnswer(byAlice, stored)
}

func TestAnEmptyAnswerToABroadFilterIsNoEvidenceForANarrowOne(t *testing.T) {
	t.Parallel()
	reaction := fixture.Event(alice, 7, baseTime, "+")
	archive := mockrelay.Start(t, mockrelay.Options{LimitScrapers: true, NoCount: true})
	archive.Add(reaction)
	node := startNode(t, withArchives(edge.Config{}, archive))
	c, byAlice := connect(t, node), fixture.Filter(`{"kinds":[7],"authors":["%s"]}`, alice.PubKey())
	c.expectAnswer(fixture.Filter(`{"kinds":[7]}`))
	c.expectAnswer(byAlice, reaction)
	if node.Status().Archives[0].FeedUp {
		t.Error("the feed is trusted")
	}
	c.subscribe("live", byAlice)
	later := fixture.Event(alice, 7, baseTime+1, "+")
	archive.Add(later)
	c.waitForEvent("live", later)
	c.expectAnswer(byAlice, later, reaction)
}

func TestEphemeralEventsAreServedAsTheArchiveServesThem(t *testing.T) {
	t.Parallel()
	for _, keeps := range []bool{true, false} {
		archive := mockrelay.Start(t, mockrelay.Options{KeepEphemeral: keeps})
		archive.Add(makeNote(carol, baseTime, "another event"))
		node := startEdge(t, edge.Config{}, archive)
		c := connect(t, node)
		request := fixture.Event(alice, 24133, time.Now().Unix(), "sign this", []string{"p", bob.PubKey().String()})
		filters := []nostr.Filter{
			fixture.Filter(`{"kinds":[24133],"#p":["%s"],"since":%d}`, bob.PubKey(), baseTime),
			fixture.Filter(`{"#p":["%s"],"since":%d}`, bob.PubKey(), baseTime),
			nostr.ByIDs(request.ID),
		}
		for _, f := range filters {
			c.expectAnswer(f)
		}
		archive.Add(request)
		waitForFeedBarrier(t, node, archive)
		cold := connect(t, startEdge(t, edge.Config{}, archive))
		for _, f := range append(filters, filters...) {
			c.expectAnswer(f, archive.Matching(f)...)
			cold.expectAnswer(f, archive.Matching(f)...)
			if (len(archive.Matching(f)) == 1) != keeps {
				t.Fatalf("%v: the mock does not keep ephemeral events as configured", f)
			}
		}
	}
}

func TestAnEventThatTheArchiveIndexesLateIsNotLost(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{})
	old := makeNote(alice, baseTime-1, "old")
	archive.Add(old)
	node := startEdge(t, edge.Config{}, archive)
	c, byAlice := connect(t, node), fixture.Filter(`{"authors":["%s"],"kinds":[1]}`, alice.PubKey())
	c.subscribe("live", fixture.Filter(`{"limit":0}`))
	archive.Set(func(o *mockrelay.Options) { o.IndexDelay = 2 * time.Second })
	fresh := makeNote(alice, baseTime, "fresh")
	archive.Add(fresh)
	c.waitForEvent("live", fresh)
	c.expectQuery(byAlice, edge.Miss, fresh, old)
	c.expectQuery(byAlice, edge.Hit, fresh, old)
}

func TestAnEventThatTheFeedSkippedRevokesCoverageOnEveryEdge(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{FeedSkipsAfterDrop: true})
	archive.Add(makeNote(carol, baseTime, "another event"))
	nodes := startEdgeCluster(t, 3, archive)
	byAlice, byBob := fixture.Filter(`{"authors":["%s"],"kinds":[1]}`, alice.PubKey()), fixture.Filter(`{"authors":["%s"],"kinds":[1]}`, bob.PubKey())
	removed := makeNotes(carol, baseTime+100, 10)
	archive.Add(removed...)
	for _, node := range nodes {
		connect(t, node).expectAnswer(byAlice)
		connect(t, node).expectAnswer(byBob)
		connect(t, node).waitForAnswer(nostr.ByIDs(fixture.IDs(removed)...), len(removed))
	}
	for _, e := range removed {
		archive.Drop(e.ID)
	}
	ofAlice, ofBob := makeNotes(alice, baseTime+200, 5), makeNotes(bob, baseTime+200, 20)
	archive.Add(ofAlice...)
	archive.Add(ofBob...)
	connect(t, nodes[1]).expectAnswer(nostr.ByIDs(ofAlice[0].ID), ofAlice[0])
	for _, node := range nodes {
		c := connect(t, node)
		c.waitForAnswer(byBob, len(ofBob))
		c.waitForAnswer(byAlice, len(ofAlice))
		c.expectAnswer(nostr.ByIDs(ofAlice[0].ID), ofAlice[0])
	}
}

func TestADeletionThatTheArchiveAppliesWithoutStoringItRemovesTheEvent(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{DiscardDeletions: true})
	target, byAlice := makeNote(alice, baseTime, "to delete"), fixture.Filter(`{"authors":["%s"]}`, alice.PubKey())
	archive.Add(target)
	nodes := startEdgeCluster(t, 2, archive)
	writer, reader := connect(t, nodes[0]), connect(t, nodes[1])
	writer.expectAnswer(byAlice, target)
	reader.expectAnswer(byAlice, target)
	writer.mustPublish(fixture.Event(alice, nostr.KindDeletion, baseTime+1, "", []string{"e", target.ID.String()}))
	writer.expectAnswer(byAlice)
	reader.waitForAnswer(byAlice, 0)
}

func TestWhereRelaysDifferTheArchivesRuleApplies(t *testing.T) {
	t.Parallel()
	for _, options := range []mockrelay.Options{{}, {MissingDIsEmpty: true, ReplaceableKinds: []nostr.Kind{41}}} {
		archive := mockrelay.Start(t, options)
		archive.Add(fixture.Event(alice, 30023, baseTime, "no d tag"), fixture.Event(alice, 41, baseTime+1, "first"))
		node := startEdge(t, edge.Config{}, archive)
		c := connect(t, node)
		for _, version := range []string{"second", "third"} {
			for _, f := range []nostr.Filter{
				fixture.Filter(`{"kinds":[30023]}`), fixture.Filter(`{"kinds":[30023],"#d":[""]}`),
				fixture.Filter(`{"kinds":[41]}`), fixture.Filter(`{"authors":["%s"]}`, alice.PubKey()),
			} {
				c.expectAnswer(f, archive.Matching(f)...)
			}
			archive.Add(fixture.Event(alice, 41, baseTime+int64(len(version)), version))
			waitForFeedBarrier(t, node, archive)
		}
	}
}

func TestALiveEventMatchesAnEmptyDAsAtTheArchive(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{MissingDIsEmpty: true})
	c, article := connect(t, startEdge(t, edge.Config{}, archive)), fixture.Event(alice, 30023, baseTime, "no d tag")
	c.subscribe("live", fixture.Filter(`{"kinds":[30023],"#d":[""],"limit":0}`))
	archive.Add(article)
	c.waitForEvent("live", article)
}

func TestAFailedLookupIsClosedForAClientWithoutHints(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{})
	profile := fixture.Event(alice, 0, baseTime, "{}")
	archive.Add(profile)
	node := startEdge(t, edge.Config{}, archive)
	c := connect(t, node)
	c.DisableHints()
	c.expectAnswer(fixture.Filter(`{"kinds":[0]}`), profile)
	archive.Cut()
	harness.WaitForFeeds(t, node, false)
	for filter, expected := range map[string]nostr.Prefix{
		`{"authors":["%s"],"kinds":[3]}`:   nostr.PrefixError,
		`{"authors":["%s"],"kinds":[0,3]}`: nostr.PrefixError,
		`{"ids":["%s"]}`:                   nostr.PrefixError,
		`{"authors":["%s"],"kinds":[0]}`:   "",
		`{"authors":["%s"],"kinds":[1]}`:   "",
	} {
		if _, refusal := c.request(filter, fixture.Filter(filter, alice.PubKey())); refusal.Prefix != expected {
			t.Errorf("%s: refusal %q, expected prefix %q", filter, refusal, expected)
		}
	}
	if end := connect(t, node).subscribe("hinted", fixture.Filter(`{"authors":["%s"],"kinds":[3]}`, alice.PubKey())); end.Complete() {
		t.Error("a client with hints gets a complete answer")
	}
	late := makeNote(alice, time.Now().Unix(), "after the outage")
	archive.Add(late)
	archive.Restore()
	c.waitForEvent(`{"authors":["%s"],"kinds":[1]}`, late)
}

func TestAMalformedFilterIsClosedWithTheArchivesReason(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{RefuseUnknownFields: true})
	archive.Add(makeNote(alice, baseTime, "cached", []string{"p", bob.PubKey().String()}))
	c := connect(t, startEdge(t, edge.Config{}, archive))
	c.query(fixture.Filter(`{"#p":["%s"]}`, bob.PubKey()))
	for _, f := range []nostr.Filter{fixture.Filter(`{"search":"x"}`), fixture.Filter(`{"#p":["%s","not hex"]}`, bob.PubKey())} {
		if _, refusal := c.request("q", f); refusal.Prefix != nostr.PrefixInvalid || !strings.Contains(refusal.Detail, "filter item") {
			t.Errorf("%v: refusal %q, expected the archive's", f, refusal)
		}
	}
}

func TestFutureDatedEventsDoNotInvalidateAnIdleFeed(t *testing.T) {
	t.Parallel()
	var clock clock
	archive, registry := mockrelay.Start(t, mockrelay.Options{}), prometheus.NewRegistry()
	archive.Add(makeNotes(alice, time.Now().Unix()+120, 12)...)
	node := startEdge(t, edge.Config{FeedCheck: 20 * time.Millisecond, Now: clock.now, Metrics: registry}, archive)
	clock.advance(3 * time.Minute)
	archive.ResetCounters()
	fixture.WaitUntil(t, "the feed has been checked 10 times", func() bool { return len(archive.Counters().Fetches) >= 10 })
	if breaks := fixture.Metric(t, registry, "perch_feed_breaks_total"); breaks != 0 || !node.Status().Archives[0].FeedUp {
		t.Errorf("%v feed breaks", breaks)
	}
}

// lineCounter counts the log lines that contain a text.
type lineCounter struct {
	text  string
	count atomic.Int32
}

func (c *lineCounter) Write(line []byte) (int, error) {
	if strings.Contains(string(line), c.text) {
		c.count.Add(1)
	}
	return len(line), nil
}

func TestAnAuditCountsLogsAndRevokesAWrongHit(t *testing.T) {
	t.Parallel()
	stored := makeNotes(alice, baseTime, 3)
	for name, change := range map[string]func(*mockrelay.Relay){
		"extra":   func(archive *mockrelay.Relay) { archive.Drop(stored[1].ID) },
		"missing": func(archive *mockrelay.Relay) { archive.AddSilently(makeNote(alice, baseTime-10, "imported")) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			archive, registry, lines := mockrelay.Start(t, mockrelay.Options{}), prometheus.NewRegistry(), &lineCounter{text: name + "=1"}
			archive.Add(stored...)
			archive.Add(makeNotes(bob, baseTime+100, 20)...) // keeps the change out of the feed checks' sample
			node := startEdge(t, edge.Config{FeedCheck: 300 * time.Millisecond, Metrics: registry, Log: slog.New(slog.NewTextHandler(lines, nil))}, archive)
			c, byAlice := connect(t, node), fixture.Filter(`{"authors":["%s"]}`, alice.PubKey())
			waitForAudit := func(result string) {
				fixture.WaitUntil(t, "an audit ends in "+result, func() bool {
					c.query(byAlice)
					return fixture.Metric(t, registry, "perch_audits_total", result) > 0
				})
			}
			if waitForAudit("match"); fixture.Metric(t, registry, "perch_audits_total", "mismatch") != 0 {
				t.Fatal("a correct hit was counted as a mismatch")
			}
			change(archive)
			waitForAudit("mismatch")
			c.expectAnswer(byAlice, archive.Matching(byAlice)...)
			fixture.WaitUntil(t, "the mismatch is logged", func() bool { return lines.count.Load() > 0 })
		})
	}
}

func TestACancelledQueryReturnsByTheArchiveTimeout(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{})
	registry := prometheus.NewRegistry()
	c := connect(t, startEdge(t, edge.Config{ArchiveTimeout: 200 * time.Millisecond, Metrics: registry}, archive))
	ctx, cancel := context.WithCancel(t.Context())
	release := make(chan struct{})
	defer close(release)
	archive.OnRequest(func(r mockrelay.Request) {
		if r.Filters[0].Kinds != nil {
			cancel()
			<-release
		}
	}, nil)
	if answer, err := c.Query(ctx, []nostr.Filter{fixture.Filter(`{"kinds":[1]}`)}); err == nil && answer.Complete() {
		t.Error("the answer is marked complete")
	}
	// The fetch outlives the timeout, so it has not failed yet unless the query waited for its end.
	if ctx.Err() != nil && fixture.Metric(t, registry, "perch_fetches_total", "failed") > 0 {
		t.Error("the query returned only when its fetch ended")
	}
}

// startEdgeCluster starts clustered edges whose feeds are older than any peer's page.
func startEdgeCluster(t *testing.T, edgeCount int, archive *mockrelay.Relay) (nodes []*edge.Node) {
	var clock clock
	for range edgeCount {
		nodes = append(nodes, startEdge(t, edge.Config{Now: clock.now}, archive))
	}
	clock.advance(time.Second)
	startCluster(t, new(gossiptest.Network), nodes...)
	return nodes
}
