package cache

import (
	"github.com/perch/perch/nostr"
)

// Put adds an event to a cache. It neither waits for the disk nor evicts.
//
// For an event that is stored already it adds src.Archives, and keeps the later At with its By.
// isRequested means that a client queried the event, which is then evicted later than those that
// only arrived on the feed.
//
// An archive accepts events only through Commit, and returns Full.
func (s *Store) Put(e *nostr.Event, src Source, isRequested bool) Outcome {
	if s.role != RoleCache {
		return Full
	}
	now := s.beginWrite()
	defer s.writeMu.Unlock()
	outcome := s.contents.classifyAt(e, now)
	if outcome != Stored && outcome != Duplicate {
		return outcome
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if outcome == Duplicate {
		r := s.contents.records.get(s.contents.findSlotByID(&e.ID))
		s.contents.setArchives(r, r.archives|src.Archives)
		if r.isRequested = r.isRequested || isRequested; src.At > r.confirmedAt {
			r.confirmedAt, r.confirmedBy = src.At, src.By
		}
		return Duplicate
	}
	s.issuedSeq++
	r := newRecord(e, s.issuedSeq, now)
	r.archives, r.confirmedAt, r.confirmedBy, r.isRequested = src.Archives, src.At, src.By, isRequested
	s.insertRecord(r)
	s.backlog.put(r)
	return Stored
}

// Supersede applies the effects of e without storing it: the events that it replaces or deletes
// are removed, and refused for as long as their tombstones are kept.
func (s *Store) Supersede(e *nostr.Event) {
	a, hasAddress := e.Address()
	if !hasAddress && !isDeletionKind(e.Kind) {
		return
	}
	now := s.beginWrite()
	defer s.writeMu.Unlock()
	if s.contents.classifyAt(e, now) != Stored {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !hasAddress {
		s.applyDeletion(e)
		s.releaseTombstones(e)
		return
	}
	key := s.contents.hash.getReplacedKey(a)
	s.contents.tombstones.acquire(key, getCutoffAfter(e))
	s.contents.tombstones.release(key)
	s.removeSlot(s.contents.findSlotByAddress(a), causeOutdated)
}

// Unmark records that archives no longer have the event, and removes it if no archive does.
func (s *Store) Unmark(id nostr.ID, archives ArchiveSet) (removed bool) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	slot := s.contents.findSlotByID(&id)
	if slot == 0 {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.contents.records.get(slot)
	if s.contents.setArchives(r, r.archives&^archives); r.archives != 0 {
		return false
	}
	s.removeSlot(slot, causeRemoved)
	return true
}

// Remove deletes an event without a tombstone. It reports whether the event was stored.
func (s *Store) Remove(id nostr.ID) bool { return s.Unmark(id, ^ArchiveSet(0)) }
