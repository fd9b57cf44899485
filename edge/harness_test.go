package edge_test

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

func TestMain(m *testing.M) {
	// These two libraries' goroutines outlive their Close by a moment.
	goleak.VerifyTestMain(m,
		goleak.IgnoreAnyFunction("github.com/tidwall/buntdb.(*DB).backgroundManager"),
		goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode"))
}

// baseTime is a created_at well in the past.
const baseTime = 1_700_000_000

var alice, bob, carol = fixture.Key(1), fixture.Key(2), fixture.Key(3)

func makeNote(author *nostr.SecretKey, createdAt int64, content string, tags ...[]string) *nostr.Event {
	return fixture.Event(author, 1, createdAt, content, tags...)
}

// makeNotes returns n notes one second apart, in descending created_at from newest.
func makeNotes(author *nostr.SecretKey, newest int64, n int) (events []*nostr.Event) {
	for i := range n {
		events = append(events, makeNote(author, newest-int64(i), "a note"))
	}
	return events
}

// clock is the real time, plus an offset that a test advances.
type clock struct{ offset atomic.Int64 }

func (c *clock) now() time.Time          { return time.Now().Add(time.Duration(c.offset.Load())) }
func (c *clock) advance(d time.Duration) { c.offset.Add(int64(d)) }

func startNode(tb testing.TB, cfg edge.Config) *edge.Node {
	tb.Helper()
	if cfg.Limits == (edge.Limits{}) {
		cfg.Limits.NoRateLimit = true
	}
	if cfg.ArchiveTimeout == 0 {
		cfg.ArchiveTimeout = fixture.Timeout
	}
	node, err := edge.Start(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := node.Close(); err != nil {
			tb.Error(err)
		}
	})
	return node
}

func withArchives(cfg edge.Config, archives ...*mockrelay.Relay) edge.Config {
	cfg.Archives = nil
	for _, a := range archives {
		cfg.Archives = append(cfg.Archives, edge.ArchiveConfig{URL: a.URL()})
	}
	return cfg
}

// startEdge starts an edge and waits for its feeds.
func startEdge(tb testing.TB, cfg edge.Config, archives ...*mockrelay.Relay) *edge.Node {
	tb.Helper()
	node := startNode(tb, withArchives(cfg, archives...))
	harness.WaitForFeeds(tb, node, true)
	return node
}

// hasConnectionState reports whether an archive's feed and its reads are both up, or both
// down. Each connection detects a break, and recovers, by itself.
func hasConnectionState(a edge.ArchiveStatus, up bool) bool {
	return a.FeedUp == up && a.Profile.Connected == up
}

var barriers atomic.Int64

// waitForFeedBarrier waits until the edge has applied all that the archives' feeds have carried.
func waitForFeedBarrier(tb testing.TB, node *edge.Node, archives ...*mockrelay.Relay) {
	tb.Helper()
	harness.WaitForFeeds(tb, node, true)
	c := connect(tb, node)
	defer c.Close()
	c.subscribe("barrier", fixture.Filter(`{"kinds":[29999],"limit":0}`))
	for _, a := range archives {
		// A barrier sent during a break is lost, so each attempt sends a new one.
		var sent []nostr.ID
		var last time.Time
		fixture.WaitUntil(tb, "the feed has caught up", func() bool {
			if time.Since(last) > 50*time.Millisecond {
				barrier := fixture.Event(carol, 29999, barriers.Add(1), "")
				sent, last = append(sent, barrier.ID), time.Now()
				a.Add(barrier)
			}
			return slices.ContainsFunc(c.getReceived("barrier"), func(e *nostr.Event) bool { return slices.Contains(sent, e.ID) })
		})
	}
}

// client is a session whose sink records what it is sent.
type client struct {
	*edge.Session
	tb testing.TB

	mu           sync.Mutex
	events       map[string][]*nostr.Event
	ends         map[string]edge.End
	refusals     map[string]nostr.Refusal
	cursor       string
	challenge    string
	disconnected string
}

func connect(tb testing.TB, node *edge.Node) *client {
	tb.Helper()
	c := &client{tb: tb, events: map[string][]*nostr.Event{}, ends: map[string]edge.End{}, refusals: map[string]nostr.Refusal{}}
	var err error
	if c.Session, err = node.Open(netip.MustParseAddr("127.0.0.1"), sink{c}); err != nil {
		tb.Fatal(err)
	}
	return c
}

func (c *client) withLock(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}

func (c *client) waitUntil(description string, condition func() bool) {
	c.tb.Helper()
	fixture.WaitUntil(c.tb, description, func() (ok bool) {
		c.withLock(func() { ok = condition() })
		return ok
	})
}

type sink struct{ c *client }

func (s sink) Stored(sub string, events []*nostr.Event, end *edge.End) {
	s.c.withLock(func() {
		if s.c.events[sub] = append(s.c.events[sub], events...); end != nil {
			s.c.ends[sub] = *end
		}
	})
}
func (s sink) Live(sub string, e *nostr.Event) { s.Stored(sub, []*nostr.Event{e}, nil) }
func (s sink) Position(_, cursor string)       { s.c.withLock(func() { s.c.cursor = cursor }) }
func (s sink) Closed(sub string, refusal nostr.Refusal) {
	s.c.withLock(func() { s.c.refusals[sub] = refusal })
}
func (s sink) Challenge(challenge, _ string) { s.c.withLock(func() { s.c.challenge = challenge }) }
func (s sink) Backlog() budget.Backlog       { return budget.Backlog{} }
func (s sink) Abandon()                      { s.Disconnect("abandoned") }
func (s sink) Disconnect(reason string)      { s.c.withLock(func() { s.c.disconnected = reason }) }

// request opens a subscription, and waits for its EOSE or its refusal.
func (c *client) request(sub string, filters ...nostr.Filter) (end edge.End, refusal nostr.Refusal) {
	c.tb.Helper()
	c.Unsubscribe(sub)
	c.withLock(func() { delete(c.events, sub); delete(c.ends, sub); delete(c.refusals, sub) })
	if err := c.Subscribe(sub, filters); err != nil {
		return end, nostr.AsRefusal(err)
	}
	c.waitUntil("the stored answer ends", func() (ok bool) {
		end, ok = c.ends[sub]
		refusal = c.refusals[sub]
		return ok || refusal.Prefix != ""
	})
	return end, refusal
}

func (c *client) subscribe(sub string, filters ...nostr.Filter) edge.End {
	c.tb.Helper()
	end, refusal := c.request(sub, filters...)
	if refusal.Prefix != "" {
		c.tb.Fatalf("%v was refused: %v", filters, refusal)
	}
	return end
}

func (c *client) getReceived(sub string) (events []*nostr.Event) {
	c.withLock(func() { events = slices.Clone(c.events[sub]) })
	return events
}

func (c *client) waitForEvent(sub string, e *nostr.Event) {
	c.tb.Helper()
	c.waitUntil("the event arrives", func() bool { return slices.Contains(fixture.IDs(c.events[sub]), e.ID) })
}

func (c *client) query(filters ...nostr.Filter) edge.Answer {
	c.tb.Helper()
	answer, err := c.Query(context.Background(), filters)
	if err != nil {
		c.tb.Fatalf("%v was refused: %v", filters, err)
	}
	return answer
}

// expectQuery checks that a query is answered completely, with those events and that cache status.
func (c *client) expectQuery(f nostr.Filter, status edge.CacheStatus, expected ...*nostr.Event) edge.Answer {
	c.tb.Helper()
	answer := c.query(f)
	expectEvents(c.tb, answer.Events, expected...)
	if !answer.Complete() || answer.Cache != status {
		c.tb.Fatalf("%v: a %v with hints %v, expected a complete %v", f, answer.Cache, answer.Hints.Words(), status)
	}
	return answer
}

func (c *client) publish(e *nostr.Event) nostr.Verdict {
	verdict := make(chan nostr.Verdict, 1)
	c.Publish(e, func(v nostr.Verdict) { verdict <- v })
	return <-verdict
}

func (c *client) mustPublish(events ...*nostr.Event) {
	c.tb.Helper()
	for _, e := range events {
		if verdict := c.publish(e); !verdict.Accepted {
			c.tb.Fatalf("a write was refused: %s", verdict.Message)
		}
	}
}

// authenticateAs triggers a challenge and answers it.
func (c *client) authenticateAs(key *nostr.SecretKey) {
	c.tb.Helper()
	_, _ = c.request("trigger-auth", fixture.Filter(`{"kinds":[1059]}`))
	c.Unsubscribe("trigger-auth")
	var challenge string
	c.waitUntil("a challenge arrives", func() bool { challenge = c.challenge; return challenge != "" })
	answer := fixture.Sign(key, nostr.AuthDraft(edge.DefaultPublicURL, challenge, time.Now().Unix()))
	if verdict := c.Authenticate(context.Background(), answer); !verdict.Accepted {
		c.tb.Fatalf("AUTH was refused: %s", verdict.Message)
	}
}

func expectEvents(tb testing.TB, got []*nostr.Event, expected ...*nostr.Event) {
	tb.Helper()
	if !slices.Equal(fixture.IDs(got), fixture.IDs(expected)) {
		tb.Fatalf("got %d events, expected %d:\n     got %.8s\nwant %.8s", len(got), len(expected), fixture.IDs(got), fixture.IDs(expected))
	}
}
