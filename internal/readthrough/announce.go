package readthrough

import (
	"math/bits"
	"slices"

	"github.com/perch/perch/nostr"
)

// markAnnounced returns the events that have not been announced and are not obsolete, and records
// them as announced. The caller holds announceMu, and has since before it stored the events.
func (up *upstream) markAnnounced(events []*nostr.Event) (unannounced []*nostr.Event) {
	b, lastSeq := up.backend, up.store.LastSeq()
	for _, e := range events {
		if !b.announced.has(e.ID) && !up.isLateCopy(e) {
			b.announced.add(e.ID, lastSeq)
			unannounced = append(unannounced, e)
		}
	}
	b.announcedCount.Store(b.announced.addedCount)
	// This includes an event that was replaced or deleted within its own batch.
	return slices.DeleteFunc(unannounced, up.store.IsObsolete)
}

// isLateCopy reports whether e was cached from another archive before the oldest
// retained announcement. The caller holds announceMu.
func (up *upstream) isLateCopy(e *nostr.Event) bool {
	announced := up.backend.announced.lru
	if len(up.archives) == 1 || announced.Len() < maxRecentIDs {
		return false
	}
	_, oldestSeq, _ := announced.GetOldest()
	entry, ok := up.store.Get(e.ID)
	return ok && entry.Seq <= oldestSeq && bits.OnesCount32(uint32(entry.Source.Archives)) > 1
}

// removeAnnounced deletes the announced events from events, in place. ok is
// false if some ids are discarded that were announced since announcedCount was sinceCount.
func (b *Backend) removeAnnounced(events []*nostr.Event, sinceCount int64) (rest []*nostr.Event, ok bool) {
	b.announceMu.Lock()
	defer b.announceMu.Unlock()
	if !b.announced.hasAllSince(sinceCount) {
		return events, false
	}
	return slices.DeleteFunc(events, func(e *nostr.Event) bool { return b.announced.has(e.ID) }), true
}

// discardAnnounced empties the record, and makes removeAnnounced fail for every earlier count.
func (b *Backend) discardAnnounced() {
	b.announceMu.Lock()
	defer b.announceMu.Unlock()
	b.announced.lru.Purge()
	b.announced.addedCount += maxRecentIDs + 1
	b.announcedCount.Store(b.announced.addedCount)
}

// announce delivers the result of markAnnounced to subscriptions, and to the nodes that follow this one.
func (b *Backend) announce(events []*nostr.Event) {
	if len(events) == 0 {
		return
	}
	b.replayLog.beginBatch(events)
	for _, e := range events {
		b.Hub.Publish(e)
	}
	b.replayLog.endBatch()
	b.sendFeedPositions()
}
