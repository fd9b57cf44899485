package soak_test

import (
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

// startArchiveWithTopics holds one note on each of n topics.
func startArchiveWithTopics(t *testing.T, n topic, options mockrelay.Options) (archive *mockrelay.Relay, notes []*nostr.Event) {
	author := fixture.Key(1)
	for tp := range n {
		notes = append(notes, tp.newNote(author, baseTime, ""))
	}
	archive = mockrelay.Start(t, options)
	archive.Add(notes...)
	return archive, notes
}

// blockFetches makes the archive answer nothing until release is called.
func blockFetches(t *testing.T, archive *mockrelay.Relay) (release func()) {
	release = sync.OnceFunc(injectHang(archive, nil))
	t.Cleanup(release)
	return release
}

// waitForRoundTrip returns once the node has read all that was sent before.
func waitForRoundTrip(t *testing.T, s *testclient.Client) {
	t.Helper()
	_, err := s.TryQuery(fixture.NewContext(t), fixture.Filter(`{"kinds":[99999],"limit":0}`))
	fixture.Check(t, err)
}

func TestAFloodOfRandomIdsDoesNotStarveAnotherClientsMiss(t *testing.T) {
	t.Parallel()
	// Each flood takes hundreds of fetches. They stay unanswered until the other
	// client has asked too, so what counts is its place in line, not the time.
	const mostAhead = 100
	for name, flood := range map[string]struct {
		connections, requests, filters, ids int
		abandon                             bool
	}{
		"many requests":      {4, 128, 1, 1, false},
		"many filters":       {1, 32, 16, 1, false},
		"many ids":           {1, 16, 1, 8000, false},
		"abandoned requests": {16, 32, 1, 1, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			archive, notes := startArchiveWithTopics(t, 1, mockrelay.Options{Hints: true, ReplyDelay: 50 * time.Millisecond})
			node := startEdge(t, edge.Config{}, archive.URL())
			release := blockFetches(t, archive)

			asked := 0
			absent := func() nostr.Filter {
				ids := make([]nostr.ID, flood.ids)
				for i := range ids {
					ids[i] = newAbsentID(asked)
					asked++
				}
				f := nostr.ByIDs(ids...)
				f.Limit = len(ids)
				return f
			}
			for range flood.connections {
				flooder := connectClient(t, node.URL, "192.0.2.1")
				for range flood.requests {
					filters := make([]nostr.Filter, flood.filters)
					for i := range filters {
						filters[i] = absent()
					}
					flooder.OpenSubscription(t.Context(), filters...)
				}
				if waitForRoundTrip(t, flooder); flood.abandon {
					flooder.Close()
				}
			}
			waitingCount := flood.connections * flood.requests
			if flood.abandon {
				waitingCount = 0
			}
			node.WaitForMetric(waitingCount, "perch_waiting_queries")
			other := connectClient(t, node.URL, "192.0.2.2")
			miss := other.OpenSubscription(t.Context(), topic(0).newFilter())
			// A round trip would show only that the REQ was read, not that its fetch has started.
			node.WaitForMetric(waitingCount+1, "perch_waiting_queries")
			release()

			expectResult(t, miss, notes...)
			ahead := slices.IndexFunc(archive.Counters().Fetches, func(r mockrelay.Request) bool { return r.Filters[0].IDs == nil })
			if ahead < 1 || ahead > mostAhead {
				t.Errorf("the miss waited behind %d of the flood's fetches, expected 1 to %d", ahead, mostAhead)
			}
		})
	}
}

func TestAMobileClientOpensAHundredColdSubscriptionsAtOnce(t *testing.T) {
	t.Parallel()
	archive, notes := startArchiveWithTopics(t, 100, mockrelay.Options{MaxSubscriptions: 20})
	node := startEdge(t, edge.Config{}, archive.URL())
	release := blockFetches(t, archive)
	client := connectClient(t, node.URL, "192.0.2.1")
	var subs []*testclient.Subscription
	for tp := range topic(len(notes)) {
		subs = append(subs, client.OpenSubscription(t.Context(), tp.newFilter()))
	}
	node.WaitForMetric(len(subs), "perch_waiting_queries")
	release()
	for i, sub := range subs {
		expectResult(t, sub, notes[i])
	}
}

func TestFiveHundredUsersBehindOneAddressAreNotRefused(t *testing.T) {
	t.Parallel()
	const users, subscriptionsEach = 500, 5
	archive, notes := startArchiveWithTopics(t, 50, mockrelay.Options{Hints: true})
	node := startEdge(t, edge.Config{}, archive.URL())
	author := fixture.Key(2)
	sockets, reactions := make([]*testclient.Client, users), make([]*nostr.Event, users)
	for i := range users {
		sockets[i], reactions[i] = connectClient(t, node.URL, "192.0.2.1"), fixture.Event(author, 7, baseTime+int64(i), "+")
	}
	var subs []*testclient.Subscription
	var writes errgroup.Group
	ctx := fixture.NewContext(t)
	for i, user := range sockets {
		for range subscriptionsEach {
			subs = append(subs, user.OpenSubscription(ctx, topic(len(subs)%len(notes)).newFilter()))
		}
		writes.Go(func() error { return user.TryPublish(ctx, reactions[i]) })
	}
	fixture.Check(t, writes.Wait())
	for i, sub := range subs {
		expectResult(t, sub, notes[i%len(notes)])
	}
	if refusals := node.GetMetric("perch_refusals_total"); refusals != 0 {
		t.Errorf("%d refusals were counted", refusals)
	}
}

func TestAnOverloadedEdgeShedsMissesServesHitsAndRecovers(t *testing.T) {
	t.Parallel()
	const mostClients = 100
	archive, notes := startArchiveWithTopics(t, 3, mockrelay.Options{Hints: true})
	const hot, stuck, later = topic(0), topic(1), topic(2)
	limits := edge.DefaultLimits()
	limits.NoRateLimit = true
	// With no timeout to end a wait, an early answer can only have been shed.
	node := startEdge(t, edge.Config{Limits: limits, ArchiveTimeout: time.Hour}, archive.URL())
	user := connectClient(t, node.URL, "")
	expectResult(t, user.OpenSubscription(t.Context(), hot.newFilter()), notes[hot])

	release := blockFetches(t, archive)
	var subscriptions []*testclient.Subscription
	for clients := 0; node.GetMetric("perch_refusals_total") == 0; clients++ {
		if clients == mostClients {
			t.Fatalf("%d queries wait for the archive, and none is shed", node.GetMetric("perch_waiting_queries"))
		}
		client := connectClient(t, node.URL, "")
		for range limits.MaxSubscriptions {
			subscriptions = append(subscriptions, client.OpenSubscription(t.Context(), stuck.newFilter()))
		}
		fixture.WaitUntil(t, "each query waits or is shed", func() bool {
			return node.GetMetric("perch_waiting_queries")+node.GetMetric("perch_refusals_total") >= len(subscriptions)
		})
	}
	shed := user.OpenSubscription(t.Context(), later.newFilter())
	if actual, err := shed.WaitForResult(fixture.NewContext(t)); err != nil || actual.IsComplete() {
		t.Fatalf("a miss at overload got hints %v and error %v, expected an incomplete answer", actual.Hints.Words(), err)
	}
	expectResult(t, user.OpenSubscription(t.Context(), hot.newFilter()), notes[hot])

	release()
	served := 0
	for _, sub := range subscriptions {
		actual, err := sub.WaitForResult(fixture.NewContext(t))
		if fixture.Check(t, err); actual.IsComplete() {
			expectResult(t, sub, notes[stuck])
			served++
		}
	}
	if shed := len(subscriptions) - served; shed > limits.MaxSubscriptions {
		t.Errorf("%d queries were answered incompletely, though only the last client's were over the bound", shed)
	}
	node.WaitForMetric(0, "perch_waiting_queries")
	expectResult(t, user.OpenSubscription(t.Context(), later.newFilter()), notes[later])
}
