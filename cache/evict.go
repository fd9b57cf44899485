package cache

import (
	"cmp"
	"math"
	"slices"

	"github.com/perch/perch/nostr"
)

// Evict removes a cache's events in order of eviction priority, and then oldest first, until
// Stats().Bytes is at most maxBytes or only pinned events remain. It returns the removed entries.
// An archive never evicts.
func (s *Store) Evict(maxBytes int64) (evicted []Entry) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	c, queue := s.contents, &s.contents.evictionQueue
	if c.getBytes() <= maxBytes {
		return nil // without blocking readers
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; queue.Len() > 0 && c.getBytes() > maxBytes; s.yieldLock() {
		slot := queue.slots[0]
		r := c.records.get(slot)
		if priority := r.getEvictionPriority(); priority > queue.keys[0] {
			queue.set(slot, priority) // it has been read since it was queued
			s.workSinceYield++
			continue
		}
		evicted = append(evicted, r.toEntry())
		s.removeSlot(slot, causeEvicted)
	}
	return evicted
}

// Pin excludes the events with those ids from eviction until Unpin has been
// called as often. An id may be pinned before its event is stored. A pinned event
// can still be replaced, deleted or expire.
func (s *Store) Pin(ids ...nostr.ID) { s.addPins(ids, +1) }

// Unpin reverses one Pin of each id. It does not evict.
func (s *Store) Unpin(ids ...nostr.ID) { s.addPins(ids, -1) }

func (s *Store) addPins(ids []nostr.ID, delta int) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	c := s.contents
	for _, id := range ids {
		if c.pins[id] += delta; c.pins[id] <= 0 {
			delete(c.pins, id)
		}
		if slot := c.findSlotByID(&id); slot != 0 {
			c.updateEvictionQueue(slot)
		}
	}
}

// updateEvictionQueue queues the record in slot if it may be evicted, and
// otherwise removes it from the queue.
func (c *contents) updateEvictionQueue(slot uint32) {
	if r := c.records.get(slot); c.evictable && c.pins[r.ID] == 0 {
		c.evictionQueue.set(slot, r.getEvictionPriority())
	} else {
		c.evictionQueue.remove(slot)
	}
}

// ListHottest returns the entries that would be evicted last, highest priority first, up to
// maxBytes of JSON.
func (s *Store) ListHottest(maxBytes int64) (hottest []Entry) {
	type ranked struct {
		priority uint64
		*record
	}
	var all []ranked
	s.scan(0, math.MaxInt, func(r *record) { all = append(all, ranked{r.getEvictionPriority(), r}) })
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Compare(b.priority, a.priority) })
	for _, r := range all {
		if maxBytes -= int64(len(r.JSON)); maxBytes < 0 {
			break
		}
		if entry, ok := s.Get(r.ID); ok {
			hottest = append(hottest, entry)
		}
	}
	return hottest
}
