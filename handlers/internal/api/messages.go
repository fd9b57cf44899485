package api

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"github.com/perch/perch/nostr"
)

// The JSON that the API sends. The OpenAPI document is made from these types.
// Those that carry events are never marshalled: their JSON is assembled from
// the events' own bytes, and a test checks it against the document.

type queryAnswer struct {
	Events []*nostr.Event `json:"events" nullable:"false" doc:"The matches, newest first."`
	Completeness
}

// Completeness is what every stored answer reports about itself. It is exported
// because huma skips an embedded type that is not.
type Completeness struct {
	Complete bool     `json:"complete" doc:"False when the answer may lack events."`
	Hints    []string `json:"hints,omitempty" nullable:"false" enum:"finish,more,incomplete" doc:"finish: nothing older matches. more: a limit cut the answer."`
}

type channelAnswer struct {
	FilterID string         `json:"filter_id" doc:"Marks this query's messages on the channel."`
	IDs      []nostr.ID     `json:"ids,omitempty" nullable:"false" doc:"What the cache holds now. Absent with full=1."`
	Events   []*nostr.Event `json:"events,omitempty" nullable:"false" doc:"What the cache holds now. Only with full=1."`
	Completeness
}

type verdict struct {
	ID       nostr.ID `json:"id" doc:"The event's id."`
	Accepted bool     `json:"accepted"`
	Message  string   `json:"message" doc:"As in NIP-01's OK."`
}

type tokenMessage struct {
	Token string `json:"token" doc:"Send it as Authorization: Bearer."`
}

type eventMessage struct {
	FilterID string       `json:"filter_id"`
	Event    *nostr.Event `json:"event"`
}

type eoseMessage struct {
	FilterID string `json:"filter_id,omitempty" doc:"Absent on a stream."`
	Completeness
}

type closedMessage struct {
	FilterID string `json:"filter_id,omitempty" doc:"Absent on a stream."`
	Status   int    `json:"status" doc:"The HTTP status that fits the refusal."`
	Message  string `json:"message" doc:"As in NIP-01's CLOSED."`
}

type authMessage struct {
	Challenge string `json:"challenge"`
	Relay     string `json:"relay" doc:"This node's URL, for the relay tag of the answer."`
	Archive   string `json:"archive,omitempty" doc:"The archive that the challenge comes from."`
}

type resetMessage struct {
	Reason string `json:"reason"`
}

// marshal encodes one of this package's own types, which cannot fail. Text that a
// client sent may be quoted in it, so invalid UTF-8 is replaced.
func marshal(value any) []byte {
	data, err := json.Marshal(value, jsontext.AllowInvalidUTF8(true))
	if err != nil {
		panic(err)
	}
	return data
}

// newNamedFrame returns an SSE message of a type other than the default. JSON
// escapes line ends, so no text inside the data can end the message early.
func newNamedFrame(name string, data any) frame {
	return frame{text: "event: " + name + "\ndata: " + string(marshal(data)) + "\n\n"}
}
