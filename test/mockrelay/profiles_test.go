package mockrelay_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

const eose = `["EOSE","s"]`

func (p peer) expectChallenge() {
	p.Helper()
	if _, message, err := p.ws.Read(p.Context()); err != nil || !strings.HasPrefix(string(message), `["AUTH",`) {
		p.Fatalf("received %s, %v; expected AUTH", message, err)
	}
}

func TestOptionsDetermineTheReplyToARequest(t *testing.T) {
	key := fixture.Key(1)
	older, newer := fixture.Event(key, 1, 100, "", []string{"t", "cats"}), fixture.Event(key, 1, 101, "")
	deletion := fixture.Event(key, 5, 102, "", []string{"e", newer.ID.String()})
	giftWrap, ephemeral := fixture.Event(key, 1059, 103, ""), fixture.Event(key, 24133, 104, "")
	article := fixture.Event(key, 30023, 105, "")
	addressDeletion := fixture.Event(key, 5, 106, "", []string{"a", "30023:" + key.PubKey().String() + ":"})
	channel1, channel2 := fixture.Event(key, 41, 107, ""), fixture.Event(key, 41, 108, "")
	failing := mockrelay.Options{FailQuery: func(mockrelay.Request) string { return "database is locked" }}
	strfry, khatru, rsRelay, nostream := mockrelay.Strfry(), mockrelay.Khatru(), mockrelay.NostrRsRelay(), mockrelay.Nostream()
	type events = []*nostr.Event
	for name, c := range map[string]struct {
		options  mockrelay.Options
		stored   events
		request  string
		expected []string
	}{
		"a query error":        {failing, events{older}, `["REQ","s",{}]`, []string{`["NOTICE","database is locked"]`, eose}},
		"a count error":        {failing, events{older}, `["COUNT","s",{}]`, []string{`["NOTICE","database is locked"]`, `["COUNT","s",{"count":0}]`}},
		"a silent list limit":  {mockrelay.Options{MaxKinds: 1, FailSilently: true}, events{older}, `["REQ","s",{"kinds":[1,7]}]`, []string{eose}},
		"a scraper filter":     {mockrelay.Options{LimitScrapers: true}, events{older}, `["REQ","s",{"kinds":[1]}]`, []string{eose}},
		"an unindexed event":   {mockrelay.Options{IndexDelay: time.Hour}, events{older}, `["REQ","s",{}]`, []string{eose}},
		"a discarded deletion": {mockrelay.Options{DiscardDeletions: true}, events{older, newer, deletion}, `["REQ","s",{}]`, []string{event("s", older), eose}},

		"strfry echoes an unknown field": {strfry, nil, `["REQ","s",{"max_limit":10}]`, []string{`["CLOSED","s","ERROR: bad req: unrecognised filter item: max_limit"]`}},
		"strfry refuses a short #p":      {strfry, nil, `["REQ","s",{"#p":["ab"]}]`, []string{`["CLOSED","s","ERROR: bad req: error parsing #p: filter item too small"]`}},
		"strfry counts hidden events":    {strfry, events{giftWrap}, `["COUNT","s",{}]`, []string{`["COUNT","s",{"count":1}]`}},
		"strfry limits a count":          {strfry, events{older, newer}, `["COUNT","s",{"limit":1}]`, []string{`["COUNT","s",{"count":1}]`}},
		"strfry serves ephemeral events": {strfry, events{ephemeral}, `["REQ","s",{}]`, []string{event("s", ephemeral), eose}},
		"strfry matches a missing d":     {strfry, events{older, article}, `["REQ","s",{"#d":[""]}]`, []string{event("s", article), eose}},
		"strfry replaces kind 41":        {strfry, events{channel1, channel2}, `["REQ","s",{}]`, []string{event("s", channel2), eose}},

		"khatru fails only the wide filter": {
			khatru, events{older, article}, `["REQ","s",{"kinds":[0,1,2,3,4,5,6,7,8,9,10]},{"kinds":[30023]}]`,
			[]string{`["NOTICE","too many kinds"]`, event("s", article), eose},
		},
		"khatru matches a substring": {khatru, events{older, newer}, `["REQ","s",{"#r":["cat"]}]`, []string{event("s", older), eose}},

		"nostr-rs-relay ascends without a limit": {rsRelay, events{older, newer}, `["REQ","s",{}]`, []string{event("s", older), event("s", newer), eose}},
		"nostr-rs-relay has no COUNT":            {rsRelay, nil, `["COUNT","s",{}]`, []string{`["NOTICE","could not parse command"]`}},

		"nostream spends the limit on deleted rows": {nostream, events{older, newer, deletion}, `["REQ","s",{"kinds":[1],"limit":1}]`, []string{eose}},
		"nostream ignores a deletion by address":    {nostream, events{article, addressDeletion}, `["REQ","s",{"kinds":[30023]}]`, []string{event("s", article), eose}},
		"nostream refuses an unknown field":         {nostream, nil, `["REQ","s",{"&t":["a"]}]`, []string{`["NOTICE","invalid: Unknown key: &t"]`}},
	} {
		t.Run(name, func(t *testing.T) {
			r := mockrelay.Start(t, c.options)
			r.Add(c.stored...)
			p := connect(t, r)
			if c.options.ChallengeOnConnect {
				p.expectChallenge()
			}
			p.send(c.request)
			p.expect(c.expected...)
		})
	}
}

func TestStrfryFeedSkipsAsManyEventsAsWereDropped(t *testing.T) {
	var notes []*nostr.Event
	for i := range int64(5) {
		notes = append(notes, fixture.Event(fixture.Key(1), 1, i, ""))
	}
	r := mockrelay.Start(t, mockrelay.Strfry())
	r.Add(notes[:2]...)
	p := connect(t, r)
	p.send(`["REQ","s",{"limit":0}]`)
	p.expect(eose)
	r.Drop(notes[0].ID)
	r.Drop(notes[1].ID)
	r.Add(notes[2:]...)
	p.expect(event("s", notes[4]))
}

func TestStrfryRefusesAnAnonymousCountThatListsARestrictedKind(t *testing.T) {
	p := connect(t, mockrelay.Start(t, mockrelay.Strfry()))
	p.send(`["COUNT","c",{"kinds":[1,1059]}]`)
	p.expectChallenge()
	p.expect(`["CLOSED","c","ERROR: auth-required: requested filter requires authentication"]`)
}

func TestZeroLimitCanSkipThePolicyAndTheEOSE(t *testing.T) {
	r := mockrelay.Start(t, mockrelay.Options{Members: []nostr.PubKey{}, ZeroLimitSkipsPolicy: true, NoEOSEForZeroLimit: true})
	computed := make(chan struct{})
	r.OnRequest(nil, func(mockrelay.Request) { close(computed) })
	p := connect(t, r)
	p.expectChallenge()
	p.send(`["REQ","stored",{}]`)
	p.expect(`["CLOSED","stored","auth-required: members only"]`)
	p.send(`["REQ","s",{"limit":0}]`)
	<-computed
	note := fixture.Event(fixture.Key(1), 1, 1, "")
	r.Add(note)
	p.expect(event("s", note))
}

func TestAnExpiredEphemeralEventIsRelayedWithoutOK(t *testing.T) {
	p := connect(t, mockrelay.Start(t, mockrelay.Options{NoOKForEphemeral: true}))
	p.send(`["REQ","s",{}]`)
	p.expect(eose)
	ephemeral := fixture.Event(fixture.Key(1), 24133, 1, "", []string{"expiration", "2"})
	p.send(`["EVENT",` + ephemeral.JSON + `]`)
	p.send(`["COUNT","c",{}]`)
	p.expect(event("s", ephemeral), `["COUNT","c",{"count":0}]`)
}

func TestRawAndSilentEventsAreStored(t *testing.T) {
	silent, valid := fixture.Event(fixture.Key(1), 1, 1, ""), fixture.Event(fixture.Key(1), 1, 2, "", []string{"t", "x"})
	invalid := &nostr.Event{JSON: strings.Replace(valid.JSON, `"x"]`, `"x",null]`, 1)}
	r := mockrelay.Start(t, mockrelay.Options{})
	p := connect(t, r)
	p.send(`["REQ","s",{}]`)
	p.expect(eose)
	r.AddSilently(silent)
	r.AddRaw(invalid.JSON)
	p.expect(event("s", invalid))
	p.send(`["REQ","s",{"kinds":[1]}]`)
	p.expect(event("s", invalid), event("s", silent), eose)
	if matches := r.Matching(nostr.All()); !slices.Equal(matches, []*nostr.Event{silent}) {
		t.Errorf("Matching returned %v, expected only the valid event", fixture.IDs(matches))
	}
}

func TestTheRateLimitIsSharedByConnections(t *testing.T) {
	for perVerb, expected := range map[bool]string{false: "[NOTICE rate limited]", true: "[CLOSED s rate-limited: slow down "} {
		r := mockrelay.Start(t, mockrelay.Options{MaxMessages: 1, MessageWindow: time.Hour, RateLimitPerVerb: perVerb})
		first, second := connect(t, r), connect(t, r)
		first.send(`["REQ","s",{}]`)
		first.expect(eose)
		second.send(`["REQ","s",{}]`)
		var reply []string
		_, message, err := second.ws.Read(t.Context())
		if err != nil || json.Unmarshal(message, &reply) != nil || !strings.HasPrefix(fmt.Sprint(reply), expected) {
			t.Errorf("RateLimitPerVerb %v: received %s, %v; expected %s", perVerb, message, err, expected)
		}
	}
}

func TestEarlyMessagesAreLost(t *testing.T) {
	r := mockrelay.Start(t, mockrelay.Options{LoseEarlyMessages: time.Hour})
	p := connect(t, r)
	p.send(`["REQ","lost",{}]`)
	fixture.WaitUntil(t, "the message is discarded", func() bool { return r.Counters().LostMessages == 1 })
	r.Set(func(o *mockrelay.Options) { o.LoseEarlyMessages = 0 })
	p.send(`["REQ","s",{}]`)
	p.expect(eose)
}
