package socket

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

func TestSubscriptionGetsStoredEventsThenLiveOnesUntilClosed(t *testing.T) {
	runOverTCPAndTLS(t, nodeOptions{}, func(t *testing.T, r *testNode) {
		writer, reader := r.dial(), r.dial()
		stored, live := newNote(someTime, "stored"), newNote(someTime+1, "live")
		writer.MustPublish(stored)
		if eose := reader.ExpectQuery(`a"b`, `{"kinds":[1]}`, stored); eose != `["EOSE","a\"b",["finish"]]` {
			t.Errorf("got %s", eose)
		}
		writer.MustPublish(live)
		reader.ExpectEvents(`a"b`, live)
		reader.Sendf(`["CLOSE","a\"b"]`)
		reader.ExpectIdle()
		writer.MustPublish(newNote(someTime+2, "unseen"))
		reader.ExpectIdle()
	})
}

func TestAnotherSpellingIsTheSameEvent(t *testing.T) {
	c := startNode(t, nodeOptions{}).dial()
	e := newNote(someTime, "/é😀\x01\u2028<&")
	c.Sendf(`[ "EVENT" , { "sig":"%x", "extra":[{}], "content":"\/\u00E9\ud83d\ude00\u0001\u2028<&", "tags":[ ],
		"kind":1, "created_at":%d, "pubkey":"%s", "id":"%s" } ]`, e.Signature(), someTime, e.PubKey, e.ID)
	c.ExpectPrefix(`["OK","%s",true,`, e.ID)
	c.ExpectQuery("s", `{}`, e)
}

func TestForgeryDoesNotShutOutTheRealEvent(t *testing.T) {
	c := startNode(t, nodeOptions{}).dial()
	genuine, other := newNote(someTime, "genuine"), newNote(someTime, "other")
	c.Sendf(`["EVENT",%s]`, strings.Replace(genuine.JSON, fmt.Sprintf("%x", genuine.Signature()), fmt.Sprintf("%x", other.Signature()), 1))
	c.ExpectPrefix(`["OK","%s",false,"invalid: `, genuine.ID)
	c.MustPublish(genuine)
	c.ExpectQuery("s", `{}`, genuine)
}

func TestFilterBoundsAndLimits(t *testing.T) {
	r := startNode(t, nodeOptions{})
	before, after := newNote(someTime-1, ""), newNote(someTime+1, "")
	ties := []*nostr.Event{newNote(someTime, "a"), newNote(someTime, "b"), newNote(someTime, "c")}
	slices.SortFunc(ties, func(a, b *nostr.Event) int { return bytes.Compare(a.ID[:], b.ID[:]) })
	r.CommitEvents(before, ties[2], ties[0], after, ties[1])

	c := r.dial()
	c.ExpectQuery("second", fmt.Sprintf(`{"since":%d,"until":%[1]d}`, someTime), ties...)
	if eose := c.ExpectQuery("cut", `{"limit":3}`, after, ties[0], ties[1]); !strings.Contains(eose, `"more"`) {
		t.Errorf("got %s for an answer that a limit cut", eose)
	}
	c.ExpectQuery("each", fmt.Sprintf(`{"limit":1},{"until":%d,"limit":1}`, someTime-1), after, before)
	c.ExpectQuery("empty", `{"authors":[]},{"limit":1}`, after)

	onlyLive := r.dial()
	onlyLive.ExpectQuery("s", `{"limit":0}`)
	backdated := newNote(someTime-100, "")
	r.dial().MustPublish(backdated)
	onlyLive.ExpectEvents("s", backdated)
}

func TestReusedIDReplacesTheSubscriptionSilently(t *testing.T) {
	r := startNode(t, nodeOptions{})
	c := r.dial()
	c.ExpectQuery("s", `{"kinds":[1]}`)
	c.ExpectQuery("s", `{"kinds":[7]}`)
	reaction := fixture.Event(fixture.Key(1), 7, someTime, "+")
	r.dial().MustPublish(newNote(someTime, ""), reaction)
	c.ExpectEvents("s", reaction)
	c.ExpectIdle()
}

func TestRefusedRequestEndsTheSubscriptionWithItsID(t *testing.T) {
	r := startNode(t, nodeOptions{})
	c := r.dial()
	c.ExpectQuery("s", `{"kinds":[1]}`)
	c.Sendf(`["REQ","s",{"kinds":"all"}]`)
	c.ExpectPrefix(`["CLOSED","s","invalid: `)
	r.dial().MustPublish(newNote(someTime, ""))
	c.ExpectIdle()
}

func TestBadMessageIsRefusedByNameAndTheConnectionLives(t *testing.T) {
	c := startNode(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxFilters = 2 }}).dial()
	e := newNote(someTime, "hello")
	refusedEvent := fmt.Sprintf(`["OK","%s",false,"invalid: `, e.ID)
	for _, row := range []struct{ input, answer, cause string }{
		{``, `["NOTICE","invalid: `, "message"},
		{`hello`, `["NOTICE","invalid: `, "message"},
		{`[]`, `["NOTICE","invalid: `, "empty"},
		{`["DANCE"]`, `["NOTICE","invalid: `, "DANCE"},
		{`["REQ"]`, `["NOTICE","invalid: `, "subscription id"},
		{`["REQ","",{}]`, `["NOTICE","invalid: `, "subscription id"},
		{`["REQ","` + strings.Repeat("s", 65) + `",{}]`, `["CLOSED","sss`, "64"},
		{`["REQ","s"]`, `["CLOSED","s","invalid: `, "filter"},
		{`["REQ","s",{"authors":["nobody"]}]`, `["CLOSED","s","invalid: `, "authors"},
		{`["REQ","s",{},{},{}]`, `["CLOSED","s","`, "filters"},
		{`["REQ","s",{"x":` + strings.Repeat("[", 100_000), `["CLOSED","s","invalid: `, "nest"},
		{`["COUNT","c",{"since":"now"}]`, `["CLOSED","c","invalid: `, "since"},
		{`["CLOSE",1]`, `["NOTICE","invalid: `, "subscription id"},
		{`["FEED","f"]`, `["CLOSED","f","invalid: `, "cursor"},
		{`["NEG-OPEN","n",{},"zz"]`, `["NEG-ERR","n","invalid: `, "hex"},
		{`["NEG-MSG","unopened","61"]`, `["NEG-ERR","unopened","closed: `, ""},
		{`["EVENT",{}]`, `["NOTICE","invalid: `, "id"},
		{`["EVENT",` + strings.Replace(e.JSON, "hello", "jello", 1) + `]`, refusedEvent, "hash"},
		{`["EVENT",` + strings.Replace(e.JSON, `"kind":1`, `"kind":"1"`, 1) + `]`, refusedEvent, "kind"},
		{`["AUTH",` + strings.Replace(e.JSON, `"tags":[]`, `"tags":[1]`, 1) + `]`, refusedEvent, "tags"},
	} {
		c.Sendf("%s", row.input)
		if got := c.ExpectPrefix("%s", row.answer); !strings.Contains(got, row.cause) {
			t.Errorf("%.80s: got %s, which does not name %q", row.input, got, row.cause)
		}
		c.ExpectIdle()
	}
}

func TestMessagePastTheLimitIsRefusedAndTheConnectionLives(t *testing.T) {
	const limit = 100_000
	for name, mode := range map[string]websocket.CompressionMode{
		"plain": websocket.CompressionDisabled, "compressed": websocket.CompressionNoContextTakeover,
	} {
		t.Run(name, func(t *testing.T) {
			r := startNode(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxMessage = limit }})
			c := r.dialWithCompression(mode)
			largest := newNote(someTime, strings.Repeat("x", limit-len(`["EVENT",]`)-len(newNote(someTime, "").JSON)))
			tooLarge, noisy := newNote(someTime, largest.Content()+"x"), newNote(someTime, newRandomText(4*limit))
			c.MustPublish(largest)
			rows := [][2]string{
				{`["EVENT",` + tooLarge.JSON + `]`, fmt.Sprintf(`["OK","%s",false,"invalid: `, tooLarge.ID)},
				{`["EVENT",` + noisy.JSON + `]`, fmt.Sprintf(`["OK","%s",false,"invalid: `, noisy.ID)},
				{`["REQ","s",{"search":"` + strings.Repeat("x", 30*limit) + `"}]`, `["CLOSED","s","invalid: `},
				{strings.Repeat(" ", 2*limit), `["NOTICE","invalid: `},
			}
			for _, row := range rows {
				c.Sendf("%s", row[0])
				if got := c.ExpectPrefix("%s", row[1]); !strings.Contains(got, "100000 bytes") {
					t.Errorf("%s does not name the limit", got)
				}
			}
			c.ExpectQuery("s", `{}`, largest)
			r.WaitForRefusals("message_too_large", len(rows))
		})
	}
}

func TestFloodOfGarbageEndsTheConnection(t *testing.T) {
	r := startNode(t, withLongCloseTimeouts(nodeOptions{limits: func(l *edge.Limits) { l.NoRateLimit, l.RequestsPerSecond = false, 1 }}))
	c := r.dialRaw("")
	c.write(bytes.Repeat(textFrame("?"), 5000))
	c.expectClose(1008)
}

func TestAuthTakesOnlyThisChallengeRelayAndTime(t *testing.T) {
	r := startNode(t, nodeOptions{})
	me, now := fixture.Key(2), time.Now().Unix()
	wrap := fixture.Event(fixture.Key(1), 1059, someTime, "secret", []string{"p", me.PubKey().String()})
	r.CommitEvents(wrap)
	c := r.dial()
	c.Sendf(`["REQ","s",{"kinds":[1059]}]`)
	c.ExpectPrefix(`["CLOSED","s","auth-required: `)
	c.ExpectIdle()

	for _, wrong := range []nostr.Draft{
		nostr.AuthDraft(publicURL, "another challenge", now),
		nostr.AuthDraft("wss://other.example", c.Challenge, now),
		nostr.AuthDraft(publicURL, c.Challenge, now-86400),
	} {
		e := fixture.Sign(me, wrong)
		c.Sendf(`["AUTH",%s]`, e.JSON)
		c.ExpectPrefix(`["OK","%s",false,`, e.ID)
	}
	right := fixture.Sign(me, nostr.AuthDraft(publicURL, c.Challenge, now))
	c.Sendf(`["AUTH",%s]`, right.JSON)
	c.Sendf(`["REQ","s",{"kinds":[1059]}]`)
	c.ExpectPrefix(`["OK","%s",true,`, right.ID)
	c.ExpectEvents("s", wrap)
}

func TestEveryCountOfABurstIsAnswered(t *testing.T) {
	r := startNode(t, nodeOptions{})
	r.CommitEvents(newPaddedEvents(1, 3, 0)...)
	c := r.dial()
	due := map[string]bool{}
	for i := range 5 * maxTasks {
		c.Sendf(`["COUNT","%d",{"kinds":[1]}]`, i)
		due[fmt.Sprintf(`["COUNT","%d",{"count":3}]`, i)] = true
	}
	for len(due) > 0 {
		got := c.ReadMessage()
		if !due[got] {
			t.Fatalf("got %s", got)
		}
		delete(due, got)
	}
}

func TestNegentropyFindsWhatTheClientLacks(t *testing.T) {
	r := startNode(t, nodeOptions{})
	events := newPaddedEvents(1, 100, 0)
	r.CommitEvents(events...)
	var items []negentropy.Item
	for _, e := range events[1:] {
		items = append(items, negentropy.Item{CreatedAt: e.CreatedAt, ID: e.ID})
	}
	mine := negentropy.NewSet(items)
	c := r.dialWithCompression(websocket.CompressionNoContextTakeover)

	var lacking []nostr.ID
	c.Sendf(`["NEG-OPEN","n",{},"%x"]`, mine.Open())
	for {
		answer, err := hex.DecodeString(testclient.GetElement(t, c.ExpectPrefix(`["NEG-MSG","n",`), 2))
		fixture.Check(t, err)
		next, _, need, err := mine.Continue(answer, 60_000)
		fixture.Check(t, err)
		if lacking = append(lacking, need...); next == nil {
			break
		}
		c.Sendf(`["NEG-MSG","n","%x"]`, next)
	}
	if !slices.Equal(lacking, fixture.IDs(events[:1])) {
		t.Errorf("lacking %v", lacking)
	}

	c.Sendf(`["NEG-OPEN","m",{},"%x"]`, mine.Open())
	c.Sendf(`["NEG-CLOSE","m"]`)
	c.Sendf(`["NEG-MSG","m","%x"]`, mine.Open())
	c.ExpectPrefix(`["NEG-MSG","m",`)
	c.ExpectPrefix(`["NEG-ERR","m","closed: `)
}

func TestFeedResumesFromItsPosition(t *testing.T) {
	r := startNode(t, nodeOptions{})
	writer, first := r.dial(), r.dial()
	seen, missed := newNote(someTime, "seen"), newNote(someTime, "missed")
	// readSkippingPositions passes over the positions that may come at any time.
	readSkippingPositions := func(c *testclient.Conn) string {
		for {
			if got := c.ReadMessage(); !strings.HasPrefix(got, `["POSITION"`) {
				return got
			}
		}
	}
	first.Sendf(`["FEED","f",""]`)
	if got := readSkippingPositions(first); !strings.HasPrefix(got, `["EOSE","f"`) {
		t.Fatalf("got %s", got)
	}
	// The opening position follows the EOSE, and a quick write could get in between.
	first.ExpectPrefix(`["POSITION","f",`)
	writer.MustPublish(seen)
	if got := readSkippingPositions(first); !strings.Contains(got, seen.JSON) {
		t.Fatalf("got %s", got)
	}
	cursor := testclient.GetElement(t, first.ExpectPrefix(`["POSITION","f",`), 2)
	writer.MustPublish(missed)

	second := r.dial()
	second.Sendf(`["FEED","f",%q]`, cursor)
	second.ExpectEvents("f", missed)
	if got := readSkippingPositions(second); got != `["EOSE","f",["resumed"]]` {
		t.Errorf("got %s", got)
	}
}
