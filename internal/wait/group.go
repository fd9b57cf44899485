package wait

import (
	"context"
	"iter"
	"runtime"
	"sync"
)

// Group is a set of goroutines that share a context, and that can be started at any time until Stop.
type Group struct {
	Context context.Context // ends with Stop
	cancel  context.CancelFunc
	mu      sync.RWMutex // orders Go before Wait
	running sync.WaitGroup
}

// NewGroup returns an empty group.
func NewGroup() *Group {
	g := new(Group)
	g.Context, g.cancel = context.WithCancel(context.Background())
	return g
}

// Go runs work on a new goroutine and returns true, unless the group has stopped.
func (g *Group) Go(work func()) bool {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.Context.Err() != nil {
		return false
	}
	g.running.Go(work)
	return true
}

// Stop ends the group's context.
func (g *Group) Stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cancel()
}

// Wait returns once all goroutines have, after Stop.
func (g *Group) Wait() { g.running.Wait() }

// Batches yields whatever has queued on the channel, at most maxSize at a time,
// until ctx ends. A single item waits for no others. The slice is reused.
func Batches[T any](ctx context.Context, queue <-chan T, maxSize int) iter.Seq[[]T] {
	return func(yield func([]T) bool) {
		for batch := []T(nil); ; batch = batch[:0] {
			select {
			case <-ctx.Done():
				return
			case first := <-queue:
				batch = append(batch, first)
			}
			for more := true; more && len(batch) < maxSize; {
				select {
				case next := <-queue:
					batch = append(batch, next)
				default:
					more = false
				}
			}
			if !yield(batch) {
				return
			}
			runtime.Gosched() // pipeline stages would otherwise pass a busy core back and forth, starving readers
			clear(batch)
		}
	}
}
