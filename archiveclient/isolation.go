package archiveclient

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	// maxRetryConns and maxQuarantineConns bound the concurrent isolated retries and first attempts.
	// They are separate, so that a stream of failing filters cannot delay the retries of other pages.
	maxRetryConns, maxQuarantineConns = 16, 8
	// isolationTimeout is how long an idle isolated connection stays open, and
	// how long after a NOTICE filters of an unproven size are quarantined.
	isolationTimeout = 30 * time.Second
	// exclusiveWeight is the capacity of Conn.queries. An isolated query acquires all of it.
	exclusiveWeight = 1 << 30
)

// query is one attempt at a page or a count. With isolated, it is the only one open on c.
type query func(ctx context.Context, c *Conn, isolated bool) error

// runAttributed runs q, and again in isolation if a NOTICE arrived while it was open. A NOTICE
// names no subscription, so it can be attributed only to a query that is alone on its connection.
func (c *Conn) runAttributed(ctx context.Context, filters []nostr.Filter, q query) error {
	ctx, cancel := c.archive.withDefaultTimeout(ctx)
	defer cancel()
	pool, size := c.isolation, measureFilters(filters)
	var err error
	if pool != nil && (extractEchoText(filters) != "" || pool.isUnproven(size)) {
		err = pool.run(ctx, &pool.quarantineSlots, q)
	} else {
		err = c.runWeighted(ctx, 1, q)
	}
	switch failed := errors.Is(err, ErrQueryFailed); {
	case failed && pool != nil:
		pool.lastNotice.Store(new(time.Now()))
		err = pool.run(ctx, &pool.retrySlots, q)
	case failed:
		err = c.runWeighted(ctx, exclusiveWeight, q)
	}
	if err == nil && pool != nil {
		for part, n := range size {
			pool.provenSize[part].raiseTo(n)
		}
	}
	return err
}

// runWeighted runs q on c: with weight 1 alongside other queries, with exclusiveWeight alone.
func (c *Conn) runWeighted(ctx context.Context, weight int64, q query) error {
	if c.queries.Acquire(ctx, weight) != nil {
		return c.reportContextError(ctx)
	}
	defer c.queries.Release(weight)
	isolated := weight == exclusiveWeight
	if isolated {
		// The round trip consumes the NOTICEs of aborted queries.
		if err := c.handshake(ctx); err != nil {
			return err
		}
	}
	return c.runInSlot(ctx, q, isolated)
}

// filterSize is the length of each part of a filter that archives bound:
// ids, authors, kinds, tag conditions, tag values and unknown fields.
type filterSize [6]int

func measureFilters(filters []nostr.Filter) (size filterSize) {
	for i := range filters {
		f := &filters[i]
		tagValueCount := f.Values() - len(f.IDs) - len(f.Authors) - len(f.Kinds)
		for part, n := range (filterSize{len(f.IDs), len(f.Authors), len(f.Kinds), len(f.Tags) + len(f.AllOf), tagValueCount, len(f.Extra)}) {
			size[part] += n
		}
	}
	return size
}

// isolationPool holds extra connections for the shared read connection, each of
// which carries one query at a time. They are dialled on demand, and end with it.
type isolationPool struct {
	shared                      *Conn
	retrySlots, quarantineSlots limiter

	provenSize [len(filterSize{})]watermark // the maximum of each part over the queries that succeeded
	lastNotice atomic.Pointer[time.Time]
	idle       chan idleConn // has capacity for one connection per slot
}

type idleConn struct {
	conn       *Conn
	closeTimer *time.Timer
}

func newIsolationPool(shared *Conn) *isolationPool {
	p := &isolationPool{shared: shared, idle: make(chan idleConn, maxRetryConns+maxQuarantineConns)}
	p.retrySlots.getLimit = func() int { return maxRetryConns }
	p.quarantineSlots.getLimit = func() int { return maxQuarantineConns }
	return p
}

// isUnproven reports whether the archive has recently sent a NOTICE, and has never answered a
// filter of that size. Such a filter is kept off the shared connection, where its NOTICE would abort other pages.
func (p *isolationPool) isUnproven(size filterSize) bool {
	for part, n := range size {
		if last := p.lastNotice.Load(); last != nil && n > p.provenSize[part].get() {
			return time.Since(*last) < isolationTimeout
		}
	}
	return false
}

// run runs q alone on a connection of the pool, once slots admits it.
func (p *isolationPool) run(ctx context.Context, slots *limiter, q query) error {
	if err := slots.acquire(ctx, p.shared); err != nil {
		return err
	}
	defer slots.release(false)
	c, err := p.acquireConn(ctx)
	if err != nil { // the archive may limit the connections of one address
		return p.shared.runWeighted(ctx, exclusiveWeight, q)
	}
	err = c.withKey(ctx, func() error { return c.runInSlot(ctx, q, true) })
	if ctx.Err() != nil {
		c.Close() // a late NOTICE would be attributed to the next query
	} else if c.Err() == nil {
		p.idle <- idleConn{c, time.AfterFunc(isolationTimeout, c.Close)}
	}
	return err
}

func (p *isolationPool) acquireConn(ctx context.Context) (*Conn, error) {
	select {
	case idle := <-p.idle:
		if idle.closeTimer.Stop() && idle.conn.Err() == nil {
			return idle.conn, nil
		}
		return p.acquireConn(ctx)
	default:
	}
	c, err := p.shared.archive.dial(ctx, linkRead, nil, nil)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(p.shared.lifetime, c.Close)
	p.shared.workers.Go(func() { <-c.done; stop() })
	return c, nil
}
