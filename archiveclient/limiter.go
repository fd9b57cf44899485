package archiveclient

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
)

const (
	maxWaiting = 10_000
	// initialWindow is the concurrency after a reconnect. Each successful request adds one.
	initialWindow = 4
	// minSharedSlots is the least concurrency of a limiter that many connections share.
	minSharedSlots = 4
)

// limiter admits requests in order of arrival, up to a concurrency that may change.
type limiter struct {
	getLimit func() int
	slots    budget.Budget
	waiting  atomic.Int32

	mu          sync.Mutex
	window      int // caps getLimit during slow start; 0 otherwise
	pausedUntil time.Time
}

// acquire waits for a slot and for the end of any pause. Unless it fails, release must follow.
func (l *limiter) acquire(ctx context.Context, c *Conn) error {
	for {
		l.updateLimit(false)
		if err := l.reserveSlot(ctx, c); err != nil {
			return err
		}
		l.mu.Lock()
		pause := time.Until(l.pausedUntil)
		l.mu.Unlock()
		if pause <= 0 {
			return nil
		}
		// The slot is released, since the limit may be lower after the pause.
		elapsed := wait.For(ctx, pause)
		if l.release(false); !elapsed {
			return c.reportContextError(ctx)
		}
	}
}

func (l *limiter) reserveSlot(ctx context.Context, c *Conn) error {
	if l.waiting.Load() == 0 && l.slots.TryReserve(1) {
		return nil
	}
	defer l.waiting.Add(-1)
	if l.waiting.Add(1) > maxWaiting {
		return ErrBusy
	}
	whileOpen, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()
	switch {
	case l.slots.Reserve(whileOpen, 1) == nil:
		return nil
	case c.Err() != nil:
		return c.Err()
	}
	return c.reportContextError(ctx)
}

// acquireLease is acquire for a limiter that many connections share. The slot is released
// after a twentieth of Config.Timeout at the latest, so that slow connections cannot hold all slots.
func (l *limiter) acquireLease(ctx context.Context, c *Conn) (release func(), err error) {
	if err := l.acquire(ctx, c); err != nil {
		return nil, err
	}
	return wait.AtLatest(c.archive.cfg.Timeout/20, func() { l.release(false) }), nil
}

func (l *limiter) release(succeeded bool) {
	l.updateLimit(succeeded)
	l.slots.Release(1)
}

func (l *limiter) updateLimit(growWindow bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	limit := l.getLimit()
	if l.window > 0 {
		if growWindow {
			l.window++
		}
		limit = min(limit, l.window)
	}
	l.slots.SetLimit(int64(limit))
}

func (l *limiter) pause(d time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if until := time.Now().Add(d); until.After(l.pausedUntil) {
		l.pausedUntil = until
	}
}

// waitForCapacity waits until b is below its limit, or ctx ends.
func waitForCapacity(ctx context.Context, b *budget.Budget) {
	if b.Reserve(ctx, 1) == nil {
		b.Release(1)
	}
}
