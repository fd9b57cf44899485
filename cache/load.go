package cache

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// load reads the contents from the database. A crash may have kept records that were replaced or
// deleted, so it applies the rules again in sequence order.
func (s *Store) load() error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if err := s.replayRecords(); err != nil {
		return err
	}
	s.removeExpired(s.now())
	s.loadAccesses()

	c := s.contents
	s.issuedSeq = max(c.lastSeq, s.db.LastSeq())
	c.lastSeq = s.issuedSeq
	var postings []posting.Posting
	c.replayableFrom = 0
	var previous uint64
	for p := range c.bySeq.After(0) {
		if uint64(p.Time) != previous+1 {
			c.replayableFrom = uint64(p.Time) - 1
		}
		previous = uint64(p.Time)
		postings = append(postings, posting.Posting{Time: c.records.get(p.Slot).CreatedAt, Slot: p.Slot})
	}
	if previous != c.lastSeq {
		c.replayableFrom = c.lastSeq
	}

	// In ascending order each posting is prepended to its list, which fills the blocks.
	slices.SortFunc(postings, func(a, b posting.Posting) int {
		if a.Time != b.Time {
			return cmp.Compare(a.Time, b.Time)
		}
		return c.records.get(b.Slot).ID.Compare(c.records.get(a.Slot).ID)
	})
	for _, p := range postings {
		c.keys = c.hash.appendKeys(c.keys[:0], &c.records.get(p.Slot).Event)
		c.index.add(p.Slot, c.keys)
	}
	c.indexed = true
	return nil
}

func (s *Store) replayRecords() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, anyVanished := s.contents, false
	for stored := range s.db.Records() {
		e, err := nostr.Restore(stored.JSON)
		if err != nil {
			return fmt.Errorf("record %d of the data directory: %w", stored.Seq, err)
		}
		r := newRecord(&e, stored.Seq, toSecond(stored.FirstSeen))
		r.archives = c.archives
		s.applyPersisted(r, c.classifyInsert(&r.Event))
		anyVanished = anyVanished || c.isVanishRequest(&r.Event)
	}
	// Without the index, a vanish request could not find earlier events, nor a recipient's deletion
	// its gift wrap.
	for slot := uint32(1); c.tombstones.hasAny() && slot <= c.records.last; slot++ {
		switch r := c.records.get(slot); {
		case r == nil:
		case anyVanished && c.isVanished(&r.Event):
			s.removeSlot(slot, causeVanished)
		case r.Kind == nostr.KindGiftWrap && c.isDeleted(&r.Event):
			s.removeSlot(slot, causeDeleted)
		}
	}
	return nil
}
