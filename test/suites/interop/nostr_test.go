package interop

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	gonostr "github.com/nbd-wtf/go-nostr"
	"pgregory.net/rapid"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/generate"
	"github.com/perch/perch/test/harness"
)

func decodeJSON[T any](t rapid.TB, data []byte) (value T) {
	t.Helper()
	if err := json.Unmarshal(data, &value); err != nil {
		t.Fatalf("decoding %.300q as %T: %v", data, value, err)
	}
	return value
}

func TestEventsVerifyInBothLibraries(t *testing.T) {
	key := fixture.Key(1)
	rapid.Check(t, func(t *rapid.T) {
		original := fixture.Sign(key, generate.Drafts().Draw(t, "draft"))
		decoded := decodeJSON[gonostr.Event](t, []byte(original.JSON))
		if valid, err := decoded.CheckSignature(); !valid || decoded.GetID() != original.ID.String() {
			t.Fatalf("go-nostr computes id %s, valid=%t, error %v for %s", decoded.GetID(), valid, err, original.JSON)
		}

		fixture.Check(t, decoded.Sign(fmt.Sprintf("%x", fixture.Scalar(2))))
		parsed, err := nostr.ParseEvent([]byte(decoded.String()))
		fixture.Check(t, err)
		if !parsed.Verify() {
			t.Fatalf("go-nostr's signature does not verify: %s", parsed.JSON)
		}
	})
}

func TestFilterMatchingAgreesWithGoNostr(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		source, e := generate.DrawFilterAndEvent(t)
		filter, reference := decodeJSON[nostr.Filter](t, source), decodeJSON[gonostr.Filter](t, source)
		if actual, expected := filter.Match(e), reference.Matches(new(decodeJSON[gonostr.Event](t, []byte(e.JSON)))); actual != expected {
			t.Fatalf("%s matches %s: %t, expected %t", source, e.JSON, actual, expected)
		}
	})
}

func TestMessagesRoundTripThroughGoNostr(t *testing.T) {
	e := fixture.Event(fixture.Key(1), 1, 1, "a\"\\\n\u2028é")
	for _, message := range [][]byte{
		nostr.AppendEvent(nil, "s", e), nostr.AppendEOSE(nil, "s", 0), nostr.AppendOK(nil, e.ID, nostr.Verdict{Message: "blocked: no"}),
		nostr.AppendMessage(nil, nostr.VerbClosed, "s", "error: why"), nostr.AppendCount(nil, "s", 3, false),
		nostr.AppendRequest(nil, nostr.VerbReq, "s", fixture.Filter(`{"kinds":[1],"#t":["a"],"until":5,"limit":0}`)),
	} {
		encoded, err := json.Marshal(gonostr.ParseMessage(message))
		fixture.Check(t, err)
		if !reflect.DeepEqual(decodeJSON[any](t, encoded), decodeJSON[any](t, message)) {
			t.Errorf("go-nostr re-encodes %s as %s", message, encoded)
		}
	}
}

// This uses go-nostr's connection and envelopes without its Relay type, which
// races with itself whenever it closes.
func TestGoNostrConnectionPublishesQueriesAndCounts(t *testing.T) {
	node, ctx := harness.StartEmbedded(t, edge.Config{}), fixture.NewContext(t)
	handler := handlers.New(node.Node, handlers.Config{})
	node.Server.Config, node.Server.Listener = handlers.NewServer(handler), handler.Guard(node.Server.Listener)
	node.Serve(handler)
	conn, err := gonostr.NewConnection(ctx, node.URL, nil, nil)
	fixture.Check(t, err)
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	send := func(envelope json.Marshaler) {
		message, err := envelope.MarshalJSON()
		fixture.Check(t, err)
		fixture.Check(t, conn.WriteMessage(ctx, message))
	}
	read := func() gonostr.Envelope {
		var message bytes.Buffer
		fixture.Check(t, conn.ReadMessage(ctx, &message))
		return gonostr.ParseMessage(message.Bytes())
	}

	// Long enough to be compressed in both directions.
	sent := gonostr.Event{Kind: 1, CreatedAt: 1_700_000_000, Content: strings.Repeat("\x01\u2028<&😀\n\"\\", 100)}
	fixture.Check(t, sent.Sign(strings.Repeat("01", 32)))
	send(gonostr.EventEnvelope{Event: sent})
	if ok := read().(*gonostr.OKEnvelope); !ok.OK || ok.EventID != sent.ID {
		t.Fatalf("got %v", ok)
	}
	filters := gonostr.Filters{{Kinds: []int{1}}}
	send(gonostr.ReqEnvelope{SubscriptionID: "s", Filters: filters})
	got := read().(*gonostr.EventEnvelope)
	if valid, err := got.CheckSignature(); !valid || got.ID != sent.ID || got.Content != sent.Content {
		t.Errorf("got %v, %v", got, err)
	}
	if eose := read().(*gonostr.EOSEEnvelope); *eose != "s" {
		t.Errorf("got %v", eose)
	}
	send(gonostr.CountEnvelope{SubscriptionID: "c", Filters: filters})
	if count := read().(*gonostr.CountEnvelope); *count.Count != 1 {
		t.Errorf("got %v", count)
	}
}
