// Package peer defines what the nodes of a cluster tell and ask each other.
//
// A message is one line of JSON, then one line for each event. It holds no
// time: the link between the nodes tells how long ago it was learnt.
package peer

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/nostr"
)

// MaxEventBytes bounds the events of one message.
const MaxEventBytes = 16 << 20

// Type says what a message means. A node passes over types that it does not know.
type Type string

// What a node tells all its peers.
const (
	// Fetched is an archive's answer to Filter. If Proved, the
	// events are all that the archive held from ProvedSince up.
	Fetched Type = "fetched"
	// Learnt carries new events that were written through the sender.
	Learnt Type = "learnt"
	// Relayed carries events from the sender's feed, for peers that have lost theirs.
	Relayed Type = "relayed"
	// FeedLost asks peers to pass on the archive's feed for a while.
	FeedLost Type = "feed-lost"
	// Purge carries purges in Entries. A node also sends it as a request before Hot.
	Purge Type = "purge"
)

// What a node asks one peer while it catches up, or in an anti-entropy round.
const (
	// Head asks for the peer's current Position.
	Head Type = "head"
	// SetChanges asks for the Entries of the replicated set that changed after
	// Position. The answer's Position is the next cursor.
	SetChanges Type = "set-changes"
	// EventChanges is like SetChanges, for the IDs of events in order of arrival.
	EventChanges Type = "event-changes"
	// Hot asks for the IDs of the peer's most used events, Count bytes' worth.
	Hot Type = "hot"
	// Sync carries a NIP-77 message over all events in Payload, both ways.
	// Count is 0 in the first of an exchange.
	Sync Type = "sync"
	// Get asks for the events with those IDs. The answer's Count says how many
	// of the IDs it deals with, and Marks which archives served each event.
	Get Type = "get"
)

// Position is a cursor into a node's changes.
type Position struct {
	Epoch    string `json:"epoch"` // the sequence numbers are valid only within one
	SetSeq   uint64 `json:"set_seq"`
	EventSeq uint64 `json:"event_seq"`
}

// Message is anything that passes between nodes. Its type says which fields count.
type Message struct {
	Type        Type           `json:"type"`
	Group       string         `json:"group,omitempty"`   // of the nodes that it is for
	Archive     int            `json:"archive,omitempty"` // position among the archives, sorted by URL
	Filter      *nostr.Filter  `json:"filter,omitempty"`
	Proved      bool           `json:"proved,omitempty"`
	ProvedSince int64          `json:"proved_since,omitempty"`
	IDs         []nostr.ID     `json:"ids,omitempty"`
	Count       int64          `json:"count,omitempty"`
	Marks       []uint32       `json:"marks,omitempty"`
	Payload     []byte         `json:"payload,omitempty"`
	Position    Position       `json:"position,omitzero"`
	Entries     []lww.Entry    `json:"entries,omitempty"`
	Events      []*nostr.Event `json:"-"`
}

// Encode returns the message's wire form.
func (m *Message) Encode() []byte {
	head, _ := json.Marshal(m) // every field is of a type that always encodes
	data := append(make([]byte, 0, len(head)+int(nostr.SumSizes(m.Events))+len(m.Events)), head...)
	for _, e := range m.Events {
		data = append(append(data, '\n'), e.JSON...)
	}
	return data
}

// Decode reads a message. It checks the events' ids but not their signatures.
func Decode(data []byte) (*Message, error) {
	head, lines, _ := bytes.Cut(data, []byte{'\n'})
	m := new(Message)
	if err := json.Unmarshal(head, m); err != nil {
		return nil, fmt.Errorf("reading a peer's message: %w", err)
	}
	for line := range bytes.Lines(lines) {
		e, err := nostr.ParseEvent(line)
		if err != nil {
			return nil, fmt.Errorf("reading a peer's event: %w", err)
		}
		m.Events = append(m.Events, e)
	}
	return m, nil
}

// Batches cuts events into runs that each fit a message.
func Batches(events []*nostr.Event) (batches [][]*nostr.Event) {
	for len(events) > 0 {
		n := 1
		for bytes := events[0].Size(); n < len(events); n++ {
			if bytes += events[n].Size(); bytes > MaxEventBytes {
				break
			}
		}
		batches, events = append(batches, events[:n]), events[n:]
	}
	return batches
}
