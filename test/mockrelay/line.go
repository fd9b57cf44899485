package mockrelay

import (
	"context"
	"sync"
	"time"

	"github.com/perch/perch/internal/wait"
)

// line passes messages on in order, each no sooner than its delay. It has no
// bound, so that a test can flood a reader without blocking itself.
type line struct {
	wake    wait.Signal
	mu      sync.Mutex
	waiting []delayed
}

type delayed struct {
	message []byte
	due     time.Time
	reached chan struct{} // in place of a message
}

func startLine(ctx context.Context, workers *sync.WaitGroup, pass func([]byte)) *line {
	l := &line{wake: wait.NewSignal()}
	workers.Go(func() {
		for l.wake.Await(ctx) {
			l.mu.Lock()
			batch := l.waiting
			l.waiting = nil
			l.mu.Unlock()
			for _, d := range batch {
				if !wait.For(ctx, time.Until(d.due)) {
					return
				}
				if d.reached != nil {
					close(d.reached)
				} else {
					pass(d.message)
				}
			}
		}
	})
	return l
}

func (l *line) push(message []byte, delay time.Duration) {
	l.add(delayed{message: message, due: time.Now().Add(delay)})
}

// drain waits until all that was pushed has been passed on.
func (l *line) drain(ctx context.Context) {
	reached := make(chan struct{})
	l.add(delayed{reached: reached})
	select {
	case <-reached:
	case <-ctx.Done():
	}
}

func (l *line) add(d delayed) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = append(l.waiting, d)
	l.wake.Raise()
}
