package mockrelay_test

import (
	"context"
	"slices"
	"testing"

	"github.com/coder/websocket"
	"go.uber.org/goleak"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// peer is a bare WebSocket, so that these tests see the wire itself.
type peer struct {
	*testing.T
	ws *websocket.Conn
}

func connect(t *testing.T, r *mockrelay.Relay) peer {
	t.Helper()
	ws, _, err := websocket.Dial(t.Context(), r.URL(), nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = ws.CloseNow() })
	return peer{t, ws}
}

func (p peer) send(message string) {
	p.Helper()
	if err := p.ws.Write(p.Context(), websocket.MessageText, []byte(message)); err != nil {
		p.Fatal(err)
	}
}

func (p peer) expect(messages ...string) {
	p.Helper()
	ctx, cancel := context.WithTimeout(p.Context(), fixture.Timeout)
	defer cancel()
	for _, expected := range messages {
		if _, actual, err := p.ws.Read(ctx); err != nil || string(actual) != expected {
			p.Fatalf("got %s, %v\nexpected %s", actual, err, expected)
		}
	}
}

func event(sub string, e *nostr.Event) string { return `["EVENT","` + sub + `",` + e.JSON + `]` }

func TestStorageFollowsTheNIPsInEitherOrderOfArrival(t *testing.T) {
	alice, bob := fixture.Key(1), fixture.Key(2)
	note := fixture.Event(alice, 1, 100, "note")
	tied := []*nostr.Event{fixture.Event(alice, 0, 100, "a"), fixture.Event(alice, 0, 100, "b")}
	slices.SortFunc(tied, nostr.NewestFirst)
	article := func(at int64, d string) *nostr.Event { return fixture.Event(alice, 30023, at, "", []string{"d", d}) }
	byID := fixture.Event(alice, 5, 200, "", []string{"e", note.ID.String()})
	byOtherAuthor := fixture.Event(bob, 5, 200, "", []string{"e", note.ID.String()})
	byAddress := fixture.Event(alice, 5, 200, "", []string{"a", "30023:" + alice.PubKey().String() + ":x"})
	type events = []*nostr.Event
	for name, c := range map[string]struct {
		options       mockrelay.Options
		add, expected events
	}{
		"the lower id wins a tie":       {add: tied, expected: tied[:1]},
		"each address keeps its newest": {add: events{article(1, "x"), article(3, "x"), article(2, "y")}, expected: events{article(3, "x"), article(2, "y")}},
		"an author deletes":             {add: events{note, byID}, expected: events{byID}},
		"another author does not":       {add: events{note, byOtherAuthor}, expected: events{byOtherAuthor, note}},
		"an address is deleted":         {add: events{article(199, "x"), byAddress, article(2, "y")}, expected: events{byAddress, article(2, "y")}},
		"a later version survives":      {add: events{article(201, "x"), byAddress}, expected: events{article(201, "x"), byAddress}},
		"deletions can be ignored":      {mockrelay.Options{IgnoreDeletions: true}, events{note, byID}, events{byID, note}},
		"ephemeral and expired go":      {add: events{fixture.Event(bob, 20001, 1, ""), fixture.Event(bob, 1, 1, "", []string{"expiration", "2"})}},
	} {
		t.Run(name, func(t *testing.T) {
			for range 2 {
				r := mockrelay.Start(t, c.options)
				r.Add(c.add...)
				if actual := r.Matching(nostr.All()); !slices.Equal(fixture.IDs(actual), fixture.IDs(c.expected)) {
					t.Errorf("holds %v, expected %v", fixture.IDs(actual), fixture.IDs(c.expected))
				}
				c.add = slices.Clone(c.add)
				slices.Reverse(c.add)
			}
		})
	}
}

func TestQuirksShapeAPageButNotTheTrueAnswer(t *testing.T) {
	var tied []*nostr.Event
	for _, content := range []string{"a", "b", "c", "d"} {
		tied = append(tied, fixture.Event(fixture.Key(1), 1, 100, content))
	}
	slices.SortFunc(tied, nostr.NewestFirst)
	r := mockrelay.Start(t, mockrelay.Options{
		PageCap: 2, TiesByArrival: true, Hints: true, Hidden: func(e *nostr.Event) bool { return e == tied[3] },
	})
	r.Add(tied...)
	p := connect(t, r)
	p.send(`["REQ","s",{"limit":10}]`)
	p.expect(event("s", tied[2]), `["EOSE","s",["more"]]`)
	if actual := r.Matching(nostr.All()); !slices.Equal(actual, tied[:3]) {
		t.Errorf("the true answer is %v", fixture.IDs(actual))
	}
	r.Drop(tied[0].ID)
	p.send(`["COUNT","c",{}]`)
	p.expect(`["COUNT","c",{"count":2}]`)
}

func TestAWriteInMidFetchIsSentOnceOnItsSideOfEOSE(t *testing.T) {
	early, late := fixture.Event(fixture.Key(1), 1, 1, ""), fixture.Event(fixture.Key(1), 1, 2, "")
	r := mockrelay.Start(t, mockrelay.Options{})
	r.OnRequest(func(mockrelay.Request) { r.Add(early) }, func(mockrelay.Request) { r.Add(late) })
	p := connect(t, r)
	p.send(`["REQ","s",{"kinds":[1]}]`)
	p.expect(event("s", early), `["EOSE","s"]`, event("s", late))
	if n := r.Counters(); len(n.Fetches) != 1 || len(n.Feeds) != 0 || n.EventsSent != 2 || n.LiveSent != 1 || n.Connections != 1 {
		t.Errorf("counters: %+v", n)
	}
}

func TestOneSubscriptionTooManyGetsEOSEAndANotice(t *testing.T) {
	p := connect(t, mockrelay.Start(t, mockrelay.Options{MaxSubscriptions: 1}))
	p.send(`["REQ","a",{}]`)
	p.expect(`["EOSE","a"]`)
	p.send(`["REQ","b",{}]`)
	p.expect(`["EOSE","b"]`, `["NOTICE","ERROR: too many concurrent REQs"]`)
}

func TestADeadFeedAcceptsASubscriptionAndSendsNothing(t *testing.T) {
	r := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedDead})
	p := connect(t, r)
	p.send(`["REQ","s",{"limit":0}]`)
	p.expect(`["EOSE","s"]`)
	r.Add(fixture.Event(fixture.Key(1), 1, 1, "unsent"))
	r.Set(func(o *mockrelay.Options) { o.Feed = mockrelay.FeedLive })
	sent := fixture.Event(fixture.Key(1), 20001, 1, "")
	r.Add(sent)
	p.expect(event("s", sent))
}
