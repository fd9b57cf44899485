package live

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/perch/perch/nostr"
)

const (
	// A sentLog retains at least the last liveGenerationSize live events, and the
	// newest maxStored stored ones.
	liveGenerationSize = 1024
	maxStored          = 10_000
	// dedicatedGenerationSize replaces liveGenerationSize for a subscription with
	// listeners, whose events the node does not deduplicate.
	dedicatedGenerationSize = 8192
)

// eventKey is an event in eight bytes: its created_at, then the end of its id.
type eventKey uint64

func makeEventKey(e *nostr.Event) eventKey {
	return eventKey(min(e.CreatedAt, math.MaxUint32))<<32 | eventKey(binary.BigEndian.Uint32(e.ID[28:]))
}

// searchKeys is a binary search with a fast path: a new event is nearly always the newest.
func searchKeys(keys []eventKey, key eventKey) (index int, found bool) {
	if len(keys) == 0 || key > keys[len(keys)-1] {
		return len(keys), false
	}
	return slices.BinarySearch(keys, key)
}

// sentLog is what a subscription has been sent. It prevents duplicates: an event
// that is both stored and live, arrives by two paths, or is fetched again after a gap.
type sentLog struct {
	// Each is sorted. Live events are dropped in the order that they were sent, not by
	// date, so that a backdated one is retained as long as any.
	stored, young, old []eventKey
	SentStats
	isFrozen     bool // nothing is dropped, since a catch-up compares its results with the log
	hasDedicated bool // some events come from a dedicated connection
}

// SentStats describes a subscription's record of the events that it was sent.
type SentStats struct {
	TotalCount int // including dropped events
	HasDropped bool
	// DroppedUnpublished is set if a dropped event may have come by another path than Hub.Publish.
	DroppedUnpublished bool
}

func (l *sentLog) len() int { return len(l.stored) + len(l.young) + len(l.old) }

func (l *sentLog) has(e *nostr.Event) bool {
	key := makeEventKey(e)
	_, stored := searchKeys(l.stored, key)
	_, young := searchKeys(l.young, key)
	_, old := searchKeys(l.old, key)
	return stored || young || old
}

// addLive reports whether the event is new.
func (l *sentLog) addLive(e *nostr.Event) bool {
	if l.has(e) {
		return false
	}
	index, _ := searchKeys(l.young, makeEventKey(e))
	l.young = slices.Insert(l.young, index, makeEventKey(e))
	l.TotalCount++
	return true
}

// addStored records events, which are usually newest first, and returns those that are new.
func (l *sentLog) addStored(events []*nostr.Event) []*nostr.Event {
	inOrder := l.len() == 0
	if !inOrder {
		events = slices.DeleteFunc(slices.Clone(events), l.has)
	}
	l.TotalCount += len(events)
	keys := slices.Grow(l.stored, len(events))
	for _, e := range slices.Backward(events) {
		keys = append(keys, makeEventKey(e))
		// Only events within one second are out of order, and they are usually few.
		for i := len(keys) - 1; inOrder && i > 0 && keys[i] < keys[i-1]; i-- {
			keys[i], keys[i-1] = keys[i-1], keys[i]
			inOrder = len(keys)-i < 16
		}
	}
	if l.stored = keys; !inOrder {
		slices.Sort(keys)
	}
	return events
}

// trim drops the events beyond the log's bounds.
func (l *sentLog) trim() {
	if l.isFrozen {
		return
	}
	generationSize := liveGenerationSize
	if l.hasDedicated {
		generationSize = dedicatedGenerationSize
	}
	if len(l.young) >= generationSize {
		if len(l.old) > 0 {
			l.HasDropped, l.DroppedUnpublished = true, l.DroppedUnpublished || l.hasDedicated
		}
		l.old, l.young = l.young, nil
	}
	if excess := len(l.stored) - maxStored; excess > maxStored {
		l.stored, l.HasDropped, l.DroppedUnpublished = slices.Clone(l.stored[excess:]), true, true
	}
}
