package nostr_test

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const awkward = "a\"\\\n\u2028é"

func clientMessages() map[string]nostr.ClientMessage {
	e, f, payload := fixture.Event(fixture.Key(1), 1, 1, awkward), fixture.Filter(`{"kinds":[1],"#t":["é"]}`), []byte{0x61, 0, 0xff}
	longest := strings.Repeat("é", nostr.MaxSubscriptionID)
	return map[string]nostr.ClientMessage{
		string(nostr.AppendPublish(nil, nostr.VerbEvent, e)):                     {Verb: "EVENT", Event: e, EventID: e.ID},
		string(nostr.AppendPublish(nil, nostr.VerbAuth, e)):                      {Verb: "AUTH", Event: e, EventID: e.ID},
		string(nostr.AppendRequest(nil, nostr.VerbReq, awkward, f, nostr.All())): {Verb: "REQ", Sub: awkward, Filters: []nostr.Filter{f, nostr.All()}},
		string(nostr.AppendRequest(nil, nostr.VerbCount, "s", f)):                {Verb: "COUNT", Sub: "s", Filters: []nostr.Filter{f}},
		string(nostr.AppendMessage(nil, nostr.VerbClose, longest)):               {Verb: "CLOSE", Sub: longest},
		string(nostr.AppendMessage(nil, nostr.VerbFeed, "s", "c")):               {Verb: "FEED", Sub: "s", Cursor: "c"},
		string(nostr.AppendNegOpen(nil, "s", &f, payload)):                       {Verb: "NEG-OPEN", Sub: "s", Filters: []nostr.Filter{f}, Payload: payload},
		string(nostr.AppendNegMsg(nil, "s", payload)):                            {Verb: "NEG-MSG", Sub: "s", Payload: payload},
		`[ "NEG-CLOSE" , "s" , {"later":[1]} ]`:                                  {Verb: "NEG-CLOSE", Sub: "s"},
	}
}

func relayMessages() map[string]nostr.RelayMessage {
	e, no := fixture.Event(fixture.Key(1), 1, 1, awkward), nostr.Verdict{Message: awkward}
	return map[string]nostr.RelayMessage{
		string(nostr.AppendEvent(nil, awkward, e)):                      {Verb: "EVENT", Sub: awkward, Event: e},
		string(nostr.AppendEOSE(nil, "s", 0)):                           {Verb: "EOSE", Sub: "s"},
		string(nostr.AppendEOSE(nil, "s", nostr.More|nostr.Incomplete)): {Verb: "EOSE", Sub: "s", Hints: nostr.More | nostr.Incomplete},
		string(nostr.AppendOK(nil, e.ID, no)):                           {Verb: "OK", EventID: e.ID, Verdict: no},
		string(nostr.AppendCount(nil, "s", 12, true)):                   {Verb: "COUNT", Sub: "s", Count: 12, Approximate: true},
		string(nostr.AppendNegMsg(nil, "s", []byte{0x61})):              {Verb: "NEG-MSG", Sub: "s", Payload: []byte{0x61}},
		string(nostr.AppendMessage(nil, nostr.VerbClosed, "s", "why")):  {Verb: "CLOSED", Sub: "s", Text: "why"},
		`["OK","` + e.ID.String() + `",true]`:                           {Verb: "OK", EventID: e.ID, Verdict: nostr.Verdict{Accepted: true}},
		`["EOSE","s",["new",7,"finish"]]`:                               {Verb: "EOSE", Sub: "s", Hints: nostr.Finish},
		`["COUNT","s",{"hll":"00","count":0}]`:                          {Verb: "COUNT", Sub: "s"},
		`["NEG-ERR","s","blocked: big",500]`:                            {Verb: "NEG-ERR", Sub: "s", Text: "blocked: big"},
		`["AUTH","c","wss://archive.example"]`:                          {Verb: "AUTH", Text: "c", ArchiveURL: "wss://archive.example"},
		`["POSITION","s","c"]`:                                          {Verb: "POSITION", Sub: "s", Text: "c"},
		`["NOTICE","hello"]`:                                            {Verb: "NOTICE", Text: "hello"},
		`["LATER",{"x":1}]`:                                             {Verb: "LATER"},
	}
}

func TestEveryMessageIsReadBackAndOutlivesItsBuffer(t *testing.T) {
	for source, expected := range clientMessages() {
		buffer := []byte(source)
		got, err := nostr.ParseClientMessage(buffer, nostr.Limits{})
		clear(buffer)
		equal(t, source, []any{got, err}, []any{expected, nil})
	}
	for source, expected := range relayMessages() {
		buffer := []byte(source)
		got, err := nostr.ParseRelayMessage(buffer)
		clear(buffer)
		equal(t, source, []any{got, err}, []any{expected, nil})
	}
}

func TestAMalformedMessageIsRefusedByCauseAndSubscription(t *testing.T) {
	for _, c := range []struct{ source, sub, cause string }{
		{``, "", "message: the JSON ends"},
		{`{}`, "", "message: expected an array"},
		{`[]`, "", "the array is empty"},
		{`["req","s",{}]`, "", `"req" is not a verb`},
		{`["EVENT"]`, "", "event: is missing"},
		{`["REQ",1,{}]`, "", "subscription id: expected a string"},
		{`["REQ","",{}]`, "", "subscription id: must have"},
		{`["REQ","` + strings.Repeat("x", 65) + `",{}]`, strings.Repeat("x", 65), "subscription id: must have"},
		{`["REQ","s"]`, "s", "filter: is missing"},
		{`["REQ","s",{"kinds":["1"]}]`, "s", "kinds: "},
		{`["REQ","s",{}`, "s", "the JSON ends"},
		{`["CLOSE","s"]` + "\x00", "s", "after the JSON"},
		{`["CLOSE","s",` + strings.Repeat(`{"a":`, 100_000), "s", "nested more than"},
		{`["NEG-MSG","s","6"]`, "s", "payload: is not hex"},
	} {
		m, err := nostr.ParseClientMessage([]byte(c.source), nostr.Limits{})
		expectError(t, c.source, err, c.cause)
		equal(t, c.cause, m.Sub, c.sub)
	}
	for source, cause := range map[string]string{
		`["COUNT","s",{}]`: "count: is missing", `["OK","ab",true]`: "id: ", `["EVENT","s",{}]`: "id: is missing",
	} {
		_, err := nostr.ParseRelayMessage([]byte(source))
		expectError(t, source, err, cause)
	}
}

func TestRefusalsKeepTheirPrefix(t *testing.T) {
	for message, expected := range map[string]string{
		"blocked: a: b": "blocked: a: b", "ERROR: auth-required: who": "auth-required: who",
		"no prefix": "error: no prefix", "Not One: x": "error: Not One: x",
	} {
		equal(t, message, nostr.ParseRefusal(message).Error(), expected)
	}
	refusal := nostr.Refuse(nostr.Prefix("pow"), "%d bits", 20)
	equal(t, "wrapped", nostr.AsRefusal(fmt.Errorf("writing: %w", refusal)), refusal)
	equal(t, "another error", nostr.AsRefusal(errors.New("down")).Error(), "error: down")
	equal(t, "verdict", refusal.Verdict().Prefix(), nostr.Prefix("pow"))
}

func expectPayload(t *testing.T, got []byte, element json.RawMessage) {
	equal(t, "payload", hex.EncodeToString(got), strings.ToLower(decode[string](t, element)))
}

func FuzzClientMessage(f *testing.F) {
	for source := range clientMessages() {
		f.Add([]byte(source))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		m, err := nostr.ParseClientMessage(source, nostr.Limits{})
		if err != nil {
			return
		}
		elements := decode[[]json.RawMessage](t, source)
		equal(t, "verb", m.Verb, decode[nostr.Verb](t, elements[0]))
		if m.Event != nil {
			expectEvent(t, m.Event, elements[1])
			return
		}
		equal(t, "subscription", m.Sub, decode[string](t, elements[1]))
		for i, filter := range m.Filters {
			expectFilter(t, filter, elements[2+i])
		}
		switch m.Verb {
		case nostr.VerbReq, nostr.VerbCount:
			equal(t, "filters", len(m.Filters), len(elements)-2)
		case nostr.VerbNegOpen, nostr.VerbNegMsg:
			expectPayload(t, m.Payload, elements[2+len(m.Filters)])
		case nostr.VerbFeed:
			equal(t, "cursor", m.Cursor, decode[string](t, elements[2]))
		}
	})
}

func FuzzRelayMessage(f *testing.F) {
	for source := range relayMessages() {
		f.Add([]byte(source))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		m, err := nostr.ParseRelayMessage(source)
		if err != nil {
			return
		}
		elements := decode[[]json.RawMessage](t, source)
		if verb := decode[nostr.Verb](t, elements[0]); len(verb) <= 32 {
			equal(t, "verb", m.Verb, verb)
		}
		if m.Sub != "" {
			equal(t, "subscription", m.Sub, decode[string](t, elements[1]))
		}
		switch m.Verb {
		case nostr.VerbEvent:
			expectEvent(t, m.Event, elements[2])
		case nostr.VerbOK:
			equal(t, "id", m.EventID, decode[nostr.ID](t, elements[1]))
			equal(t, "verdict", m.Verdict.Accepted, decode[bool](t, elements[2]))
		case nostr.VerbNotice, nostr.VerbAuth:
			equal(t, "text", m.Text, decode[string](t, elements[1]))
		case nostr.VerbNegMsg:
			expectPayload(t, m.Payload, elements[2])
		}
	})
}
