package archiveclient_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

// recorder is a FeedListener and a Listener that records its calls. An event is recorded as its content.
type recorder struct {
	mu        sync.Mutex
	entries   []string
	stallLock sync.RWMutex // lock it to stall the listener
}

func (d *recorder) record(entry string) {
	d.stallLock.RLock()
	defer d.stallLock.RUnlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.entries = append(d.entries, entry)
}

func (d *recorder) FeedUp(resumed bool) {
	d.record(map[bool]string{false: "up", true: "resumed"}[resumed])
}
func (d *recorder) FeedDown() { d.record("down") }
func (d *recorder) FeedEvents(events []*nostr.Event) {
	for _, e := range events {
		d.Event(e)
	}
}
func (d *recorder) Event(e *nostr.Event)   { d.record(e.Content()) }
func (d *recorder) EOSE(hints nostr.Hints) { d.record(fmt.Sprint("eose", hints.Words())) }
func (d *recorder) Closed(err error)       { d.record("closed:" + string(nostr.AsRefusal(err).Prefix)) }

func (d *recorder) getEntries() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.entries)
}

// expectEntries waits for the next entries, and removes them.
func (d *recorder) expectEntries(t *testing.T, expected ...string) {
	t.Helper()
	fixture.WaitUntil(t, fmt.Sprintf("the listener has recorded %.10q", expected[:min(len(expected), 8)]), func() bool { return len(d.getEntries()) >= len(expected) })
	if got := d.getEntries()[:len(expected)]; !slices.Equal(got, expected) {
		t.Fatalf("the listener recorded %.20q, expected %.20q", got, expected)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.entries = d.entries[len(expected):]
}

// testArchive is an archive client running against a mock relay.
type testArchive struct {
	*archiveclient.Archive
	relay *mockrelay.Relay
	feed  *recorder
}

func startArchive(t *testing.T, options mockrelay.Options, cfg archiveclient.Config) testArchive {
	t.Helper()
	return runArchive(t, mockrelay.Start(t, options), cfg)
}

func runArchive(t *testing.T, relay *mockrelay.Relay, cfg archiveclient.Config) testArchive {
	t.Helper()
	if cfg.URL == "" {
		cfg.URL = relay.URL()
	}
	if cfg.Timeout == 0 {
		cfg.Timeout = fixture.Timeout
	}
	r := testArchive{archiveclient.New(cfg), relay, &recorder{}}
	var running sync.WaitGroup
	running.Go(func() { r.Run(t.Context(), r.feed) })
	t.Cleanup(running.Wait)
	<-r.Ready()
	return r
}

func (r testArchive) fetchPage(t *testing.T, f nostr.Filter) archiveclient.Page {
	t.Helper()
	page, err := r.Fetch(fixture.NewContext(t), f)
	if err != nil {
		t.Errorf("fetching %.80s: %v", f, err)
	}
	return page
}

// expectRelayResult checks that a fetch gives the relay's true answer, and does not call it incomplete.
func (r testArchive) expectRelayResult(t *testing.T, f nostr.Filter, keys ...nostr.PubKey) {
	t.Helper()
	page, expected := r.fetchPage(t, f), r.relay.Matching(f, keys...)
	if !slices.Equal(fixture.IDs(page.Events), fixture.IDs(expected)) || page.Hints.Has(nostr.Incomplete) {
		t.Errorf("%.80s gave %d events %v, expected %d", f, len(page.Events), page.Hints.Words(), len(expected))
	}
}

// isQuery reports whether q is a test's request, as opposed to the feed, its baseline or a sentinel.
func isQuery(q mockrelay.Request) bool {
	f := q.Filters[0]
	return !q.Feed && f.String() != `{"limit":20}` && !slices.Equal(f.IDs, []nostr.ID{{}})
}

func countQueries(counters mockrelay.Counters) int {
	return len(slices.DeleteFunc(slices.Clone(counters.Fetches), func(q mockrelay.Request) bool { return !isQuery(q) }))
}

// stallFetches holds every fetch at the relay until the returned function is called.
func (r testArchive) stallFetches(t *testing.T) (release func()) {
	held, release := context.WithCancel(t.Context())
	r.relay.OnRequest(func(q mockrelay.Request) {
		if isQuery(q) {
			<-held.Done()
		}
	}, nil)
	return release
}

func (r testArchive) dialDedicated(t *testing.T, onChallenge func(string)) *archiveclient.Conn {
	t.Helper()
	c, err := r.Dial(t.Context(), nil, onChallenge)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close(); <-c.Done() })
	return c
}

// runConcurrently runs n calls at once, and returns a function that waits for them.
func runConcurrently(n int, call func(i int)) (wait func()) {
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { call(i) })
	}
	return calls.Wait
}

// newNote is unsigned, which neither Relay.Add nor the client checks.
func newNote(at int, content string) *nostr.Event {
	return nostr.Draft{Kind: 1, CreatedAt: int64(at), Content: content}.Unsigned(nostr.PubKey{1})
}

func newNotes(n int) (events []*nostr.Event) {
	for i := range n {
		events = append(events, newNote(i+1, fmt.Sprint(i)))
	}
	return events
}

func newSignedNote(content string) *nostr.Event {
	return fixture.Event(fixture.Key(1), 1, 100, content)
}

func newPadding(n int) string { return strings.Repeat("x", n) }

// newAuthorsFilter is a filter of about 67 bytes an author.
func newAuthorsFilter(n int) nostr.Filter {
	f := nostr.All()
	for i := range n {
		f.Authors = append(f.Authors, nostr.PubKey{1, byte(i >> 8), byte(i)})
	}
	return f
}

func newRelayInfo(limits nostr.Limitation) nostr.RelayInfo {
	return nostr.RelayInfo{Limitation: limits}
}

func expectRefusal(t *testing.T, err error, prefix nostr.Prefix) {
	t.Helper()
	if refusal, ok := errors.AsType[nostr.Refusal](err); !ok || refusal.Prefix != prefix {
		t.Fatalf("got %v, expected a refusal as %s", err, prefix)
	}
}

func expectError(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Fatalf("got %v, expected %v", err, expected)
	}
}
