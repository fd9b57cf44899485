package live

import (
	"hash/maphash"
	"slices"

	"github.com/perch/perch/nostr"
)

// key stands for an id, an author, a tag value or a kind. A collision costs
// only a needless match.
type key uint64

// unindexed is the key of filters with nothing to index; every event has it.
const unindexed key = 1 << 16

type hasher struct{ seed maphash.Seed }

func (h hasher) hash(value [32]byte) key { return key(maphash.Bytes(h.seed, value[:])) }

func (h hasher) tag(name, value string) key {
	return key(maphash.String(h.seed, name)*31 + maphash.String(h.seed, value))
}

// ofFilters returns, for each filter, the keys of its most selective dimension.
func (h hasher) ofFilters(filters []nostr.Filter) (keys []key) {
	for i := range filters {
		switch f := &filters[i]; {
		case f.Impossible():
		case f.IDs != nil:
			for _, id := range f.IDs {
				keys = append(keys, h.hash(id))
			}
		case f.Authors != nil:
			for _, author := range f.Authors {
				keys = append(keys, h.hash(author))
			}
		case len(f.Tags) > 0:
			for _, value := range f.Tags[0].Values {
				keys = append(keys, h.tag(f.Tags[0].Name, value))
			}
		case len(f.AllOf) > 0:
			keys = append(keys, h.tag(f.AllOf[0].Name, f.AllOf[0].Values[0]))
		case f.Kinds != nil:
			for _, kind := range f.Kinds {
				keys = append(keys, key(kind))
			}
		default:
			keys = append(keys, unindexed)
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

// ofEvent appends every key under which a filter that matches the event may sit.
func (h hasher) ofEvent(keys []key, e *nostr.Event) []key {
	keys = append(keys, unindexed, key(e.Kind), h.hash(e.ID), h.hash(e.PubKey))
	for name, value := range e.Tags() {
		keys = append(keys, h.tag(name, value))
	}
	// A tag repeated thousands of times must not walk its bucket as often.
	slices.Sort(keys)
	return slices.Compact(keys)
}
