package socket

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gobwas/ws"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

// item is a queued message: an event by reference, or an encoded payload.
type item struct {
	event *nostr.Event
	text  string // the event's subscription, or else the payload
	op    ws.OpCode
}

func (it item) getSize() int64 {
	const overhead = 32
	if it.event != nil {
		return int64(overhead + len(it.text) + len(it.event.JSON))
	}
	return int64(overhead + len(it.text))
}

// outbox orders everything that goes to one client. Any goroutine may queue an
// item, and never waits. Writing requires the write lock, which is held by a
// flusher, the sender of a stored answer, or a goroutine that waits for a full
// socket. An idle outbox holds no buffer and has no goroutine.
type outbox struct {
	conn       *conn
	codec      *codec        // nil if the client accepts no compression
	budget     budget.Budget // of queue and encoding
	isCorked   atomic.Bool   // the reader will flush stored answers itself
	isSealed   atomic.Bool   // new items are discarded; set under mu
	writeTimer roundTimer    // runs while a write is blocked
	// blockedSince is set once the lock's holder finds the socket full: to when it first had to wait.
	blockedSince atomic.Pointer[time.Time]

	mu          sync.Mutex
	unlocked    sync.Cond
	isLocked    bool // the write lock
	waiterCount int
	isScheduled bool
	queue       *budget.Queue[item] // pooled; nil while empty

	// The write lock guards these.
	encoding    *budget.Queue[item] // the previous queue, until all of it is encoded
	out         *frames
	isBroken    bool
	requestedAt time.Time // when the holder began to wait for the lock, if it had to
}

// push queues an item. It reports false if that would exceed limit, and then
// seals the outbox, so that the client never sees a later item after a gap.
func (o *outbox) push(it item, limit int64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.isSealed.Load() {
		return true
	}
	if o.budget.Limit() != limit { // loading is far cheaper than storing
		o.budget.SetLimit(limit)
	}
	if o.queue == nil {
		o.queue = o.conn.server.queues.Get()
		o.queue.Init(&o.budget, item.getSize)
		o.queue.MaxSpare = maxPooledItems
	}
	if !o.queue.TryPush(it) {
		o.isSealed.Store(true)
		o.recycleQueue(&o.queue)
		return false
	}
	if !o.isLocked {
		o.scheduleFlush()
	}
	return true
}

// recycleQueue discards the items of *queue, and sets it to nil.
func (o *outbox) recycleQueue(queue **budget.Queue[item]) {
	if q := *queue; q != nil {
		q.Clear()
		q.Init(nil, nil) // or the pool would keep the connection alive
		o.conn.server.queues.Put(q)
		*queue = nil
	}
}

func (o *outbox) seal() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.isSealed.Store(true)
}

// discardAll releases the budget of a sealed outbox. It requires the write lock.
func (o *outbox) discardAll() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.isBroken = true
	o.recycleQueue(&o.queue)
	o.recycleQueue(&o.encoding)
}

// scheduleFlush requires mu. An outbox is scheduled at most once, so whatever is
// queued meanwhile goes out in one write.
func (o *outbox) scheduleFlush() {
	if o.isScheduled || o.waiterCount > 0 {
		return
	}
	o.isScheduled = true
	select {
	case o.conn.server.flushQueue <- o:
	default: // flushers call this too, so it must not block
		go o.flushScheduled()
	}
}

// lockWrites waits for the write lock, with priority over the flushers.
func (o *outbox) lockWrites() {
	o.mu.Lock()
	defer o.mu.Unlock()
	var requestedAt time.Time
	if o.waiterCount++; o.isLocked {
		requestedAt = time.Now()
	}
	for o.isLocked {
		o.unlocked.Wait()
	}
	o.waiterCount--
	o.isLocked, o.requestedAt = true, requestedAt
}

// unlockWrites ensures that a waiter or a flusher writes what is left.
func (o *outbox) unlockWrites() {
	if o.blockedSince.Load() != nil {
		o.blockedSince.Store(nil)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.isLocked, o.requestedAt = false, time.Time{}
	switch {
	case o.waiterCount > 0:
		o.unlocked.Signal()
	case o.isBroken:
	case o.queue != nil || o.encoding != nil || (o.out != nil && !o.isCorked.Load()):
		o.scheduleFlush()
	}
}

// flushScheduled writes only one chunk, so that a flusher is fair to all connections.
func (o *outbox) flushScheduled() {
	o.mu.Lock()
	o.isScheduled = false
	acquired := !o.isLocked && o.waiterCount == 0 && !o.isBroken
	o.isLocked = o.isLocked || acquired
	o.mu.Unlock()
	if acquired {
		o.encodeQueued()
		o.flushAndUnlock()
	}
}

// cork defers stored answers until uncork, so that the answers to the
// requests of one read share one write.
func (o *outbox) cork() { o.isCorked.Store(true) }

func (o *outbox) uncork() {
	if !o.isCorked.Load() {
		return
	}
	o.mu.Lock()
	o.isCorked.Store(false)
	acquired := !o.isLocked && o.waiterCount == 0 && o.out != nil
	o.isLocked = o.isLocked || acquired
	o.mu.Unlock()
	if acquired {
		o.flushAndUnlock()
	}
}
