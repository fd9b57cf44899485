package edge_test

import (
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestARefusalThatQuotesAClientFieldKeepsThePageSize(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{RefuseUnknownFields: true})
	stored := makeNotes(alice, baseTime, 30)
	archive.Add(stored...)
	node := startEdge(t, edge.Config{}, archive)
	c, pageSize := connect(t, node), node.Status().Archives[0].Profile.MaxLimit
	_, _ = c.request("refused", fixture.Filter(`{"kinds":[1],"max_limit":10}`))
	if got := node.Status().Archives[0].Profile.MaxLimit; got != pageSize {
		t.Errorf("the page size fell from %d to %d", pageSize, got)
	}
	expectEvents(t, c.query(fixture.Filter(`{"kinds":[1],"limit":30}`)).Events, stored...)
}

func TestAnInvalidEventAtTheArchiveKeepsCoverageAndSubscriptions(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{})
	stored := makeNotes(alice, baseTime, 3)
	archive.Add(stored...)
	archive.AddRaw(strings.Replace(makeNote(alice, baseTime-1, "stored").JSON, `"tags":[]`, `"tags":[["t",null]]`, 1))
	node := startEdge(t, edge.Config{}, archive)
	c, f := connect(t, node), fixture.Filter(`{"kinds":[1],"limit":10}`)
	if end := c.subscribe("live", f); !end.Complete() {
		t.Fatalf("the stored answer has hints %v", end.Hints.Words())
	}
	archive.AddRaw(strings.Replace(makeNote(bob, baseTime+1, "null").JSON, `"tags":[]`, `"tags":[["t",null]]`, 1))
	archive.AddRaw(strings.Replace(makeNote(bob, baseTime+2, "kind").JSON, `"kind":1`, `"kind":70000`, 1))
	live := makeNote(bob, baseTime+3, "live")
	archive.Add(live)
	c.waitForEvent("live", live)
	c.expectQuery(f, edge.Hit, append([]*nostr.Event{live}, stored...)...)
}

func TestAnEdgeWorksInFrontOfAnArchiveThatOmitsOrLosesMessages(t *testing.T) {
	for name, options := range map[string]mockrelay.Options{
		"no EOSE for limit 0": {NoEOSEForZeroLimit: true},
		"early messages lost": {LoseEarlyMessages: 100 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			archive := mockrelay.Start(t, options)
			stored, written, live := makeNote(alice, baseTime, "stored"), makeNote(alice, baseTime+1, "written"), makeNote(bob, baseTime+2, "live")
			archive.Add(stored)
			node := startEdge(t, edge.Config{}, archive)
			c, f := connect(t, node), fixture.Filter(`{"kinds":[1],"limit":10}`)
			c.subscribe("live", f)
			expectEvents(t, c.getReceived("live"), stored)
			c.mustPublish(written)
			archive.Add(live)
			c.waitForEvent("live", live)
			c.expectQuery(f, edge.Hit, live, written, stored)
		})
	}
}

func TestAnEphemeralEventWithoutOKIsAcceptedAndSentOnce(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{NoOKForEphemeral: true})
	c := connect(t, startEdge(t, edge.Config{}, archive))
	c.mustPublish(fixture.Event(alice, 23194, time.Now().Unix(), "wallet request"))
	if writeCount := archive.Counters().Writes; writeCount != 1 {
		t.Errorf("the archive received %d writes, expected 1", writeCount)
	}
}
