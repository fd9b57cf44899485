// Package wait has cancelable sleeps, wake-up signals and timeouts.
package wait

import (
	"context"
	"sync"
	"time"
)

// For waits for d, and reports whether ctx is still active.
func For(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Signal wakes the one goroutine that receives from it. Wake-ups that it has
// not yet seen count as one.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Await waits until the signal is raised, or reports false once ctx has ended.
func (s Signal) Await(ctx context.Context) bool {
	select {
	case <-s:
		return true
	case <-ctx.Done():
		return false
	}
}

// AtLatest runs release once: when done is first called, or after d if that is sooner.
func AtLatest(d time.Duration, release func()) (done func()) {
	release = sync.OnceFunc(release)
	overdue := time.AfterFunc(d, release)
	return func() { overdue.Stop(); release() }
}
