package coverage

import "github.com/perch/perch/nostr"

// exclusionSlots is the size of the hash table of exclusions. Keys that collide
// share a slot, which can only cause a false positive.
const exclusionSlots = 1 << 13

// exclusion is the range of created_at in which a key has events that the cache never stores.
type exclusion struct{ since, until, expires int64 }

// Exclude records an event that the archive may serve and the cache does not
// store, such as an ephemeral one. expires must outlast all existing coverage.
func (t *Table) Exclude(e *nostr.Event, now, expires int64) {
	if t.exclusions == nil {
		t.exclusions = make([]exclusion, exclusionSlots)
	}
	t.RevokeFilter(new(nostr.ByIDs(e.ID)))
	t.visitKeys(e, func(k Key) bool {
		slot := &t.exclusions[k%exclusionSlots]
		if slot.expires <= now {
			slot.since, slot.until = e.CreatedAt, e.CreatedAt
		}
		*slot = exclusion{min(slot.since, e.CreatedAt), max(slot.until, e.CreatedAt), expires}
		return true
	})
}

// HasExclusion reports whether an excluded event may match the filter, from f.Until down to oldest.
// It ignores the filter's kinds. An excluded id has no coverage, so it needs no exclusion.
func (t *Table) HasExclusion(f *nostr.Filter, now, oldest int64) bool {
	if t.exclusions == nil || f.IDs != nil {
		return false
	}
	d := Split(f)
	for i := range d.Len(f) {
		if slot := &t.exclusions[t.getKey(f, d, i)%exclusionSlots]; slot.expires > now && slot.until >= oldest && slot.since <= f.Until {
			return true
		}
	}
	return false
}
