package cache

import "github.com/perch/perch/nostr"

const (
	// indexKeyBytes is about what a tag with a new value adds to the index.
	indexKeyBytes = 28
	// A deletion may be larger than the events that it removes. A full archive
	// stores it if the difference is at most maxGrowthPerDeleted for each of them,
	// out of a reserve of one part in reserveShare of the budget.
	maxGrowthPerDeleted = 2 << 10
	reserveShare        = 64
	minReserveBytes     = 4 << 10
)

// EstimateCost returns about the most that storing e adds to Stats.Bytes.
func EstimateCost(e *nostr.Event) int64 {
	cost, tagCost := estimateBytes(e), int64(indexKeyBytes)
	if e.Kind == nostr.KindDeletion {
		tagCost += tombstoneBytes
	}
	for range e.Tags() {
		cost += tagCost
	}
	return cost
}

// capacity tracks an archive's free bytes over one commit.
type capacity struct {
	contents *contents
	budget   int64
	free     int64
	credited map[uint32]bool // slots whose bytes an earlier event of the commit frees
}

func (s *Store) newCapacity() *capacity {
	return &capacity{contents: s.contents, budget: s.budget, free: s.budget - s.contents.getBytes(), credited: map[uint32]bool{}}
}

// reserve reports whether e may be stored: it fits, replaces a version that is no smaller, or
// deletes about as many bytes as it costs.
func (c *capacity) reserve(e *nostr.Event) bool {
	if c.budget == 0 {
		return true
	}
	growth := EstimateCost(e)
	if growth <= c.free {
		c.free -= growth
		return true
	}
	if a, ok := e.Address(); ok {
		slot := c.contents.findSlotByAddress(a)
		return slot != 0 && len(e.JSON) <= len(c.contents.records.get(slot).JSON)
	}
	var allowance int64
	for _, slot := range c.contents.findDeletedSlots(e) {
		if !c.credited[slot] {
			c.credited[slot] = true
			growth -= estimateBytes(&c.contents.records.get(slot).Event)
			allowance += maxGrowthPerDeleted
		}
	}
	if growth > 0 && growth > min(allowance, c.free+max(c.budget/reserveShare, minReserveBytes)) {
		return false
	}
	c.free -= max(growth, 0)
	return true
}
