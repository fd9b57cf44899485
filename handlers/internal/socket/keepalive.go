package socket

import (
	"sync/atomic"

	"github.com/gobwas/ws"
)

// timeoutRounds is how many rounds of pings a peer may leave unanswered, or a
// write blocked.
const timeoutRounds = 2

// runPingRound is called by pingTimer, once in each ping interval.
func (c *conn) runPingRound() {
	switch stalled, silent := c.outbox.writeTimer.tick(), c.readTimer.tick(); {
	case stalled:
		c.end(writeTimeout)
	case silent:
		c.end(pingTimeout)
	default:
		c.push(item{op: ws.OpPing})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause.Load() == nil {
		c.pingTimer.Reset(c.server.config.PingInterval)
	}
}

// roundTimer is a timeout counted in rounds of pings, which costs its
// user one atomic store. The zero value is stopped.
type roundTimer struct{ rounds atomic.Int32 }

func (w *roundTimer) start() { w.rounds.Store(1) }
func (w *roundTimer) stop()  { w.rounds.Store(0) }

// extend restarts the count, unless the timer is stopped.
func (w *roundTimer) extend() {
	if n := w.rounds.Load(); n > 1 {
		w.rounds.CompareAndSwap(n, 1)
	}
}

// tick counts a round, and reports whether the timer has expired.
func (w *roundTimer) tick() bool {
	n := w.rounds.Load()
	return n > 0 && w.rounds.CompareAndSwap(n, n+1) && n > timeoutRounds
}
