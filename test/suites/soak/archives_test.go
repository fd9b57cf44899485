package soak_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/suites/toxic"
	"github.com/perch/perch/test/testclient"
)

const (
	shortTimeout = 300 * time.Millisecond
	// Each archive starts with notesEach notes on each of topicsAsked topics.
	topicCount, notesPerTopic = 6, 8
)

// archiveFault makes an archive, or the link to it, fail until restore is called.
type archiveFault func(archive *mockrelay.Relay, l *toxic.Link) (restore func())

func listArchiveFaults() map[string]archiveFault {
	return map[string]archiveFault{
		"slow":          func(_ *mockrelay.Relay, l *toxic.Link) func() { return l.Slow(2 * shortTimeout) },
		"half-open":     func(_ *mockrelay.Relay, l *toxic.Link) func() { return l.HalfOpen() },
		"cut mid-frame": func(_ *mockrelay.Relay, l *toxic.Link) func() { return l.Truncate(5000) },
		"flapping":      injectDisconnects,
		"silent":        injectHang,
		"lying":         injectUndeclaredLimits,
		"garbage":       injectMalformedMessages,
		"unasked":       injectUnsolicitedMessages,
		"flooding":      injectFlood,
	}
}

// onFetch calls do between the computing of each answer and its sending.
func onFetch(archive *mockrelay.Relay, do func(mockrelay.Request)) (restore func()) {
	archive.OnRequest(nil, func(r mockrelay.Request) {
		if !r.Feed {
			do(r)
		}
	})
	return func() { archive.OnRequest(nil, nil) }
}

func injectDisconnects(archive *mockrelay.Relay, _ *toxic.Link) func() {
	var fetches atomic.Int64
	return onFetch(archive, func(mockrelay.Request) {
		if fetches.Add(1)%5 == 0 {
			archive.Cut()
			archive.Restore()
		}
	})
}

// injectHang answers pings and nothing else.
func injectHang(archive *mockrelay.Relay, _ *toxic.Link) func() {
	restored := make(chan struct{})
	onFetch(archive, func(mockrelay.Request) { <-restored })
	return func() { close(restored) }
}

func injectUndeclaredLimits(archive *mockrelay.Relay, _ *toxic.Link) func() {
	archive.Set(func(o *mockrelay.Options) { o.PageCap, o.MaxSubscriptions, o.ReplyDelay = 3, 2, 5*time.Millisecond })
	return func() { archive.Set(func(o *mockrelay.Options) { o.PageCap, o.MaxSubscriptions = 0, 0 }) }
}

func injectMalformedMessages(archive *mockrelay.Relay, _ *toxic.Link) func() {
	return onFetch(archive, func(r mockrelay.Request) {
		for _, junk := range listMalformedMessages(r.Sub) {
			archive.Reply(r, junk)
		}
	})
}

// listMalformedMessages is malformed from a client and from a relay alike.
func listMalformedMessages(sub string) [][]byte {
	return [][]byte{
		[]byte("<html>502 Bad Gateway</html>"), []byte("[]"), []byte(`["EOSE"]`), []byte(`["WHAT",1]`), []byte(`["OK",null]`),
		fmt.Appendf(nil, `["EVENT",%q,{"id":1}]`, sub), fmt.Appendf(nil, `["REQ",%q,{"kinds":`, sub),
		slices.Repeat([]byte("["), 5000),
	}
}

func injectUnsolicitedMessages(archive *mockrelay.Relay, _ *toxic.Link) func() {
	otherAuthor := fixture.Key(9)
	var absentEvents []*nostr.Event
	for tp := range topic(topicCount) {
		absentEvents = append(absentEvents, tp.newNote(otherAuthor, baseTime, "not in the archive"))
	}
	return onFetch(archive, func(r mockrelay.Request) {
		archive.Reply(r, nostr.AppendEOSE(nil, "nobody's", nostr.Finish))
		archive.Reply(r, nostr.AppendOK(nil, newAbsentID(0), nostr.Verdict{Accepted: true}))
		for _, e := range absentEvents {
			archive.Reply(r, nostr.AppendEvent(nil, "nobody's", e))
			if nostr.MatchAny(r.Filters, e) {
				e = nostr.Draft{Kind: 1, CreatedAt: baseTime, Tags: slices.Collect(e.AllTags()), Content: "forged"}.Unsigned(e.PubKey)
			}
			archive.Reply(r, nostr.AppendEvent(nil, r.Sub, e))
		}
	})
}

// injectFlood sends more than the edge's cache and journal hold in the middle of each of the first fetches.
func injectFlood(archive *mockrelay.Relay, _ *toxic.Link) func() {
	var floods atomic.Int64
	spammer := fixture.Key(9)
	return onFetch(archive, func(mockrelay.Request) {
		if flood := floods.Add(1); flood <= 4 {
			for i := range int64(30) {
				archive.Add(fixture.Event(spammer, 1, baseTime+100*flood+i, newPadding(40_000)))
			}
		}
	})
}

// twoArchives is an edge in front of a healthy archive and a faulty one.
type twoArchives struct {
	t         *testing.T
	good, bad *mockrelay.Relay
	client    *testclient.Client
}

// queryAllTopics queries every topic at once, and fails the test on a wrong result.
func (w *twoArchives) queryAllTopics() (haveGood, complete bool) {
	ctx := fixture.NewContext(w.t)
	var subs []*testclient.Subscription
	for tp := range topic(topicCount) {
		subs = append(subs, w.client.OpenSubscription(ctx, tp.newFilter()))
	}
	haveGood, complete = true, true
	for tp, sub := range subs {
		f := topic(tp).newFilter()
		actual, err := sub.WaitForResult(ctx)
		fixture.Check(w.t, err)
		sub.Close(ctx)
		fixture.Check(w.t, checkMatchingAndUnique(&f, actual.Events))
		good := w.good.Matching(f)
		expected := slices.Concat(good, w.bad.Matching(f))
		if !containsAll(expected, actual.Events) {
			w.t.Fatalf("%v: the answer has an event that no archive holds", f)
		}
		if actual.IsComplete() && len(actual.Events) != len(expected) {
			w.t.Fatalf("%v: %d of %d events passed for a complete answer", f, len(actual.Events), len(expected))
		}
		haveGood, complete = haveGood && containsAll(actual.Events, good), complete && actual.IsComplete()
	}
	return haveGood, complete
}

func containsAll(events, expected []*nostr.Event) bool {
	return !slices.ContainsFunc(expected, func(e *nostr.Event) bool { return !containsEvent(events, e) })
}

func TestFaultyArchiveCausesNoWrongResultAndDoesNotAffectAnother(t *testing.T) {
	t.Parallel()
	alice, bob := fixture.Key(1), fixture.Key(2)
	rng := rand.New(rand.NewPCG(1, 1))
	var onGood, onBad []*nostr.Event
	for tp := range topic(topicCount) {
		for i := range int64(notesPerTopic) {
			onGood = append(onGood, tp.newNote(alice, baseTime-10*i-rng.Int64N(10), ""))
			onBad = append(onBad, tp.newNote(bob, baseTime-10*i-rng.Int64N(10), ""))
		}
	}
	highLimits := nostr.RelayInfo{Limitation: nostr.Limitation{MaxLimit: 5000, MaxSubscriptions: 1000}}
	for name, injectFault := range listArchiveFaults() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := &twoArchives{t: t, good: mockrelay.Start(t, mockrelay.Options{}), bad: mockrelay.Start(t, mockrelay.Options{Info: highLimits})}
			w.good.Add(onGood...)
			w.bad.Add(onBad...)
			l := toxic.NewLink(t, w.bad.Addr())
			node := startEdge(t, edge.Config{ArchiveTimeout: shortTimeout, CacheSize: 1 << 20}, l.URL, w.good.URL())
			w.client = connectClient(t, node.URL, "")
			liveTopic := topic(topicCount)
			listener := w.client.OpenSubscription(t.Context(), liveTopic.newFilter())

			restore := sync.OnceFunc(injectFault(w.bad, l))
			defer restore()
			w.queryAllTopics() // cold, and then with whatever that left in the cache
			fixture.WaitUntil(t, "answers have all of the good archive's events", func() bool { haveGood, _ := w.queryAllTopics(); return haveGood })
			written, missed := liveTopic.newNote(alice, baseTime, "written meanwhile"), liveTopic.newNote(bob, baseTime, "gained meanwhile")
			w.bad.Add(missed)
			fixture.WaitUntil(t, "a write is accepted", func() bool { return w.client.TryPublish(fixture.NewContext(t), written) == nil })
			fixture.WaitUntil(t, "the write reaches a subscriber", func() bool { return listener.HasEvent(written) })

			restore()
			fixture.WaitUntil(t, "answers are complete again", func() bool { _, complete := w.queryAllTopics(); return complete })
			fixture.WaitUntil(t, "the subscriber has what the bad archive gained", func() bool { return listener.HasEvent(missed) })
			if actual := listener.GetEvents(); len(actual) != 2 {
				t.Errorf("the subscriber got %d events, expected each of two once", len(actual))
			}
		})
	}
}

func TestAReturningArchiveIsAskedForHundredsOfSubscriptionsAFewAtATime(t *testing.T) {
	t.Parallel()
	const subscriptions, mostAtOnce = 300, 20
	// The archive allows them all at once, so only the edge's own pacing holds them back.
	archive := mockrelay.Start(t, mockrelay.Options{
		Hints: true, Info: nostr.RelayInfo{Limitation: nostr.Limitation{MaxSubscriptions: 1000}},
	})
	node := startEdge(t, edge.Config{}, archive.URL())
	var subs []*testclient.Subscription
	var client *testclient.Client
	for tp := range topic(subscriptions) {
		if tp%10 == 0 {
			client = connectClient(t, node.URL, fmt.Sprintf("192.0.2.%d", tp/10))
		}
		subs = append(subs, client.OpenSubscription(t.Context(), tp.newFilter()))
	}
	for _, sub := range subs {
		expectResult(t, sub)
	}

	archive.Cut()
	harness.WaitForFeeds(t, node.Node, false)
	var missed []*nostr.Event
	author := fixture.Key(1)
	for tp := range topic(subscriptions) {
		missed = append(missed, tp.newNote(author, baseTime, ""))
	}
	archive.Add(missed...)
	archive.Set(func(o *mockrelay.Options) { o.ReplyDelay = 20 * time.Millisecond })
	archive.ResetCounters()
	archive.Restore()

	for i, sub := range subs {
		fixture.WaitUntil(t, "each subscription has what it missed", func() bool { return sub.HasEvent(missed[i]) })
	}
	if peak := archive.Counters().PeakSubscriptions; peak == 0 || peak > mostAtOnce {
		t.Errorf("the archive had %d requests open at once, expected 1 to %d", peak, mostAtOnce)
	}
}

func TestABusySubscriptionStillGetsABackdatedEventThatItMissedInABreak(t *testing.T) {
	t.Parallel()
	const sent = 2500 // more than a subscription remembers one by one
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	node := startEdge(t, edge.Config{}, archive.URL())
	author, f := fixture.Key(1), topic(0).newFilter()
	sub := connectClient(t, node.URL, "").OpenSubscription(t.Context(), f)
	expectResult(t, sub)
	now := time.Now().Unix()
	for i := range int64(sent) {
		archive.Add(topic(0).newNote(author, now-sent+i, ""))
	}
	fixture.WaitUntil(t, "the live events have come", func() bool { return len(sub.GetEvents()) == sent })

	archive.Cut()
	harness.WaitForFeeds(t, node.Node, false)
	backdated := topic(0).newNote(author, now-3600, "")
	archive.Add(backdated)
	archive.Restore()
	fixture.WaitUntil(t, "the subscription has the backdated event", func() bool { return sub.HasEvent(backdated) })
	fixture.Check(t, checkMatchingAndUnique(&f, sub.GetEvents()))
}
