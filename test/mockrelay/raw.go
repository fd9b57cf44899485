package mockrelay

import (
	"encoding/json"
	"fmt"
	"math"

	"github.com/perch/perch/nostr"
)

// AddRaw stores and broadcasts an event that is not valid NIP-01, such as one with null in a
// tag, kind 70000 or a wrong signature. It is served verbatim, ordered by its created_at and id,
// and uses up the limit. A kind above 65535 matches filters as 65535. AddRaw panics if
// eventJSON has no readable id, pubkey, created_at and kind.
func (r *Relay) AddRaw(eventJSON string) {
	var fields struct {
		ID        nostr.ID     `json:"id"`
		PubKey    nostr.PubKey `json:"pubkey"`
		CreatedAt int64        `json:"created_at"`
		Kind      uint64       `json:"kind"`
		Tags      [][]any      `json:"tags"`
	}
	if err := json.Unmarshal([]byte(eventJSON), &fields); err != nil {
		panic(fmt.Sprintf("mockrelay: AddRaw cannot index %q: %v", eventJSON, err))
	}
	draft := nostr.Draft{Kind: nostr.Kind(min(fields.Kind, math.MaxUint16)), CreatedAt: fields.CreatedAt}
	for _, tag := range fields.Tags {
		if len(tag) >= 2 {
			draft.Tags = append(draft.Tags, []string{fmt.Sprint(tag[0]), fmt.Sprint(tag[1])})
		}
	}
	indexed := draft.Unsigned(fields.PubKey)
	indexed.ID = fields.ID
	r.locked(func() {
		if _, stored := r.store.places[indexed.ID]; !stored {
			r.store.insert(indexed, metadata{sequence: r.store.getLastSequence() + 1, rawJSON: eventJSON})
			r.broadcastEvent(indexed)
		}
	})
}
