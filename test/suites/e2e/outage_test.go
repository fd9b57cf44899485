package e2e

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// maxRecoveryTime is how soon after an archive's return an edge must serve correct results.
const maxRecoveryTime = 20 * time.Second

// outageScenario is one author's events before, during and after an outage.
type outageScenario struct {
	filter                nostr.Filter
	before, during, after []*nostr.Event
	deleted               nostr.ID
}

func newOutageScenario() outageScenario {
	author, now := fixture.Key(1), time.Now().Unix()
	kept, toDelete := fixture.Event(author, 1, now-60, "kept"), fixture.Event(author, 1, now-50, "doomed")
	s := outageScenario{filter: newAuthorFilter(author), deleted: toDelete.ID}
	s.before = []*nostr.Event{kept, toDelete, fixture.Event(author, 0, now-40, `{"name":"old"}`)}
	s.during = []*nostr.Event{
		fixture.Event(author, 1, now, "added"),
		fixture.Event(author, 1, now-3600, "backdated"),
		fixture.Event(author, 0, now, `{"name":"new"}`),
		fixture.Event(author, nostr.KindDeletion, now, "", []string{"e", toDelete.ID.String()}),
	}
	s.after = append([]*nostr.Event{kept}, s.during...)
	return s
}

// run warms an edge, makes its archive unreachable, and restores it with the scenario's
// changes. Results must be marked incomplete in between, and correct afterwards.
func (s outageScenario) run(t *testing.T, archive, edge *harness.Process, beginOutage, endOutage func()) {
	t.Helper()
	subscriber, querier := edge.Dial(), edge.Dial()
	open := subscriber.Subscribe(s.filter)
	expectComplete(t, "before the outage", open, s.before...)

	beginOutage()
	var stale testclient.Result
	fixture.WaitUntil(t, "the edge marks its answer", func() bool { stale = querier.Query(s.filter); return !stale.IsComplete() })
	if !stale.Hints.Has(nostr.Incomplete) || stale.Hints.Has(nostr.Finish) {
		t.Errorf("during the outage: hints %v, refusal %q", stale.Hints.Words(), stale.Refusal)
	}
	expectEvents(t, "during the outage", stale.Events, s.before...)
	if v := querier.Publish(fixture.Event(fixture.Key(2), 1, baseTime, "into the void")); v.Accepted || v.Prefix() != nostr.PrefixError {
		t.Errorf("a write during the outage got %+v", v)
	}

	endOutage()
	back := time.Now()
	var missed []*nostr.Event
	for range s.during { // before any query, which would fetch them
		missed = append(missed, subscriber.WaitForEvent(open.Sub))
	}
	var fresh testclient.Result
	fixture.WaitUntil(t, "the edge's answer is complete", func() bool { fresh = querier.Query(s.filter); return fresh.IsComplete() })
	if took := time.Since(back); took > maxRecoveryTime {
		t.Errorf("the edge took %s to be right", took)
	}
	expectEvents(t, "after the outage", fresh.Events, s.after...)

	// A repeat would come before this one.
	last := fixture.Event(fixture.Key(1), 1, baseTime, "live again")
	archive.Dial().MustPublish(last)
	expectEvents(t, "the open subscription", append(missed, subscriber.WaitForEvent(open.Sub)), append(s.during, last)...)
}

func TestEdgeMarksResultsIncompleteDuringOutageAndRecovers(t *testing.T) {
	t.Parallel()
	for name, rebuilt := range map[string]bool{"on its old data directory": false, "rebuilt, so that its feed cannot resume": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario, archive := newOutageScenario(), harness.StartProcess(t)
			archive.Dial().MustPublish(scenario.before...)
			edge := startEdge(t, archive.URL)
			scenario.run(t, archive, edge, archive.Stop, func() {
				if rebuilt {
					fixture.Check(t, os.RemoveAll(archive.DataDir))
					harness.ImportEvents(t, archive.DataDir, scenario.after...)
				} else {
					harness.ImportEvents(t, archive.DataDir, scenario.during...)
				}
				archive.Start()
			})
			expectComplete(t, "the deleted event", edge.Dial().Query(nostr.ByIDs(scenario.deleted)))
		})
	}
}

func TestABreakInTheLinkToAPerchArchiveCostsNoRevalidation(t *testing.T) {
	t.Parallel()
	scenario, archive := newOutageScenario(), harness.StartProcess(t)
	writer := archive.Dial()
	writer.MustPublish(scenario.before...)
	link := harness.NewLink(t, archive.Addr)
	edge := startEdge(t, link.URL)
	var fetched float64
	scenario.run(t, archive, edge, link.Cut, func() {
		writer.MustPublish(scenario.during...)
		fetched = edge.GetMetric("perch_archive_requests_total", `outcome="ok"`)
		link.Connect(archive.Addr)
		// The replay comes before the feed is up, and a query in between is forwarded.
		fixture.WaitUntil(t, "the feed has resumed", func() bool {
			return strings.Contains(edge.Admin.Get("/status").Body, `"feed_up":true`)
		})
	})
	if more := edge.GetMetric("perch_archive_requests_total", `outcome="ok"`) - fetched; fetched == 0 || more != 0 {
		t.Errorf("%v requests answered before the break, and %v after it", fetched, more)
	}
}

func TestSecondTierEdgeRecoversFromAnUpstreamOutage(t *testing.T) {
	t.Parallel()
	scenario, archive := newOutageScenario(), harness.StartProcess(t)
	writer := archive.Dial()
	writer.MustPublish(scenario.before...)
	link := harness.NewLink(t, archive.Addr)
	upper := startEdge(t, link.URL)
	lower := startEdge(t, upper.URL)
	scenario.run(t, archive, lower, link.Cut, func() {
		writer.MustPublish(scenario.during...)
		link.Connect(archive.Addr)
	})
	reader := lower.Dial()
	fixture.WaitUntil(t, "the lower edge answers without the upper", func() bool {
		load := countArchiveRequests(upper, lower)
		return reader.Query(scenario.filter).IsComplete() && countArchiveRequests(upper, lower) == load
	})
}

func TestAnEdgeThatIsItsOwnArchiveUnderAnotherNameSaysSo(t *testing.T) {
	t.Parallel()
	alias := harness.NewLink(t, "")
	edge := startEdge(t, alias.URL)
	alias.Connect(edge.Addr)
	fixture.WaitUntil(t, "the log names the cause", func() bool { return strings.Contains(edge.ReadLog(), "this node itself") })

	c := edge.Dial()
	if a := c.Query(newAuthorFilter(fixture.Key(1))); a.IsComplete() {
		t.Error("the edge reported an empty result from itself as complete")
	}
	if v := c.Publish(fixture.Event(fixture.Key(1), 1, baseTime, "round and round")); v.Accepted {
		t.Error("a write was accepted that nobody stores")
	}
	// The edge logs once it has closed the connection to itself, which its serving side notices later.
	waitForMetric(t, edge, "perch_websocket_connections", 1)
}
