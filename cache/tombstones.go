package cache

import (
	"encoding/binary"

	"github.com/perch/perch/nostr"
)

const (
	// tombstoneShare limits orphans to 1/tombstoneShare of the budget.
	tombstoneShare = 20
	// tombstoneBytes is about what one orphan costs.
	tombstoneBytes = 56
)

// cutoff is a position in result order. It hides the events that sort after it.
type cutoff struct {
	time int64  // one more than a created_at, so that the zero value hides nothing
	id   uint64 // the first bits of an id
}

// getCutoffThrough hides all events created at or before createdAt.
func getCutoffThrough(createdAt int64) cutoff { return cutoff{time: createdAt + 2, id: 1<<64 - 1} }

// getCutoffAfter hides the versions that e replaces.
func getCutoffAfter(e *nostr.Event) cutoff {
	return cutoff{e.CreatedAt + 1, binary.BigEndian.Uint64(e.ID[:])}
}

func (h cutoff) hides(other cutoff) bool {
	return h.time > other.time || h.time == other.time && h.id < other.id
}

type tombstone struct {
	cutoff
	refCount uint32 // stored events that require it
	queued   bool   // it is in orphans
}

// tombstones records which events must not be stored again. A tombstone that no stored event
// requires is an orphan. At most maxOrphans are kept, and the oldest are dropped first.
type tombstones struct {
	byKey      hashTable[uint64, tombstone]
	orphans    []uint64
	maxOrphans int // 0 is no limit
}

func (t *tombstones) getBytes() int64 { return t.byKey.bytes + int64(len(t.orphans))*12 }

func (t *tombstones) hasAny() bool { return t.byKey.bytes > 0 }

func (t *tombstones) hides(key uint64, e *nostr.Event) bool {
	return t.byKey.get(key).hides(getCutoffAfter(e))
}

// acquire extends the tombstone of key to h, and keeps it until release.
func (t *tombstones) acquire(key uint64, h cutoff) {
	entry := t.byKey.getOrInsert(key)
	if entry.refCount++; h.hides(entry.cutoff) {
		entry.cutoff = h
	}
}

func (t *tombstones) release(key uint64) {
	if t.byKey.get(key).refCount == 0 { // the relay URLs changed after a vanish request expired
		return
	}
	entry := t.byKey.getOrInsert(key)
	if entry.refCount--; entry.refCount > 0 || entry.queued || t.maxOrphans == 0 {
		return
	}
	entry.queued = true
	if t.orphans = append(t.orphans, key); len(t.orphans) <= t.maxOrphans {
		return
	}
	key, t.orphans = t.orphans[0], t.orphans[1:]
	if oldest := t.byKey.getOrInsert(key); oldest.refCount > 0 {
		oldest.queued = false
	} else {
		t.byKey.delete(key)
	}
}
