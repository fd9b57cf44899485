package cache

import (
	"slices"

	"github.com/perch/perch/nostr"
)

// Except for beginWrite and removeExpired, the methods in this file are called with Store.writeMu
// and Store.mu held.

// maxWorkPerLock is how many postings a writer changes before it yields Store.mu.
const maxWorkPerLock = 256

// longJSON is the event size from which Store.mu is released while the tags are parsed.
const longJSON = 16 << 10

// cause is why an event left the store.
type cause uint8

const (
	causeReplaced cause = iota
	causeOutdated       // replaced by a version that is not stored
	causeDeleted
	causeVanished
	causeExpired
	causeEvicted
	causeRemoved
	causeCount
)

func (c cause) String() string {
	return [causeCount]string{"replaced", "outdated", "deleted", "vanished", "expired", "evicted", "removed"}[c]
}

// yieldLock briefly releases s.mu to waiting readers, once maxWorkPerLock is reached.
func (s *Store) yieldLock() {
	if s.workSinceYield >= maxWorkPerLock {
		s.workSinceYield = 0
		s.mu.Unlock()
		s.mu.Lock()
	}
}

// insertRecord stores a record that classifyInsert has accepted, and applies its effects. Readers
// see the old version at an address or the new one, never both or neither.
func (s *Store) insertRecord(r *record) {
	s.applyDeletion(&r.Event)
	c := s.contents
	var old uint32
	if a, ok := r.Address(); ok {
		old = c.findSlotByAddress(a)
	}
	slot := c.records.add(r)
	s.updatePostings(slot, c.index.add)
	s.unlinkSlot(old, causeReplaced)
	c.link(slot)
	s.freeSlot(old)
}

// updatePostings adds or removes the postings of a record that is not linked. There may be
// thousands, so it yields s.mu between chunks.
func (s *Store) updatePostings(slot uint32, change func(slot uint32, keys []uint64)) {
	c := s.contents
	if !c.indexed {
		return
	}
	e := &c.records.get(slot).Event
	c.pendingSlot = slot
	isLong := len(e.JSON) >= longJSON
	if isLong {
		s.mu.Unlock()
	}
	c.keys = c.hash.appendKeys(c.keys[:0], e)
	if isLong {
		s.mu.Lock()
	}
	for keys := range slices.Chunk(c.keys, maxWorkPerLock) {
		if isLong {
			s.yieldLock()
		}
		change(slot, keys)
		s.workSinceYield += len(keys)
		c.version++
	}
	c.pendingSlot = 0
}

// applyDeletion applies a deletion or a vanish request, and acquires its tombstones.
func (s *Store) applyDeletion(e *nostr.Event) {
	if !isDeletionKind(e.Kind) {
		return
	}
	expires := toSecond(e.Expiration()) != never // a replica that is down may never get e
	for target := range s.contents.listTargets(e) {
		s.contents.tombstones.acquire(target.key, target.cutoff)
		if target.slot != 0 && expires {
			s.addMarker(&s.contents.records.get(target.slot).Event)
		}
		s.removeSlot(target.slot, causeDeleted)
		s.yieldLock()
	}
	for _, slot := range s.contents.findVanishedSlots(e) {
		s.removeSlot(slot, causeVanished)
		s.yieldLock()
	}
}

// releaseTombstones releases the tombstones that applyDeletion acquired.
func (s *Store) releaseTombstones(e *nostr.Event) {
	for target := range s.contents.listTargets(e) {
		s.contents.tombstones.release(target.key)
	}
}

// removeSlot removes the event in slot, unless slot is 0.
func (s *Store) removeSlot(slot uint32, reason cause) {
	s.unlinkSlot(slot, reason)
	s.freeSlot(slot)
}

// freeSlot is the second half of removeSlot, and may yield s.mu.
func (s *Store) freeSlot(slot uint32) {
	if slot != 0 {
		s.updatePostings(slot, s.contents.index.remove)
		s.contents.records.remove(slot)
	}
}

// unlinkSlot is the first half of removeSlot: it unlinks the record and queues its removal from
// disk.
func (s *Store) unlinkSlot(slot uint32, reason cause) {
	if slot == 0 {
		return
	}
	c := s.contents
	r := c.records.get(slot)
	c.unlink(slot)
	s.removed[reason].Add(1)

	isLastVersion := reason != causeReplaced && (r.Kind.Replaceable() || r.Kind.Addressable())
	if isLastVersion {
		c.replayableFrom = max(c.replayableFrom, r.seq)
		if reason == causeDeleted || reason == causeExpired {
			s.addMarker(&r.Event)
		}
	}
	switch {
	case c.evictable:
		s.releaseTombstones(&r.Event)
		s.backlog.remove(r, false)
	case reason == causeExpired && isDeletionKind(r.Kind):
		s.retainExpired(r)
	default:
		s.backlog.remove(r, isLastVersion || isDeletionKind(r.Kind))
	}
}

// beginWrite locks s.writeMu, which the caller must unlock, removes the expired
// events, and returns the current time.
func (s *Store) beginWrite() second {
	s.writeMu.Lock()
	now := s.now()
	s.removeExpired(now)
	return now
}

// removeExpired removes the events that have expired at now. The caller holds s.writeMu.
func (s *Store) removeExpired(now second) {
	expiry := &s.contents.expiry
	if !expiry.hasKeyAtMost(uint64(now)) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for expiry.hasKeyAtMost(uint64(now)) {
		s.removeSlot(expiry.slots[0], causeExpired)
		s.yieldLock()
	}
}
