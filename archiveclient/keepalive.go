package archiveclient

import (
	"context"
	"errors"
	"time"
)

// errUnresponsive ends a connection that is half-open, or whose far end has stopped working.
var errUnresponsive = errors.New("the archive stopped answering")

// stuckTimeoutFactor is for how many step timeouts a connection may answer pings and nothing else.
const stuckTimeoutFactor = 8

func (c *Conn) getPingInterval() time.Duration {
	if c.link == linkFeed {
		return c.archive.cfg.PingInterval
	}
	return 5 * c.archive.cfg.PingInterval
}

// recordTimeout notes a request that got no answer. That may be the first sign of a
// dead link, so it brings the next check forward.
func (c *Conn) recordTimeout() {
	if c.handshakeDeferred.Load() { // the archive may have lost the request
		c.archive.cleanHandshakes.Store(0)
	}
	c.mu.Lock()
	if c.firstTimeout.IsZero() {
		c.firstTimeout = time.Now()
	}
	isStuck := time.Since(c.firstTimeout) > stuckTimeoutFactor*c.archive.cfg.getStepTimeout()
	c.mu.Unlock()
	if isStuck && c.link != linkDedicated {
		c.fail(errUnresponsive)
	} else {
		c.checkLiveness()
	}
}

// checkLiveness finds out, in the background, whether the link is alive, and ends it if not.
func (c *Conn) checkLiveness() {
	if c.isPinging.Swap(true) {
		return
	}
	c.workers.Go(func() {
		if !c.isAlive() {
			c.fail(errUnresponsive)
		}
		c.isPinging.Store(false)
		c.pingTimer.Reset(c.getPingInterval())
	})
}

// isAlive accepts any received bytes as a pong, which may be queued behind a long answer.
func (c *Conn) isAlive() bool {
	reads, wasBusy := c.socket.reads.Load(), c.inReceiver.Load()
	ctx, cancel := context.WithTimeout(c.lifetime, c.archive.cfg.getStepTimeout())
	defer cancel()
	return c.ping(ctx) == nil || c.socket.reads.Load() != reads || wasBusy || c.inReceiver.Load()
}

// ping takes a context derived from the connection's lifetime, never a caller's.
func (c *Conn) ping(ctx context.Context) error {
	began := time.Now()
	err := c.ws.Ping(ctx)
	if err == nil && c.link == linkRead {
		c.archive.updateProfile(func(p *Profile) { p.Latency = time.Since(began) })
	}
	return err
}
