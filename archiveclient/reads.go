package archiveclient

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/perch/perch/internal/wait"
)

const (
	infoInterval = time.Hour
	infoRetry    = time.Minute
	// minStableDuration is how long a connection must last for its end not to count as flapping.
	minStableDuration = 5 * time.Second
)

// readLink is one state of the shared read connection: it has conn or err.
type readLink struct {
	conn      *Conn
	err       error
	errorText string // empty until an attempt has failed
	replaced  chan struct{}
}

// newBackoff returns delays that double from first, with a jitter of 25%.
func newBackoff(first, maxDelay time.Duration) *backoff.ExponentialBackOff {
	b := &backoff.ExponentialBackOff{InitialInterval: first, MaxInterval: maxDelay, Multiplier: 2, RandomizationFactor: 0.25}
	b.Reset()
	return b
}

// reconnectBackoff spaces the attempts to connect.
type reconnectBackoff struct{ failures, flaps *backoff.ExponentialBackOff }

func newReconnectBackoff() reconnectBackoff {
	return reconnectBackoff{
		failures: newBackoff(50*time.Millisecond, 4*time.Second),
		flaps:    newBackoff(10*time.Millisecond, 500*time.Millisecond),
	}
}

// getDelay returns the delay after a connection that lasted that long; 0 means that it did not open.
func (p reconnectBackoff) getDelay(lasted time.Duration) time.Duration {
	if lasted == 0 {
		return p.failures.NextBackOff()
	}
	p.failures.Reset()
	if lasted > minStableDuration {
		p.flaps.Reset()
	}
	return p.flaps.NextBackOff()
}

// maintainReads keeps the read connection open. An outage is logged once, however many attempts it takes.
func (a *Archive) maintainReads(ctx context.Context) {
	backoffs, hourly := newReconnectBackoff(), time.NewTicker(infoInterval)
	defer hourly.Stop()
	for first, reported, wasSelf := true, false, false; ; first = false {
		c, err := a.connectReads(ctx)
		var lasted time.Duration
		if err == nil {
			if !first {
				c.slots.window = initialWindow // no request has c yet
			}
			if reported {
				a.log.Info("the archive is back")
			}
			began := time.Now()
			a.setReads(readLink{conn: c})
			a.watchInfo(ctx, c, hourly.C)
			c.closeAndWait()
			err, reported, lasted = c.Err(), false, time.Since(began)
		}
		a.setReads(readLink{err: err, errorText: errorText(err)})
		self := errors.Is(err, ErrSelf)
		if self {
			a.closeWrites()
		}
		// ErrSelf is a configuration error, and is logged even during an outage.
		if (!reported || self != wasSelf) && ctx.Err() == nil {
			reported, wasSelf = true, self
			a.log.Warn("no connection to the archive; retrying", "error", errorText(err))
		}
		if first {
			a.feed.queue.push(ctx, feedItem{kind: feedReady})
		}
		if !wait.For(ctx, backoffs.getDelay(lasted)) {
			return
		}
	}
}

func (a *Archive) connectReads(ctx context.Context) (*Conn, error) {
	if a.checkNotSelf() != nil {
		a.refreshInfo(ctx) // the address may lead elsewhere by now
	}
	c, err := a.openSocket(ctx, linkRead, nil, nil)
	if err != nil {
		return nil, err
	}
	c.checkLiveness() // measures the latency
	a.refreshInfo(ctx)
	// An archive that is this node is a perch, so handshake sends it nothing.
	if err := cmp.Or(a.checkNotSelf(), c.handshake(ctx)); err != nil {
		c.closeAndWait()
		return nil, err
	}
	c.isolation = newIsolationPool(c)
	return c, nil
}

// watchInfo refreshes NIP-11 for as long as the connection lasts.
func (a *Archive) watchInfo(ctx context.Context, c *Conn, hourly <-chan time.Time) {
	var retry <-chan time.Time
	if a.profile.Load().Info == nil {
		retry = time.After(infoRetry)
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.lifetime.Done():
			return
		case <-retry:
		case <-hourly:
			a.observed.reset()
		}
		before := a.profile.Load()
		a.refreshInfo(ctx)
		if after := a.profile.Load(); after.Groups != before.Groups || after.Resumable != before.Resumable {
			a.RestartFeed()
		}
	}
}

func (a *Archive) setReads(next readLink) {
	next.replaced = make(chan struct{})
	close(a.reads.Swap(&next).replaced)
	a.meter.setUp(linkRead, next.conn != nil)
}

// waitForReads returns the read link once it is connected, or nil if ctx ends first.
func (a *Archive) waitForReads(ctx context.Context) *readLink {
	for ctx.Err() == nil {
		reads := a.reads.Load()
		if reads.conn != nil && reads.conn.Err() == nil {
			return reads
		}
		select {
		case <-reads.replaced:
		case <-ctx.Done():
		}
	}
	return nil
}
