package cache

import (
	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
)

// search is a pooled query.Search, and the query.Index that it reads: the
// store's contents, as one View sees them at one time.
type search struct {
	query.Search
	contents *contents
	archives ArchiveSet
	now      second

	found []*record
	refs  []ref // scratch space of OpenLists
}

func (s *Store) newSearch(f *nostr.Filter, v *View) *search {
	q := s.searches.Get().(*search)
	q.Filter, q.now = *f, s.now()
	if v != nil {
		q.Private, q.Keys, q.archives = v.Private, v.Keys, v.Archives
	}
	return q
}

func (s *Store) releaseSearch(q *search) {
	q.clearFound()
	q.reset()
	s.searches.Put(q)
}

func (q *search) reset() *search {
	q.Reset(q)
	q.contents, q.archives = nil, 0
	return q
}

func (q *search) clearFound() {
	clear(q.found)
	q.found = q.found[:0]
}

// beginBatch is called under the read lock, which is held until the batch ends.
func (q *search) beginBatch(c *contents) query.IndexState {
	q.contents = c
	return query.IndexState{Version: c.version, HasHidden: c.pendingSlot != 0 || c.expiry.hasKeyAtMost(uint64(q.now)) || c.mayHideEvents(q.archives)}
}

// searchBatch appends at most maxCount matches to q.found, and reports whether they are the last.
func (s *Store) searchBatch(q *search, maxCount int) (done bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	slots, done := q.NextBatch(q.beginBatch(s.contents), maxCount)
	for _, slot := range slots {
		q.found = append(q.found, s.contents.records.get(slot))
	}
	return done
}

// GetEvent implements query.Index.
func (q *search) GetEvent(slot uint32) *nostr.Event { return q.contents.records.GetEvent(slot) }

// IsHidden implements query.Index.
func (q *search) IsHidden(slot uint32) bool {
	r := q.contents.records.get(slot)
	return slot == q.contents.pendingSlot || r.isExpired(q.now) || q.archives != 0 && q.archives&r.archives == 0
}

// CountHidden implements query.Index. Only expired events can be counted without a full scan.
func (q *search) CountHidden(f *nostr.Filter, excluded nostr.KindSet) (count int, ok bool) {
	c, stepCount := q.contents, 0
	if c.mayHideEvents(q.archives) || c.pendingSlot != 0 && f.Match(q.GetEvent(c.pendingSlot)) {
		return 0, false
	}
	ok = c.expiry.visit(0, uint64(q.now), func(slot uint32) bool {
		e := q.GetEvent(slot)
		if !excluded.Has(e.Kind) && f.Match(e) {
			count++
		}
		stepCount += query.GetTagScanSteps(e)
		return stepCount < query.MaxBatchSteps
	})
	return count, ok
}

// OpenLists implements query.Index. It looks up all keys before it reads any
// list, since a short loop lets the processor overlap the cache misses.
func (q *search) OpenLists(term *query.Term, kinds []nostr.Kind, visit query.ListVisitor) {
	c, refs := q.contents, q.refs[:0]
	if term.Field == query.FieldNone {
		refs = append(refs, c.index.refs.get(allEventsKey))
	}
	for i := range term.IDs {
		refs = append(refs, ref(c.findSlotByID(&term.IDs[i])))
	}
	for _, value := range term.Tag.Values {
		refs = append(refs, c.index.refs.get(c.hash.getTagKey(term.Tag.Name, value)))
	}
	byAddress := term.Field == query.FieldAuthor && len(kinds) == 1 && kinds[0].Replaceable()
	for i := range term.PubKeys {
		key := &term.PubKeys[i]
		if byAddress {
			refs = append(refs, ref(c.findSlotByAddress(nostr.Address{Kind: kinds[0], PubKey: *key})))
			continue
		}
		refs = append(refs, c.index.refs.get(c.hash.getAuthorKey(key)))
		if term.Field == query.FieldParticipant {
			refs = append(refs, c.index.refs.get(c.hash.getRecipientKey(key)))
		}
	}
	for _, location := range refs {
		c.index.open(location, kinds, visit)
	}
	q.refs = refs
}
