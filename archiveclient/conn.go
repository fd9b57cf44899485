package archiveclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/semaphore"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

var errClosedLocally = errors.New("the connection was closed from this side")

// Conn is one WebSocket to an archive. It is safe for concurrent use. At rest it
// has one goroutine, the reader, and no buffer of its own.
type Conn struct {
	archive     *Archive
	link        link
	ws          *websocket.Conn
	socket      *socket
	onChallenge func(challenge string)
	slots       *limiter        // fetches and counts
	persistent  atomic.Int32    // open subscriptions, which reduce the limit of slots
	syncSlots   *limiter        // relays count NIP-77 sessions apart
	observed    *observedLimits // the archive's on the read link; else private, so that a client cannot lower the limits of others

	queries           *semaphore.Weighted // see runWeighted
	isolation         *isolationPool      // nil except on the shared read connection
	authenticated     atomic.Bool         // an AUTH has been sent
	hadNotice         atomic.Bool
	handshakeDeferred atomic.Bool // dial skipped the handshake, and no request has had a reply
	provenDepth       watermark   // the archive has accepted this many subscriptions at once
	largestAnswered   watermark   // the longest request that it has answered
	lastCall          atomic.Uint64
	pingTimer         *time.Timer
	isPinging         atomic.Bool

	// lifetime ends with the connection. No caller's context ever reaches ws, which
	// would close the socket when that context ended.
	lifetime context.Context
	end      context.CancelCauseFunc
	workers  *wait.Group
	done     chan struct{}

	// delivering is held while a receiver is called, which keeps the calls in order.
	// It is taken before mu.
	delivering sync.Mutex
	inReceiver atomic.Bool // the reader is in a receiver, so silence says nothing of the link
	skipping   bool        // used by the reader only: events are arriving for a call that has ended

	mu           sync.Mutex
	calls        map[string]*call
	verdicts     map[nostr.ID]*pendingVerdict
	firstTimeout time.Time // when a request first timed out since the archive's last message
	echoDeadline time.Time // until then, a NOTICE may echo a client's text
	outbox       outbox
	auth         authState
}

// dial returns a connection on which the archive reads messages. A dedicated one is
// returned without a handshake if recent handshakes have shown that the archive needs none.
func (a *Archive) dial(ctx context.Context, l link, header http.Header, onChallenge func(string)) (*Conn, error) {
	c, err := a.openSocket(ctx, l, header, onChallenge)
	if err != nil {
		return nil, err
	}
	if l == linkDedicated && a.cleanHandshakes.Load() >= minCleanHandshakes {
		c.handshakeDeferred.Store(true)
		return c, nil
	}
	began := time.Now()
	if err := c.handshake(ctx); err != nil {
		c.closeAndWait()
		return nil, err
	}
	if time.Since(began) < c.getResendDelay() && !c.hadNotice.Load() {
		a.cleanHandshakes.Add(1)
	} else {
		a.cleanHandshakes.Store(0)
	}
	return c, nil
}

func (a *Archive) openSocket(ctx context.Context, l link, header http.Header, onChallenge func(string)) (*Conn, error) {
	if err := a.checkNotSelf(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, a.cfg.getStepTimeout())
	defer cancel()
	client := *a.cfg.HTTPClient
	sock := &socket{transport: cmp.Or(client.Transport, http.DefaultTransport)}
	client.Transport = sock
	//nolint:bodyclose // the library closes it
	ws, _, err := websocket.Dial(ctx, addHintsParameter(a.cfg.URL), &websocket.DialOptions{HTTPClient: &client, HTTPHeader: header})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, stripURL(err))
	}
	ws.SetReadLimit(-1) // the library's limit would close the connection
	c := &Conn{
		archive: a, link: l, ws: ws, socket: sock, onChallenge: onChallenge, observed: &observedLimits{},
		done: make(chan struct{}), calls: map[string]*call{}, workers: wait.NewGroup(), queries: semaphore.NewWeighted(exclusiveWeight),
	}
	c.lifetime, c.end = context.WithCancelCause(context.Background())
	if l == linkRead {
		c.observed = &a.observed
	}
	c.slots = &limiter{getLimit: func() int { return max(1, c.limits().subscriptions-int(c.persistent.Load())) }}
	c.syncSlots = &limiter{getLimit: func() int { return min(c.limits().subscriptions, maxSyncs) }}
	a.meter.connections.WithLabelValues(a.name, string(l)).Inc()
	c.outbox.budget.Init(a.cfg.Memory.Root(), maxOutboxBytes, 0)
	c.outbox.queue.Init(&c.outbox.budget, func(message []byte) int64 { return int64(len(message)) })
	c.auth.challenged, c.verdicts = wait.NewSignal(), map[nostr.ID]*pendingVerdict{}
	c.pingTimer = time.AfterFunc(c.getPingInterval(), c.checkLiveness)
	go c.run()
	return c, nil
}

func (c *Conn) run() {
	c.fail(c.read())
	c.mu.Lock() // from here on enqueue and open refuse
	c.outbox.queue.Clear()
	c.mu.Unlock()
	c.workers.Stop()
	c.workers.Wait()
	c.pingTimer.Stop()

	cause := context.Cause(c.lifetime)
	offender := c.learnFromReset(cause)
	for _, k := range c.openCalls() {
		if k == offender {
			c.abort(k, fmt.Errorf("%w: it disconnected after a request of %d bytes", ErrTooLarge, k.size.Load()))
		} else {
			c.abort(k, c.Err())
		}
	}
	meter := c.archive.meter
	meter.connections.WithLabelValues(meter.archive, string(c.link)).Dec()
	if !errors.Is(cause, errClosedLocally) {
		meter.end.WithLabelValues(meter.archive, string(c.link)).Inc()
	}
	close(c.done)
}

func (c *Conn) fail(cause error) {
	c.end(cause)
	_ = c.ws.CloseNow() // fails only when it is closed already
}

// Close ends the connection. It does not wait for Done, so a Listener may call it.
func (c *Conn) Close() { c.fail(errClosedLocally) }

func (c *Conn) closeAndWait() {
	c.Close()
	<-c.done
}

// Done is closed once the connection has ended and its listeners have been notified.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns why the connection ended, wrapped in ErrUnavailable, or nil while it is open.
func (c *Conn) Err() error {
	if c.lifetime.Err() == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, context.Cause(c.lifetime))
}

func (c *Conn) limits() limits { return c.archive.getLimits(c.observed) }

// withDefaultTimeout applies Config.Timeout to a context that has no deadline.
func (a *Archive) withDefaultTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, a.cfg.Timeout)
}

// reportContextError records a timeout, if ctx had one, and returns ctx's error.
func (c *Conn) reportContextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		c.recordTimeout()
	}
	return fmt.Errorf("no answer from the archive: %w", ctx.Err())
}
