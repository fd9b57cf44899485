package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

func getKillCount(quick, long int) int {
	if os.Getenv("PERCH_SOAK") != "" {
		return long
	}
	return quick
}

// eventSet holds regular events, and the latest version of each replaceable one.
type eventSet struct {
	notes    map[nostr.ID]*nostr.Event
	versions map[nostr.Address]*nostr.Event // the latest at each
}

func newEventSet() eventSet {
	return eventSet{notes: map[nostr.ID]*nostr.Event{}, versions: map[nostr.Address]*nostr.Event{}}
}

func (p eventSet) add(e *nostr.Event) {
	if address, replaceable := e.Address(); !replaceable {
		p.notes[e.ID] = e
	} else if old := p.versions[address]; old == nil || old.CreatedAt < e.CreatedAt {
		p.versions[address] = e
	}
}

// expectSubsetOf allows a later version in place of an acknowledged one: it was stored, and its OK was lost.
func (p eventSet) expectSubsetOf(t *testing.T, description string, events []*nostr.Event) {
	t.Helper()
	stored := newEventSet()
	for _, e := range events {
		stored.add(e)
	}
	if len(stored.notes)+len(stored.versions) != len(events) {
		t.Fatalf("%s: an event is there twice, or two versions at one address", description)
	}
	for id, e := range p.notes {
		if actual := stored.notes[id]; actual == nil || actual.JSON != e.JSON {
			t.Fatalf("%s: lost %s", description, e.JSON)
		}
	}
	for address, e := range p.versions {
		if actual := stored.versions[address]; actual == nil || actual.CreatedAt < e.CreatedAt {
			t.Fatalf("%s: lost %s", description, e.JSON)
		}
	}
}

// writeUntilKilled keeps bursts of notes and replacements in flight, kills the node
// at its n-th OK, and returns the events that it acknowledged.
func writeUntilKilled(t *testing.T, node *harness.Process, from int64, n int) (acknowledged []*nostr.Event) {
	c, sent := node.Dial(), map[nostr.ID]*nostr.Event{}
	var writing sync.WaitGroup
	writing.Go(func() {
		for author, at := fixture.Key(1), from; ; {
			var burst []*nostr.Event
			for i := range 24 {
				at++
				e := fixture.Event(author, []nostr.Kind{1, 0, 1, 30023}[i%4], at, strings.Repeat("x", i*i*8), []string{"d", fmt.Sprint(i % 3)})
				burst, sent[e.ID] = append(burst, e), e
			}
			for _, e := range burst {
				if c.TrySend(t.Context(), nostr.AppendPublish(nil, nostr.VerbEvent, e)) != nil {
					return
				}
			}
		}
	})
	isOK := func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbOK }
	var oks []nostr.RelayMessage
	for range n {
		oks = append(oks, c.WaitForMessage("an OK", isOK))
	}
	node.Kill()
	<-c.Done()
	c.Close()
	writing.Wait()
	for _, ok := range append(oks, c.TakeMessages(isOK)...) {
		// Versions in flight together may be verified out of order.
		if ok.Verdict.Accepted {
			acknowledged = append(acknowledged, sent[ok.EventID])
		} else if ok.Verdict.Prefix() != nostr.PrefixDuplicate {
			t.Errorf("a write was refused: %s", ok.Verdict.Message)
		}
	}
	return acknowledged
}

func TestAStandaloneNodeKilledDuringWritesHasEveryAcknowledgedEvent(t *testing.T) {
	t.Parallel()
	random, node, total := rand.New(rand.NewPCG(1, 1)), harness.StartProcess(t), newEventSet()
	for round := range getKillCount(4, 200) {
		from, inRound := baseTime+int64(round)*100_000, newEventSet()
		for _, e := range writeUntilKilled(t, node, from, 10+random.IntN(100)) {
			inRound.add(e)
			total.add(e)
		}
		if len(inRound.notes) == 0 || len(inRound.versions) == 0 {
			t.Fatalf("round %d acknowledged too little to show anything", round)
		}
		answer := node.Start().Dial().Query(fixture.Filter(`{"since":%d,"limit":5000}`, from))
		inRound.expectSubsetOf(t, fmt.Sprint("after kill ", round+1), answer.Events)
	}
	total.expectSubsetOf(t, "at the end", harness.ExportEvents(t, node.DataDir))
}

func TestEdgeKilledDuringEvictionOrCompactionRecovers(t *testing.T) {
	t.Parallel()
	// Each author has 250 kB, and all of them five times the cache.
	eventsByAuthor := make([][]*nostr.Event, 20)
	archive := harness.StartProcess(t)
	for author := range eventsByAuthor {
		for i := range 5 {
			eventsByAuthor[author] = append(eventsByAuthor[author], fixture.Event(fixture.Key(author), 1, baseTime+int64(i), strings.Repeat("x", 50_000)))
		}
		archive.Dial().MustPublish(eventsByAuthor[author]...)
	}
	edge := startEdge(t, archive.URL, "--cache-size", "1MiB")
	rewrite := filepath.Join(edge.DataDir, "perch.db.new")
	compacting := func() bool { _, err := os.Stat(rewrite); return err == nil }

	random, rounds, interruptedCount := rand.New(rand.NewPCG(2, 2)), getKillCount(2, 40), 0
	for round := range rounds {
		c := edge.Dial()
		read := func() {
			author := random.IntN(len(eventsByAuthor))
			expectComplete(t, fmt.Sprint("round ", round), c.Query(newAuthorFilter(fixture.Key(author))), eventsByAuthor[author]...)
		}
		fixture.WaitUntil(t, "the edge evicts", func() bool {
			read()
			return edge.GetMetric("perch_store_removed_events_total", `reason="evicted"`) > 0
		})
		if round%4 == 3 {
			fixture.WaitUntil(t, "the log is mostly garbage", func() bool {
				for range eventsByAuthor { // enough to outrun the compactions
					read()
				}
				return edge.GetMetric("perch_store_file_bytes") > 6<<20
			})
			// A compaction lasts a few milliseconds, and may pass unseen.
			for deadline := time.Now().Add(6 * time.Second); !compacting() && time.Now().Before(deadline); {
				time.Sleep(50 * time.Microsecond)
			}
		} else {
			for author := range eventsByAuthor {
				c.Send(nostr.AppendRequest(nil, nostr.VerbReq, c.NewSubscriptionID(), newAuthorFilter(fixture.Key(author))))
			}
			for range 1 + random.IntN(len(eventsByAuthor)/2) {
				c.WaitForMessage("an EOSE", func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbEOSE })
			}
		}
		if edge.Kill(); compacting() {
			interruptedCount++
		}
		c.Close()
		edge.Start()
	}
	c := edge.Dial()
	for author, events := range eventsByAuthor {
		expectComplete(t, "at the end", c.Query(newAuthorFilter(fixture.Key(author))), events...)
	}
	if t.Logf("%d of %d kills cut a compaction short", interruptedCount, rounds); rounds >= 4 && interruptedCount == 0 {
		t.Error("no kill fell in a compaction")
	}
}

func TestLockedDataDirectoryRefusesASecondWriterAndStillExports(t *testing.T) {
	t.Parallel()
	node := harness.StartProcess(t)
	first, second := fixture.Event(fixture.Key(1), 1, baseTime, "first"), fixture.Event(fixture.Key(1), 1, baseTime, "second")
	node.Dial().MustPublish(first)
	ctx, cancel := context.WithTimeout(t.Context(), fixture.Timeout)
	defer cancel()
	for _, args := range [][]string{{"serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"}, {"import", "-"}} {
		output, err := harness.NewCommand(ctx, t, append(args, "--data", node.DataDir)...).CombinedOutput()
		if output := string(output); err == nil || !strings.Contains(output, "in use by another perch process") || !strings.Contains(output, node.DataDir) {
			t.Errorf("perch %s: %v: %s", args[0], err, output)
		}
	}
	node.Dial().MustPublish(second)
	expectEvents(t, "the export", harness.ExportEvents(t, node.DataDir), first, second)
}
