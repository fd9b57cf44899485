package edge_test

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

// reloadMaxAge makes the edge reconnect to its archives.
func reloadMaxAge(t *testing.T, node *edge.Node, maxAge time.Duration, archives ...*mockrelay.Relay) {
	t.Helper()
	fixture.Check(t, node.Reload(withArchives(edge.Config{ArchiveTimeout: fixture.Timeout, MaxAge: maxAge}, archives...)))
}

func TestAReloadRepeatsNoEventThatTheSentLogHasDropped(t *testing.T) {
	events := makeNotes(alice, baseTime, 2200)
	for _, addsArchive := range []bool{false, true} {
		archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
		c.subscribe("s", byAuthor(alice))
		for batch := range slices.Chunk(events, 100) {
			archive.Add(batch...)
			c.waitForEvent("s", batch[len(batch)-1])
		}
		archives := []*mockrelay.Relay{archive}
		if addsArchive {
			archives = append(archives, mockrelay.Start(t, mockrelay.Options{}))
		}
		// Only a catch-up can deliver this event.
		archive.Cut()
		missed := makeNote(alice, baseTime+1, "missed")
		archive.Add(missed)
		reloadMaxAge(t, node, time.Hour, archives...)
		archive.Restore()
		c.waitUntil("the catch-up has ended", func() bool {
			return c.refusals["s"].Prefix != "" || slices.ContainsFunc(c.events["s"], func(e *nostr.Event) bool { return e.ID == missed.ID })
		})
		received := c.getReceived("s")
		if distinctCount := len(nostr.Union(slices.Clone(received))); distinctCount != len(received) || (!addsArchive && distinctCount != len(events)+1) {
			t.Errorf("addsArchive %t: received %d events, %d of them distinct", addsArchive, len(received), distinctCount)
		}
	}
}

func TestAMissThatSpansAReloadLeavesAuthWorking(t *testing.T) {
	options := mockrelay.Options{PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4, 1059}}, AuthURLs: []string{edge.DefaultPublicURL}}
	archive, node, busy := startArchiveEdgeAndClient(t, edge.Config{Limits: edge.DefaultLimits()}, options)
	busy.authenticateAs(bob)
	// One client takes all of the address's fetch slots, so that the other's miss waits across the reload.
	isRequested, isReleased := make(chan struct{}), make(chan struct{})
	signalRequest, release := sync.OnceFunc(func() { close(isRequested) }), sync.OnceFunc(func() { close(isReleased) })
	defer release()
	archive.OnRequest(nil, func(r mockrelay.Request) {
		if r.Filters[0].Since == 1 {
			signalRequest()
			<-isReleased
		}
	})
	fixture.Check(t, busy.Subscribe("b", slices.Repeat([]nostr.Filter{fixture.Filter(`{"kinds":[4],"since":1}`)}, 32)))
	<-isRequested
	c := connect(t, node)
	fixture.Check(t, c.Subscribe("q", []nostr.Filter{fixture.Filter(`{"kinds":[1059]}`)}))
	time.Sleep(50 * time.Millisecond) // lets the miss start; if it starts later, the test passes trivially
	reloadMaxAge(t, node, time.Hour, archive)
	busy.Close()
	release()
	harness.WaitForFeeds(t, node, true)
	c.waitUntil("the miss has ended", func() bool { _, ok := c.ends["q"]; return ok || c.refusals["q"].Prefix != "" })
	c.authenticateAs(alice)
}

func TestAPurgeDuringAReloadIsApplied(t *testing.T) {
	events := makeNotes(alice, baseTime, 50)
	archive, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{}, events...)
	c.expectQuery(byAuthor(alice), edge.Miss, events...)
	var reloading sync.WaitGroup
	for i, e := range events {
		harness.WaitForFeeds(t, node, true)
		reloading.Go(func() { reloadMaxAge(t, node, time.Duration(i+1)*time.Hour, archive) })
		time.Sleep(time.Duration(i) * 10 * time.Microsecond)
		if count, err := node.Purge(edge.Purge{IDs: []nostr.ID{e.ID}}); count != 1 || err != nil {
			t.Errorf("purge %d dropped %d events, expected 1; error: %v", i, count, err)
		}
		reloading.Wait()
	}
}
