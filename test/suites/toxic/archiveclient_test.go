package toxic_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/suites/toxic"
)

func TestMain(m *testing.M) {
	// toxiproxy can leak a toxic's goroutine when its link closes.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/Shopify/toxiproxy/v2/toxics.(*ToxicStub).Run"))
}

// pongTimeout is twice the longest stall expected of a loaded machine.
const pongTimeout = 4 * time.Second

// feedRecorder queues "up", "resumed", "down" and the content of each event.
type feedRecorder chan string

func (r feedRecorder) FeedUp(resumed bool) {
	r <- map[bool]string{false: "up", true: "resumed"}[resumed]
}
func (r feedRecorder) FeedDown() { r <- "down" }
func (r feedRecorder) FeedEvents(events []*nostr.Event) {
	for _, e := range events {
		r <- e.Content()
	}
}

func (r feedRecorder) expectEntries(t *testing.T, entries ...string) {
	t.Helper()
	for _, expected := range entries {
		select {
		case actual := <-r:
			if actual != expected {
				t.Fatalf("feed entry is %.20q, expected %.20q", actual, expected)
			}
		case <-time.After(fixture.Timeout):
			t.Fatalf("timed out waiting for feed entry %.20q", expected)
		}
	}
}

// proxiedArchive is an archive client that reaches a mock relay through toxiproxy.
type proxiedArchive struct {
	*archiveclient.Archive
	relay *mockrelay.Relay
	link  *toxic.Link
	feed  feedRecorder
}

func startProxiedArchive(t *testing.T, config archiveclient.Config) proxiedArchive {
	t.Helper()
	relay := mockrelay.Start(t, mockrelay.Options{})
	link := toxic.NewLink(t, relay.Addr())
	config.URL = link.URL
	a := proxiedArchive{archiveclient.New(config), relay, link, make(feedRecorder, 1000)}
	var group sync.WaitGroup
	group.Go(func() { a.Run(t.Context(), a.feed) })
	t.Cleanup(group.Wait)
	<-a.Ready()
	a.feed.expectEntries(t, "up")
	return a
}

// expectAllEvents asserts that page is complete and equals the relay's contents.
func (a proxiedArchive) expectAllEvents(t *testing.T, page archiveclient.Page) {
	t.Helper()
	expected := a.relay.Matching(nostr.All())
	if !slices.Equal(fixture.IDs(page.Events), fixture.IDs(expected)) || page.Hints.Has(nostr.Incomplete) {
		t.Errorf("page has %d events and hints %v, expected %d events", len(page.Events), page.Hints.Words(), len(expected))
	}
}

func newNote(createdAt int64, content string) *nostr.Event {
	return fixture.Event(fixture.Key(1), 1, createdAt, content)
}

func TestRequestTimeoutOnSlowLinkKeepsConnection(t *testing.T) {
	t.Parallel()
	a := startProxiedArchive(t, archiveclient.Config{Timeout: 50 * time.Millisecond})
	a.relay.Add(newNote(1, ""), newNote(2, ""), newNote(3, ""))
	a.link.Slow(300 * time.Millisecond)
	// A machine stall can fail one attempt. A client that closes the connection fails all.
	var page archiveclient.Page
	fixture.WaitUntil(t, "a fetch times out and the next, with a longer deadline, succeeds", func() bool {
		_, err := a.Fetch(t.Context(), nostr.All())
		if !errors.Is(err, context.DeadlineExceeded) {
			return false
		}
		page, err = a.Fetch(fixture.NewContext(t), nostr.All())
		return err == nil
	})
	a.expectAllEvents(t, page)
}

func TestPongsDelayedByThrottledTransferKeepConnection(t *testing.T) {
	t.Parallel()
	a := startProxiedArchive(t, archiveclient.Config{Timeout: pongTimeout, PingInterval: 50 * time.Millisecond})
	a.link.Throttle(20)
	content := strings.Repeat("x", 110_000) // 5.5 s at that rate, which exceeds pongTimeout
	a.relay.Add(newNote(1, content), newNote(2, "next"))
	a.feed.expectEntries(t, content, "next")
}

func TestHalfOpenConnectionIsDetectedAndReplaced(t *testing.T) {
	t.Parallel()
	a := startProxiedArchive(t, archiveclient.Config{Timeout: pongTimeout, PingInterval: 50 * time.Millisecond})
	dedicated, err := a.Dial(t.Context(), nil, nil)
	fixture.Check(t, err)
	t.Cleanup(func() { dedicated.Close(); <-dedicated.Done() })
	restore := a.link.HalfOpen()
	a.feed.expectEntries(t, "down")
	fixture.WaitUntil(t, "the pooled and the dedicated connection are closed", func() bool {
		return !a.Profile().Connected && dedicated.Err() != nil
	})
	restore()
	a.feed.expectEntries(t, "up")
	a.relay.Add(newNote(1, "live"))
	a.feed.expectEntries(t, "live")
	fixture.WaitUntil(t, "the pool has reconnected", func() bool { return a.Profile().Connected })
	page, err := a.Fetch(fixture.NewContext(t), nostr.All())
	fixture.Check(t, err)
	a.expectAllEvents(t, page)
}
