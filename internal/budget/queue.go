package budget

import (
	"context"
	"sync"
)

// Queue is a FIFO queue whose items are charged to a Budget until they are removed.
// Items have consecutive positions, starting at 1. An unused Budget accepts one
// item of any size, which could otherwise never be delivered.
//
// A Queue is meant to be embedded, and guarded by its owner's lock. It holds no
// array while it is empty. The owner must call Clear before discarding it.
type Queue[T any] struct {
	budget  *Budget
	getSize func(T) int64
	items   []T // items[:head] have been removed
	head    int
	last    uint64 // the position of the newest item ever pushed
	bytes   int64
	// MaxSpare is the largest array, in items, that an empty queue retains. It is for pooled queues.
	MaxSpare int
}

// Init prepares a new or empty queue, and restarts its positions. Queues may
// share a budget. getSize must return the same size for an item on every call.
func (q *Queue[T]) Init(budget *Budget, getSize func(T) int64) {
	q.budget, q.getSize, q.last = budget, getSize, 0
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return len(q.items) - q.head }

// Bytes returns the total size of the items.
func (q *Queue[T]) Bytes() int64 { return q.bytes }

// LastPushed returns the position of the newest item, even if it has been removed.
func (q *Queue[T]) LastPushed() uint64 { return q.last }

// LastRemoved returns the position before that of the oldest item.
func (q *Queue[T]) LastRemoved() uint64 { return q.last - uint64(q.Len()) }

// TryPush appends item, unless that would exceed the limit of the budget or of an ancestor.
func (q *Queue[T]) TryPush(item T) bool {
	size := q.getSize(item)
	if q.budget.Used() == 0 {
		q.budget.ForceReserve(size)
	} else if !q.budget.TryReserve(size) {
		return false
	}
	q.appendReserved(item, size)
	return true
}

// ForcePush appends item regardless of all limits.
func (q *Queue[T]) ForcePush(item T) {
	size := q.getSize(item)
	q.budget.ForceReserve(size)
	q.appendReserved(item, size)
}

// PushEvicting appends item, after removing as many of the oldest items as that requires.
func (q *Queue[T]) PushEvicting(item T) {
	for !q.TryPush(item) {
		if q.Len() == 0 { // the rest of the budget is used by others
			q.ForcePush(item)
			return
		}
		q.RemoveThrough(q.LastRemoved() + 1)
	}
}

// PushWaiting appends item once Budget.Reserve has granted its size, or fails if ctx ends first.
// Like sync.Cond.Wait, it is called with the owner's lock held, and unlocks it in between.
func (q *Queue[T]) PushWaiting(ctx context.Context, lock sync.Locker, item T) error {
	budget, size := q.budget, q.getSize(item)
	lock.Unlock()
	err := budget.Reserve(ctx, size)
	lock.Lock()
	if err == nil {
		q.appendReserved(item, size)
	}
	return err
}

func (q *Queue[T]) appendReserved(item T, size int64) {
	if len(q.items) == cap(q.items) && q.head > 0 {
		// A new array, so that its size follows the length down as well as up.
		q.items, q.head = append(make([]T, 0, q.Len()+q.Len()/2+1), q.Items()...), 0
	}
	q.items = append(q.items, item)
	q.last++
	q.bytes += size
}

// Items returns the items, oldest first. The slice is valid until the queue is modified.
func (q *Queue[T]) Items() []T { return q.items[q.head:] }

// ItemsAfter is Items for those after position. ok is false if some of
// them have been removed, or if position is greater than LastPushed.
func (q *Queue[T]) ItemsAfter(position uint64) (items []T, ok bool) {
	if position < q.LastRemoved() || position > q.last {
		return nil, false
	}
	return q.Items()[position-q.LastRemoved():], true
}

// RemoveThrough removes the items up to and including position.
func (q *Queue[T]) RemoveThrough(position uint64) {
	if position >= q.last {
		q.Clear()
	} else if position > q.LastRemoved() {
		removed := q.Items()[:position-q.LastRemoved()]
		var size int64
		for _, item := range removed {
			size += q.getSize(item)
		}
		clear(removed)
		q.head += len(removed)
		q.bytes -= size
		q.budget.Release(size)
	}
}

// TakeAll removes all items and returns them, in a slice that the caller owns.
func (q *Queue[T]) TakeAll() []T {
	items := q.Items()
	q.items = nil
	q.Clear()
	return items
}

// Clear removes all items.
func (q *Queue[T]) Clear() {
	if cap(q.items) > q.MaxSpare {
		q.items = nil
	}
	clear(q.items)
	q.budget.Release(q.bytes)
	q.items, q.head, q.bytes = q.items[:0], 0, 0
}
