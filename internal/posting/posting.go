// Package posting encodes posting lists as blocks of varint deltas, and reads
// them through cursors.
//
// Postings are in result order: highest created_at first, and lowest id first
// within one second.
package posting

import "github.com/perch/perch/nostr"

// Posting is an event's entry in a list.
type Posting struct {
	Time int64  // the event's created_at
	Slot uint32 // the event's number in its store; never 0
}

// Bound is a position in result order. If ID is nil it is the start of the second Time.
type Bound struct {
	Time int64
	ID   *nostr.ID
}

// Events resolves slots. Comparisons use it only for equal times, so it may be
// nil where times are unique or Bound.ID is nil.
type Events interface {
	// GetEvent returns the event in slot. The event must never change.
	GetEvent(slot uint32) *nostr.Event
}

// GetBound returns the position of p.
func (p Posting) GetBound(events Events) Bound { return Bound{p.Time, &events.GetEvent(p.Slot).ID} }

// Before reports whether p sorts before b.
func (p Posting) Before(b Bound, events Events) bool {
	return p.Time > b.Time || p.Time == b.Time && isBelowID(p.Slot, b.ID, events)
}

// Precedes reports whether p sorts before other.
func (p Posting) Precedes(other Posting, events Events) bool {
	return p.Time > other.Time || p.Time == other.Time && isBelowSlot(p.Slot, other.Slot, events)
}

func isBelowID(slot uint32, id *nostr.ID, events Events) bool {
	return id != nil && events.GetEvent(slot).ID.Compare(*id) < 0
}

func isBelowSlot(slot, other uint32, events Events) bool {
	return slot != other && events.GetEvent(slot).ID.Compare(events.GetEvent(other).ID) < 0
}
