package archiveclient

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Archive is a client of one relay. It is safe for concurrent use.
type Archive struct {
	cfg   Config
	name  string
	log   *slog.Logger
	meter meter
	// Of *bytes.Buffer, held only while a message is being read.
	smallBuffers, largeBuffers sync.Pool
	// These bound what dedicated connections read at once.
	dedicatedPages, dedicatedLargeMessages limiter
	parseCache                             parseCache

	profile             atomic.Pointer[Profile]
	pageBudget          *budget.Budget // bytes in the pages being read or verified
	dedicatedFetchCount atomic.Int64   // pages under way on dedicated connections
	observed            observedLimits
	reads               atomic.Pointer[readLink]
	writes              writeLink
	feed                feed
	echoes              echoRegistry
	pageCap             pageCap
	access              kindAccess
	support             filterSupport
	// omitsEOSE is set while the archive is known to send no EOSE if every limit is 0.
	omitsEOSE atomic.Bool
	// cleanHandshakes counts the consecutive new connections that lost no message and had no NOTICE.
	cleanHandshakes atomic.Int64
}

// New returns a client that reads nothing until Run is called.
func New(cfg Config) *Archive {
	a := &Archive{cfg: cfg.withDefaults(), name: Redact(cfg.URL), parseCache: newParseCache()}
	a.log = a.cfg.Log.With("archive", a.name)
	a.meter = meter{Metrics: a.cfg.Metrics, archive: a.name}
	a.smallBuffers.New = func() any { return new(bytes.Buffer) }
	a.largeBuffers.New = a.smallBuffers.New
	a.dedicatedPages.getLimit = func() int {
		return max(int((a.cfg.ReadBytes/2-a.pageBudget.Used())/dedicatedPageBytes), minSharedSlots)
	}
	a.dedicatedLargeMessages.getLimit = func() int { return max(int(a.cfg.ReadBytes/2)/a.cfg.MaxMessage, minSharedSlots) }
	a.pageBudget = budget.New(a.cfg.Memory.Root(), a.cfg.ReadBytes)
	a.access.changed, a.access.pending = wait.NewSignal(), make(chan []nostr.Kind, maxPendingAccessProbes)
	a.access.restricted.Store(new([]nostr.Kind))
	a.support.probeLock, a.support.supported = budget.New(nil, 1), map[shape]bool{}
	a.echoes.waiters = map[string][]wait.Signal{}
	a.profile.Store(&Profile{})
	a.reads.Store(&readLink{err: ErrUnavailable, replaced: make(chan struct{})})
	a.writes.lifetime, a.writes.end = context.WithCancel(context.Background())
	a.writes.isolatedSlots = budget.New(nil, maxIsolatedWrites)
	queue := newFeedQueue(a.cfg.Memory.Root(), min(a.cfg.ReadBytes/2, maxFeedBytes))
	a.feed = feed{archive: a, queue: queue, restart: wait.NewSignal(), ready: make(chan struct{})}
	a.feed.baseline.Store(&Page{Hints: nostr.Incomplete, Oldest: nostr.Forever})
	return a
}

// URL returns the address as configured, with any credentials. Show Name instead.
func (a *Archive) URL() string { return a.cfg.URL }

// Name returns the address without credentials.
func (a *Archive) Name() string { return a.name }

// AuthURL returns what the archive expects in the relay tag of an AUTH.
func (a *Archive) AuthURL() string { return a.cfg.AuthURL }

// Run keeps the archive connected and delivers its feed to listener, until ctx ends.
// It returns with every connection closed, but for those from Dial. Call it once.
func (a *Archive) Run(ctx context.Context, listener FeedListener) {
	a.meter.setUp(linkRead, false)
	a.meter.setUp(linkFeed, false)
	var workers sync.WaitGroup
	workers.Go(func() { a.maintainReads(ctx) })
	workers.Go(func() { a.feed.maintain(ctx) })
	workers.Go(func() { a.runAccessProbes(ctx) })
	a.feed.deliver(ctx, listener)
	a.writes.end()
	a.closeWrites()
	workers.Wait()
	a.feed.queue.takeAll() // releases its budget
	a.meter.up.DeleteLabelValues(a.name, string(linkRead))
	a.meter.up.DeleteLabelValues(a.name, string(linkFeed))
}

// Ready is closed once the first attempt to connect and open the feed has ended,
// either way. If it worked, FeedUp has returned by then.
func (a *Archive) Ready() <-chan struct{} { return a.feed.ready }

// Fetch is Conn.Fetch on the shared read connection.
func (a *Archive) Fetch(ctx context.Context, f nostr.Filter) (Page, error) {
	page := Page{Hints: nostr.Incomplete}
	err := a.read(ctx, "fetch", func(ctx context.Context, c *Conn) (err error) {
		page, err = c.Fetch(ctx, f)
		return err
	})
	unrestricted := f.Values() == 0 && f.Extra == "" && f.Limit != 0
	if err == nil && unrestricted && a.cfg.Key == nil && a.profile.Load().Gated {
		a.RestartFeed() // which decides Gated again
	}
	return page, err
}

// Count is Conn.Count on the shared read connection.
func (a *Archive) Count(ctx context.Context, filters []nostr.Filter) (count int64, approximate bool, err error) {
	err = a.read(ctx, "count", func(ctx context.Context, c *Conn) (err error) {
		count, approximate, err = c.Count(ctx, filters)
		return err
	})
	return count, approximate, err
}

// Sync is Conn.Sync on the shared read connection.
func (a *Archive) Sync(f nostr.Filter) *Sync {
	reads := a.reads.Load()
	return &Sync{archive: a, filter: f, conn: reads.conn, err: reads.err}
}

func (a *Archive) read(ctx context.Context, kind string, request func(context.Context, *Conn) error) error {
	ctx, cancel := a.withDefaultTimeout(ctx)
	defer cancel()
	began := time.Now()
	reads := a.reads.Load()
	err := reads.err
	if c := reads.conn; c != nil {
		err = c.withKey(ctx, func() error { return request(ctx, c) })
		if errors.Is(err, ErrTooLarge) && c.Err() != nil {
			// The archive disconnected on this request. The caller will send it again in
			// parts, and should find a connection when it does.
			bounded, cancel := context.WithTimeout(ctx, a.cfg.getStepTimeout())
			defer cancel()
			a.waitForReads(bounded)
		}
	}
	a.meter.requested(kind, began, err)
	return err
}

// Dial opens a new, anonymous connection, which the caller must close. ctx bounds
// only the dial. onChallenge, if not nil, is called from the connection's reader,
// possibly before Dial returns.
func (a *Archive) Dial(ctx context.Context, header http.Header, onChallenge func(challenge string)) (*Conn, error) {
	return a.dial(ctx, linkDedicated, header, onChallenge)
}
