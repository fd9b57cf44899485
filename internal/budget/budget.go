// Package budget bounds a node's memory in two ways. A Budget is a byte count that
// is reserved before allocating. A Monitor measures the heap, and sheds load if
// the reservations together turn out to exceed it.
package budget

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
)

// Budget is a limit in a tree: the node's at the root, then one for each class
// of use, then one for each client. A reservation counts against all ancestors.
// Without a parent, a Budget also serves as a concurrency limit.
type Budget struct {
	parent      *Budget
	guaranteed  int64
	limit, used atomic.Int64
	waiters     atomic.Pointer[waitList] // nil until a Reserve has had to wait
}

type waitList struct {
	mu     sync.Mutex
	length atomic.Int32
	queue  list.List // of *waiter, in order of arrival
}

type waiter struct {
	amount  int64
	granted chan struct{}
}

// New returns a budget with that limit. parent may be nil.
func New(parent *Budget, limit int64) *Budget {
	b := new(Budget)
	b.Init(parent, limit, 0)
	return b
}

// Init is New for an embedded Budget. While its use is at most guaranteed, no ancestor's limit applies to it.
func (b *Budget) Init(parent *Budget, limit, guaranteed int64) {
	b.parent, b.guaranteed = parent, guaranteed
	b.limit.Store(limit)
}

// Used returns the amount reserved.
func (b *Budget) Used() int64 { return b.used.Load() }

// Limit returns the current limit.
func (b *Budget) Limit() int64 { return b.limit.Load() }

// SetLimit changes the limit. Existing reservations may exceed it.
func (b *Budget) SetLimit(limit int64) {
	b.limit.Store(limit)
	b.grantWaiters()
}

// TryReserve reserves amount, unless that would exceed the limit of b or of an ancestor.
func (b *Budget) TryReserve(amount int64) bool {
	used, ok := b.tryAdd(amount)
	switch {
	case !ok || b.parent == nil:
	case used <= b.guaranteed:
		b.parent.ForceReserve(amount)
	case !b.parent.TryReserve(amount):
		b.releaseOwn(amount)
		return false
	}
	return ok
}

// ForceReserve reserves amount regardless of all limits, for memory that is already allocated.
func (b *Budget) ForceReserve(amount int64) {
	for ; b != nil; b = b.parent {
		b.used.Add(amount)
	}
}

// Reserve waits, in order of arrival, until amount fits in b's own limit or b is
// unused. The ancestors' limits do not apply. It fails only if ctx ends.
func (b *Budget) Reserve(ctx context.Context, amount int64) error {
	waiters := b.waiters.Load()
	if waiters == nil || waiters.length.Load() == 0 {
		if _, ok := b.tryAdd(amount); ok {
			b.parent.ForceReserve(amount)
			return nil
		}
		b.waiters.CompareAndSwap(nil, new(waitList))
		waiters = b.waiters.Load()
	}
	w := &waiter{amount, make(chan struct{})}
	waiters.mu.Lock()
	element := waiters.queue.PushBack(w)
	waiters.length.Add(1)
	waiters.mu.Unlock()
	b.grantWaiters() // a release may have come before the waiter was listed
	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	defer b.grantWaiters() // a smaller amount may be next
	waiters.mu.Lock()
	defer waiters.mu.Unlock()
	select {
	case <-w.granted:
		return nil
	default:
		waiters.queue.Remove(element)
		waiters.length.Add(-1)
		return ctx.Err()
	}
}

// Release ends a reservation of amount.
func (b *Budget) Release(amount int64) {
	for ; b != nil && amount != 0; b = b.parent {
		b.releaseOwn(amount)
	}
}

func (b *Budget) releaseOwn(amount int64) {
	b.used.Add(-amount)
	b.grantWaiters()
}

func (b *Budget) tryAdd(amount int64) (used int64, ok bool) {
	for {
		if used = b.used.Load(); amount > b.limit.Load()-used {
			return used, false
		}
		if b.used.CompareAndSwap(used, used+amount) {
			return used + amount, true
		}
	}
}

func (b *Budget) grantWaiters() {
	waiters := b.waiters.Load()
	if waiters == nil || waiters.length.Load() == 0 {
		return
	}
	waiters.mu.Lock()
	defer waiters.mu.Unlock()
	for waiters.queue.Len() > 0 {
		w := waiters.queue.Front().Value.(*waiter)
		if _, ok := b.tryAdd(w.amount); !ok && !b.used.CompareAndSwap(0, w.amount) {
			return
		}
		b.parent.ForceReserve(w.amount)
		waiters.queue.Remove(waiters.queue.Front())
		waiters.length.Add(-1)
		close(w.granted)
	}
}
