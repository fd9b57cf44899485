package cache

import (
	"unsafe"

	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// Memory of an event besides its JSON and its index entries, in bytes.
const (
	recordBytes = int64(unsafe.Sizeof(record{})) + 8 // and its slot
	dbItemBytes = 100                                // BuntDB's item, key and tree
	queueBytes  = 18                                 // one queue entry
)

// contents is a store's state in memory. Changing it requires both Store.writeMu and Store.mu, so
// either is enough to read it.
type contents struct {
	hash        hasher
	records     records
	byID        hashTable[uint32, uint32] // the first of a chain through record.nextSameHash
	byAddress   hashTable[uint64, uint32]
	index       index
	indexed     bool         // false while loading, when index is still empty
	pendingSlot uint32       // whose postings are being added or removed; hidden from searches
	bySeq       posting.List // with sequence numbers as times
	expiry      queue
	tombstones  tombstones

	// Used only by an archive.
	markers       *lww.Set  // removal markers
	retained      []*record // expired deletions and vanish requests, oldest first
	retainedBytes int64

	archives       ArchiveSet // all that are configured
	unmarkedCount  int        // records whose archives include no configured one
	relayURLs      []string
	lastSeq        uint64
	replayableFrom uint64
	version        uint64 // incremented by each change to the postings

	eventBytes, paddingBytes, bySeqBytes int64

	// Guarded by Store.writeMu alone.
	evictable     bool
	evictionQueue queue            // by the eviction priority when queued, which is at most the current one
	pins          map[nostr.ID]int // reference counts; pinned records are not in the eviction queue
	keys          []uint64
}

func newContents(archives ArchiveSet, relayURLs []string, evictable bool, budget int64) *contents {
	c := &contents{hash: newHasher(), archives: archives, relayURLs: relayURLs, evictable: evictable, pins: map[nostr.ID]int{}}
	c.index.records = &c.records
	if budget > 0 {
		c.tombstones.maxOrphans = max(int(budget/tombstoneShare/tombstoneBytes), 1)
	}
	return c
}

func (c *contents) getIndexBytes() int64 {
	return c.index.getBytes() + c.byID.bytes + c.byAddress.bytes + c.bySeqBytes
}

// getBytes returns the memory that the budget counts.
func (c *contents) getBytes() int64 {
	queuedCount := c.expiry.Len()
	if c.evictable {
		queuedCount += c.records.getLength() // readers may not access evictionQueue
	}
	removalBytes := c.tombstones.getBytes() + c.retainedBytes
	if c.markers != nil {
		removalBytes += c.markers.Bytes()
	}
	return c.eventBytes + c.paddingBytes + c.getIndexBytes() + removalBytes +
		int64(c.records.getLength())*(recordBytes+dbItemBytes) + int64(queuedCount)*queueBytes
}

// getPaddingBytes returns the average allocator padding of the JSON of e.
func getPaddingBytes(e *nostr.Event) int64 { return min(int64(len(e.JSON))/16, 4096) }

// estimateBytes returns about how much e adds to contents.getBytes.
func estimateBytes(e *nostr.Event) int64 {
	size := int64(len(e.JSON))
	return size + getPaddingBytes(e) + size/8 + recordBytes + dbItemBytes
}

// mayHideEvents reports whether View.Archives set to archives may hide some event.
func (c *contents) mayHideEvents(archives ArchiveSet) bool {
	return archives != 0 && (c.archives&^archives != 0 || c.unmarkedCount > 0)
}

func (c *contents) setArchives(r *record, archives ArchiveSet) {
	c.addUnmarked(r, -1)
	r.archives = archives
	c.addUnmarked(r, +1)
}

func (c *contents) addUnmarked(r *record, change int) {
	if r.archives&c.archives == 0 {
		c.unmarkedCount += change
	}
}

// findSlotByID returns 0 if the event is not stored.
func (c *contents) findSlotByID(id *nostr.ID) uint32 {
	slot := c.byID.get(c.hash.getIDKey(id))
	for slot != 0 && c.records.get(slot).ID != *id {
		slot = c.records.get(slot).nextSameHash
	}
	return slot
}

// findSlotByAddress returns the slot of the version stored at a, or 0.
func (c *contents) findSlotByAddress(a nostr.Address) uint32 {
	return c.byAddress.get(c.hash.getAddressKey(a))
}

// link adds the record in slot to every lookup structure except the posting index. Its id and
// address must not be linked already.
func (c *contents) link(slot uint32) {
	r := c.records.get(slot)
	first := c.byID.getOrInsert(c.hash.getIDKey(&r.ID))
	r.nextSameHash, *first = *first, slot
	if a, ok := r.Address(); ok {
		*c.byAddress.getOrInsert(c.hash.getAddressKey(a)) = slot
	}
	c.bySeqBytes += c.bySeq.Insert(posting.Posting{Time: int64(r.seq), Slot: slot}, posting.Bound{Time: int64(r.seq)}, nil)
	if r.expiresAt != never {
		c.expiry.set(slot, uint64(r.expiresAt))
	}
	c.updateEvictionQueue(slot)
	c.lastSeq = max(c.lastSeq, r.seq)
	c.updateTotals(r, +1)
}

// unlink is the reverse of link.
func (c *contents) unlink(slot uint32) {
	r := c.records.get(slot)
	c.unlinkID(slot, r)
	if a, ok := r.Address(); ok {
		c.byAddress.delete(c.hash.getAddressKey(a))
	}
	c.bySeqBytes += c.bySeq.Remove(slot, posting.Bound{Time: int64(r.seq)}, nil)
	c.expiry.remove(slot)
	c.evictionQueue.remove(slot)
	c.updateTotals(r, -1)
}

func (c *contents) unlinkID(slot uint32, r *record) {
	key := c.hash.getIDKey(&r.ID)
	link := c.byID.getOrInsert(key)
	if *link == slot && r.nextSameHash == 0 {
		c.byID.delete(key)
		return
	}
	for *link != slot {
		link = &c.records.get(*link).nextSameHash
	}
	*link = r.nextSameHash
}

func (c *contents) updateTotals(r *record, sign int) {
	c.version++
	c.addUnmarked(r, sign)
	c.eventBytes += int64(sign * len(r.JSON))
	c.paddingBytes += int64(sign) * getPaddingBytes(&r.Event)
}
