package readthrough

import (
	"encoding/binary"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/perch/perch/nostr"
)

const maxRecentIDs = 1 << 15

// recentIDs maps the last maxRecentIDs distinct ids that were added to a value each.
type recentIDs[V any] struct {
	lru        *simplelru.LRU[uint64, V]
	addedCount int64
}

func newRecentIDs[V any]() recentIDs[V] {
	lru, _ := simplelru.NewLRU[uint64, V](maxRecentIDs, nil) // fails only for a size below 1
	return recentIDs[V]{lru: lru}
}

// shortenID returns the id's last bytes, because proof of work makes its first ones zero.
func shortenID(id nostr.ID) uint64 { return binary.BigEndian.Uint64(id[24:]) }

func (r *recentIDs[V]) has(id nostr.ID) bool { return r.lru.Contains(shortenID(id)) }

func (r *recentIDs[V]) add(id nostr.ID, value V) {
	if !r.has(id) {
		r.lru.Add(shortenID(id), value)
		r.addedCount++
	}
}

// hasAllSince reports whether every id is retained that was added since addedCount had that value.
func (r *recentIDs[V]) hasAllSince(addedCount int64) bool {
	return r.addedCount-addedCount <= maxRecentIDs
}
