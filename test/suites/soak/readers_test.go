package soak_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/coder/websocket"

	"github.com/perch/perch/client"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

const (
	queryInterval  = 100 * time.Millisecond
	beaconInterval = 100 * time.Millisecond
	// maxLimit is more than the archive ever holds.
	maxLimit = 5000
)

type queryFunc func(context.Context, nostr.Filter) (testclient.Result, error)

// checkQuery checks one answer against the model, and reports whether it was complete.
func (s *soak) checkQuery(ctx context.Context, n *node, query queryFunc, f nostr.Filter) bool {
	ctx, cancel := context.WithTimeout(ctx, fixture.Timeout)
	defer cancel()
	in := window{started: time.Now()}
	in.horizon = n.computeHorizon(in.started)
	actual, err := query(ctx, f)
	in.ended = time.Now()
	_, refused := errors.AsType[nostr.Refusal](err)
	problem, _ := errors.AsType[*client.Problem](err)
	switch {
	case refused || problem != nil || errors.Is(err, context.DeadlineExceeded):
		s.fail("%s did not answer %v: %v", n.name, f, err)
		return false
	case err != nil:
		s.incrementCounter("queries cut off")
		return false
	case actual.IsComplete():
		s.incrementCounter("complete answers checked")
	default:
		s.incrementCounter("incomplete answers")
	}
	if err := s.model.checkResult(&f, actual, in); err != nil {
		s.fail("%s, allowed to be %v late, took %v over a wrong answer of %d events, %v, to %v: %v",
			n.name, in.started.Sub(in.horizon), in.ended.Sub(in.started), len(actual.Events), actual.Hints.Words(), f, err)
	}
	return actual.IsComplete()
}

// drawFilter prefers a few authors, so that there are hits as well as misses.
func (s *soak) drawFilter(rng *rand.Rand) nostr.Filter {
	f := nostr.All()
	f.Limit = pickRandom(rng, []int{1, 5, 20, 20, 100})
	authors := func(n int) (keys []nostr.PubKey) {
		for range n {
			keys = append(keys, s.authors[rng.IntN(1+rng.IntN(len(s.authors)))].PubKey())
		}
		return keys
	}
	switch rng.IntN(8) {
	case 0:
		f.IDs, f.Limit = append(s.model.sampleIDs(5), newAbsentID(rng.Int())), 10
	case 1:
		f.Authors, f.Kinds = authors(4), []nostr.Kind{kindProfile, kindArticle}
	case 2:
		f.Tags = topic(rng.IntN(soakTopics)).newFilter().Tags
	case 3:
		f.Kinds = []nostr.Kind{pickRandom(rng, []nostr.Kind{kindNote, kindArticle, nostr.KindDeletion})}
	case 4:
		f.Authors = authors(1)
	default:
		f.Authors, f.Kinds = authors(1+rng.IntN(6)), []nostr.Kind{kindNote}
	}
	switch now := time.Now().Unix(); rng.IntN(6) {
	case 0:
		f.Since = now - rng.Int64N(30)
	case 1:
		f.Until = now - rng.Int64N(300)
	}
	f.Normalize()
	return f
}

// runReader queries a node over both transports, and now and then from a new connection.
func (s *soak) runReader(ctx context.Context, rng *rand.Rand, n *node) {
	l := &reconnectingClient{node: n}
	defer l.close()
	for s.pause(ctx, queryInterval) {
		s.checkQuery(ctx, n, pickRandom(rng, []queryFunc{l.query, l.query, n.queryHTTP}), s.drawFilter(rng))
		if rng.IntN(10) == 0 {
			l.close()
		}
	}
}

// watchBeacons measures an edge's delay.
func (s *soak) watchBeacons(ctx context.Context, n *node) {
	l := &reconnectingClient{node: n}
	defer l.close()
	for s.pause(ctx, beaconInterval) {
		conn, err := l.connect(ctx)
		if err != nil {
			continue
		}
		sub := conn.OpenSubscription(ctx, fixture.Filter(`{"kinds":[%d],"limit":0}`, kindBeacon))
		for conn.IsConnected() && s.pause(ctx, beaconInterval/2) {
			if beacons := sub.GetEvents(); len(beacons) > 0 {
				since, _ := time.ParseDuration(beacons[len(beacons)-1].Content())
				n.beacon.Store(new(s.startedAt.Add(since)))
			}
		}
	}
}

// subscriber holds a long subscription on one node.
type subscriber struct {
	node *node

	mu     sync.Mutex
	filter nostr.Filter
	sub    *testclient.Subscription // nil between two
}

// runSubscriber replaces the subscription when its node dies, and otherwise after some
// minutes: long enough to have been sent more than an edge remembers sending.
func (s *soak) runSubscriber(ctx context.Context, rng *rand.Rand, l *subscriber, authors int) {
	connection := &reconnectingClient{node: l.node}
	defer connection.close()
	for s.pause(ctx, queryInterval) {
		conn, err := connection.connect(ctx)
		if err != nil {
			continue
		}
		f := nostr.All()
		f.Limit = maxLimit
		for _, i := range rng.Perm(len(s.authors))[:authors] {
			f.Authors = append(f.Authors, s.authors[i].PubKey())
		}
		f.Normalize()
		sub := conn.OpenSubscription(ctx, f)
		l.set(f, sub)
		lifetime, cancel := context.WithTimeout(ctx, 4*time.Minute+time.Duration(rng.Int64N(int64(time.Minute))))
		if why, err := sub.WaitForClosed(lifetime); err == nil {
			s.fail("%s closed a long subscription, whose limit excludes no event: %v", l.node.name, why)
		}
		cancel()
		l.set(f, nil)
		connection.close()
		s.addToCounter("events on long subscriptions", len(sub.GetEvents()))
		if err := checkMatchingAndUnique(&f, sub.GetEvents()); err != nil {
			s.fail("on a long subscription to %s: %v", l.node.name, err)
		}
	}
}

func (l *subscriber) set(f nostr.Filter, sub *testclient.Subscription) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.filter, l.sub = f, sub
}

// checkCaughtUp returns an error while the subscription lacks an event that stands
// and was acknowledged before then.
func (l *subscriber) checkCaughtUp(m *model, then time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sub == nil {
		return fmt.Errorf("%s has no long subscription", l.node.name)
	}
	now := time.Now()
	err := m.checkNoneMissing(l.sub.GetEvents(), window{then, now, now}, func(w *write) bool { return l.filter.Match(w.event) })
	if err != nil {
		return fmt.Errorf("a long subscription to %s: %w", l.node.name, err)
	}
	return nil
}

// runFaultyClients is the clients that a node should shrug off: those who send garbage,
// leave in mid-answer, or subscribe and never read.
func (s *soak) runFaultyClients(ctx context.Context, rng *rand.Rand, n *node) {
	const stalledAtOnce = 2
	var stalled []*websocket.Conn
	defer func() {
		for _, conn := range stalled {
			_ = conn.CloseNow()
		}
	}()
	for round := 0; s.pause(ctx, 500*time.Millisecond); round++ {
		if n.down.Load() {
			continue
		}
		conn, _, err := testclient.DialWebSocket(ctx, fixture.AddHintsParameter(n.url), websocket.DialOptions{})
		if err != nil {
			continue
		}
		send := func(message []byte) { _ = conn.Write(ctx, websocket.MessageText, message) } // the node may disconnect
		if round%40 == 0 {
			for i := range 20 {
				send(nostr.AppendRequest(nil, nostr.VerbReq, fmt.Sprint(i), fixture.Filter(`{"limit":5}`)))
			}
			s.incrementCounter("stalled readers")
			if stalled = append(stalled, conn); len(stalled) <= stalledAtOnce {
				continue
			}
			conn, stalled = stalled[0], stalled[1:]
		} else {
			send(pickRandom(rng, listMalformedMessages("junk")))
			send(nostr.AppendRequest(nil, nostr.VerbReq, "abandoned", s.drawFilter(rng)))
			s.incrementCounter("connections that sent garbage and left")
		}
		_ = conn.CloseNow()
	}
}
