package cache

import "container/heap"

// queue is a min-heap of slots in which any slot can be moved or removed.
type queue struct {
	keys        []uint64
	slots       []uint32
	heapIndexes []uint32 // by slot: its index in the heap plus one, or 0
}

func (q *queue) Len() int           { return len(q.keys) }
func (q *queue) Less(i, j int) bool { return q.keys[i] < q.keys[j] }

func (q *queue) Swap(i, j int) {
	q.keys[i], q.keys[j] = q.keys[j], q.keys[i]
	q.slots[i], q.slots[j] = q.slots[j], q.slots[i]
	q.heapIndexes[q.slots[i]], q.heapIndexes[q.slots[j]] = uint32(i+1), uint32(j+1)
}

// Push completes heap.Interface. Use set, which does not box its arguments.
func (q *queue) Push(any) { panic("cache: queue.Push") }

func (q *queue) Pop() any {
	last := len(q.keys) - 1
	q.heapIndexes[q.slots[last]] = 0
	q.keys, q.slots = q.keys[:last], q.slots[:last]
	return nil
}

func (q *queue) set(slot uint32, key uint64) {
	if missing := int(slot) + 1 - len(q.heapIndexes); missing > 0 {
		q.heapIndexes = append(q.heapIndexes, make([]uint32, missing)...)
	}
	if q.heapIndexes[slot] == 0 {
		q.keys, q.slots = append(q.keys, 0), append(q.slots, slot)
		q.heapIndexes[slot] = uint32(len(q.keys))
	}
	i := int(q.heapIndexes[slot] - 1)
	q.keys[i] = key
	heap.Fix(q, i)
}

func (q *queue) remove(slot uint32) {
	if int(slot) < len(q.heapIndexes) && q.heapIndexes[slot] != 0 {
		heap.Remove(q, int(q.heapIndexes[slot]-1))
	}
}

// hasKeyAtMost reports whether some key is at most limit.
func (q *queue) hasKeyAtMost(limit uint64) bool { return len(q.keys) > 0 && q.keys[0] <= limit }

// visit calls f for each slot in the subtree at index i whose key is at most limit. It stops, and
// returns false, as soon as f does.
func (q *queue) visit(i int, limit uint64, f func(slot uint32) bool) bool {
	if i >= len(q.keys) || q.keys[i] > limit {
		return true
	}
	return f(q.slots[i]) && q.visit(2*i+1, limit, f) && q.visit(2*i+2, limit, f)
}
