package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

const (
	// redialPause is how long a failed dial answers for all writers, while reads are down too.
	redialPause = 100 * time.Millisecond
	// maxIsolatedWrites bounds the connections opened for events that the archive may disconnect on.
	maxIsolatedWrites = 8
)

// writeLink is the shared write connection, dialled when first needed.
type writeLink struct {
	lifetime      context.Context
	end           context.CancelFunc
	isolatedSlots *budget.Budget
	conn          atomic.Pointer[Conn]
	dials         singleflight.Group

	// The result of the latest dial, guarded by dials.
	dialErr  error
	dialedAt time.Time
}

// Publish sends an event on a connection that is never authenticated, and that
// carries any number of events at once. An error means that no verdict came.
func (a *Archive) Publish(ctx context.Context, e *nostr.Event) (verdict nostr.Verdict, err error) {
	ctx, cancel := a.withDefaultTimeout(ctx)
	defer cancel()
	defer func(began time.Time) {
		outcome := err
		if err == nil && !verdict.Accepted {
			outcome = nostr.ParseRefusal(verdict.Message)
		}
		a.meter.requested("publish", began, outcome)
	}(time.Now())

	mayExceedLimit := len(e.JSON)+eventEnvelopeBytes > a.Profile().MaxMessage
	if limit := a.getInfo().Limitation.MaxMessageLength; mayExceedLimit && (limit <= 0 || len(e.JSON) < limit) {
		return a.publishIsolated(ctx, e)
	}
	// The connection may have closed while idle, or because of another writer's event.
	// The archive deduplicates stored events, but would broadcast an ephemeral one twice.
	for attempt := 1; ; attempt++ {
		c, err := a.getWriteConn(ctx)
		if err != nil {
			return nostr.Verdict{}, err
		}
		if verdict, err = c.Publish(ctx, e); attempt == 2 || e.Kind.Ephemeral() || !errors.Is(err, ErrUnavailable) {
			return verdict, err
		}
	}
}

// publishIsolated tries an event that may be too long, where a reset harms no other writer.
func (a *Archive) publishIsolated(ctx context.Context, e *nostr.Event) (nostr.Verdict, error) {
	if err := a.writes.isolatedSlots.Reserve(ctx, 1); err != nil {
		return nostr.Verdict{}, fmt.Errorf("%w: %w", ErrBusy, err)
	}
	defer a.writes.isolatedSlots.Release(1)
	c, err := a.dial(ctx, linkWrite, nil, nil)
	if err != nil {
		return nostr.Verdict{}, err
	}
	defer c.closeAndWait()
	verdict, err := c.Publish(ctx, e)
	if errors.Is(err, ErrUnavailable) && !errors.Is(err, errUnresponsive) {
		err = fmt.Errorf("%w: it disconnected after an event of %d bytes", ErrTooLarge, len(e.JSON))
	}
	return verdict, err
}

// getWriteConn shares one dial among the writers, even if one of them is cancelled.
func (a *Archive) getWriteConn(ctx context.Context) (*Conn, error) {
	if c := a.writes.conn.Load(); c != nil && c.Err() == nil {
		return c, nil
	}
	select {
	case result := <-a.writes.dials.DoChan("", a.redialWrites):
		return result.Val.(*Conn), result.Err
	case <-ctx.Done():
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, ctx.Err())
	}
}

// redialWrites returns the write *Conn, after a dial unless it is open or redialPause applies.
func (a *Archive) redialWrites() (any, error) {
	w := &a.writes
	c := w.conn.Load()
	isPaused := w.dialErr != nil && a.reads.Load().conn == nil && time.Since(w.dialedAt) <= redialPause
	if !isPaused && (c == nil || c.Err() != nil) {
		c, w.dialErr = a.dial(w.lifetime, linkWrite, nil, nil)
		w.dialedAt = time.Now()
		w.conn.Store(c)
	}
	return c, w.dialErr
}

// closeWrites waits for any dial and closes the write connection. It is called once new dials fail.
func (a *Archive) closeWrites() {
	if c, err := a.getWriteConn(context.Background()); err == nil {
		c.closeAndWait()
	}
}
