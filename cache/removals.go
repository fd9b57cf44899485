package cache

import (
	"fmt"
	"strings"

	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/nostr"
)

// A removal marker records that an event is gone from an archive where no stored event implies it:
// the latest version at an address was deleted or expired, or a deletion that expires or was not
// stored removed the event. A marker for an address also hides the older versions. Replicas merge
// their markers.
const (
	markerStatePrefix = "store.removals."
	idKeyPrefix       = "e:"
	addressKeyPrefix  = "a:"
)

func formatMarkerKey(e *nostr.Event) string {
	if a, ok := e.Address(); ok {
		return fmt.Sprintf("%s%d:%s:%s", addressKeyPrefix, a.Kind, a.PubKey, a.D)
	}
	return idKeyPrefix + e.ID.String()
}

// addMarker records the removal of e. A cache keeps no markers.
func (s *Store) addMarker(e *nostr.Event) {
	if markers := s.contents.markers; markers != nil {
		markers.Merge(lww.Entry{Key: formatMarkerKey(e), Version: e.CreatedAt, Value: e.ID.String(), Time: s.clock().UnixMilli()})
	}
}

// checkMarkers returns Stored unless a marker hides e.
func (c *contents) checkMarkers(e *nostr.Event) Outcome {
	if c.markers == nil || c.markers.LastSeq() == 0 {
		return Stored
	}
	if marker, found := c.markers.Get(formatMarkerKey(e)); found {
		return applyMarker(&marker, e)
	}
	return Stored
}

// applyMarker returns the outcome for an event that has the marker's key.
func applyMarker(marker *lww.Entry, e *nostr.Event) Outcome {
	switch id := e.ID.String(); {
	case id == marker.Value:
		return Deleted
	case e.CreatedAt < marker.Version || e.CreatedAt == marker.Version && id > marker.Value:
		return Superseded
	}
	return Stored
}

// findMarkerSlot returns the slot of the stored event with that marker key, or 0.
func (c *contents) findMarkerSlot(key string) uint32 {
	if text, ok := strings.CutPrefix(key, addressKeyPrefix); ok {
		if a, valid := nostr.ParseAddress(text); valid {
			return c.findSlotByAddress(a)
		}
	} else if id, err := nostr.ParseID(strings.TrimPrefix(key, idKeyPrefix)); err == nil {
		return c.findSlotByID(&id)
	}
	return 0
}

// RemovalMarkers returns an archive's removal markers, for replicas to read. It
// returns nil on a cache. Change the set only through MergeRemovalMarkers.
func (s *Store) RemovalMarkers() *lww.Set { return s.backlog.markers }

// MergeRemovalMarkers adds a replica's markers to an archive's, and removes the
// events that they hide.
func (s *Store) MergeRemovalMarkers(markers []lww.Entry) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, marker := range markers {
		s.contents.markers.Merge(marker)
		if slot := s.contents.findMarkerSlot(marker.Key); slot != 0 {
			switch applyMarker(&marker, &s.contents.records.get(slot).Event) {
			case Deleted:
				s.removeSlot(slot, causeDeleted)
			case Superseded:
				s.removeSlot(slot, causeOutdated)
			default:
			}
		}
		s.workSinceYield++
		s.yieldLock()
	}
}

// deleteWithoutStoring removes the stored events that e deletes, and adds markers for only those,
// so a full archive shrinks however many tags e has.
func (s *Store) deleteWithoutStoring(e *nostr.Event) {
	reason := causeDeleted
	if e.Kind == nostr.KindVanish {
		reason = causeVanished
	}
	s.mu.Unlock() // s.writeMu suffices to read the tags
	slots := s.contents.findDeletedSlots(e)
	s.mu.Lock()
	for _, slot := range slots {
		s.addMarker(&s.contents.records.get(slot).Event)
		s.removeSlot(slot, reason)
		s.yieldLock()
	}
}

// retainExpired keeps an expired deletion or vanish request in an archive's file, and in effect.
// Beyond their share of the budget the oldest are released.
func (s *Store) retainExpired(r *record) {
	c := s.contents
	c.retained = append(c.retained, r)
	c.retainedBytes += estimateBytes(&r.Event)
	for s.budget > 0 && c.retainedBytes > s.budget/tombstoneShare {
		oldest := c.retained[0]
		c.retained[0], c.retained = nil, c.retained[1:]
		c.retainedBytes -= estimateBytes(&oldest.Event)
		s.releaseTombstones(&oldest.Event)
		s.backlog.remove(oldest, true)
	}
}
