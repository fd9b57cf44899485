package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// maxFeedFailures is how many consecutive retryable failures count as a refusal of the feed.
	maxFeedFailures = 3
	// An unproven feed is probed again after a delay between minProbeInterval and maxProbeInterval.
	minProbeInterval, maxProbeInterval = time.Second, time.Minute
)

var (
	errRestarted = errors.New("the feed was restarted")
	errNoEOSE    = errors.New("the archive did not answer the request for a feed")
)

// feed keeps a subscription to everything open, on a connection of its own.
type feed struct {
	archive *Archive
	queue   *feedQueue
	restart wait.Signal
	ready   chan struct{}

	baseline atomic.Pointer[Page]

	// These pass between maintain and the reader of its one connection, never used by both at once.
	cursor   string
	reported bool // a fault has been logged, and the recovery has not
}

// RestartFeed drops the feed and its cursor, and opens and proves it anew. It never blocks.
func (a *Archive) RestartFeed() { a.feed.restart.Raise() }

// FeedBaseline returns the archive's newest events as of the latest opening of the
// feed. It is set before FeedUp, and its Events must not be changed.
func (a *Archive) FeedBaseline() Page { return *a.feed.baseline.Load() }

// maintain opens the feed only while reads work, since FeedUp sets the listener fetching.
func (f *feed) maintain(ctx context.Context) {
	a := f.archive
	backoffs, refusals := newReconnectBackoff(), newBackoff(time.Second, time.Minute)
	failures := 0 // consecutive attempts that did not open the feed
	for reads := a.waitForReads(ctx); reads != nil; reads = a.waitForReads(ctx) {
		var delay time.Duration
		if a.profile.Load().Groups {
			delay = infoInterval
			a.updateProfile(func(p *Profile) { p.NoFeed, p.LastError = true, "" })
		} else {
			lasted, err := f.runConnection(ctx)
			if lasted > 0 {
				failures = 0
			} else if failures++; IsPermanent(err) || failures >= maxFeedFailures {
				a.updateProfile(func(p *Profile) { p.NoFeed = true })
			}
			f.reportFailure(ctx, err)
			reads.conn.checkLiveness()
			switch {
			case errors.Is(err, errRestarted) || (lasted > 0 && (lasted > minStableDuration || errors.Is(err, ErrUnavailable))):
				refusals.Reset()
				delay = backoffs.getDelay(max(lasted, 1))
			case errors.Is(err, ErrUnavailable):
				delay = backoffs.getDelay(0)
			default:
				delay = refusals.NextBackOff()
			}
		}
		f.queue.push(ctx, feedItem{kind: feedReady})
		select {
		case <-time.After(delay):
		case <-reads.replaced: // the archive may have restarted with other settings
		case <-f.restart:
			f.cursor = ""
		case <-ctx.Done():
		}
	}
}

// runConnection runs the feed on one connection, and returns how long it was up and why it ended.
func (f *feed) runConnection(ctx context.Context) (lasted time.Duration, err error) {
	a := f.archive
	c, err := a.dial(ctx, linkFeed, nil, nil)
	if err != nil {
		return 0, err
	}
	select {
	case <-f.restart:
		f.cursor = ""
	default:
	}
	var s *feedStream
	err = c.withKey(ctx, func() (err error) {
		resumable := a.profile.Load().Resumable
		s, err = f.open(ctx, c, resumable)
		if resumable && (refusedAs(err, nostr.PrefixUnsupported) || refusedAs(err, nostr.PrefixInvalid)) {
			s, err = f.open(ctx, c, false) // NIP-11 came from a proxy in front of the archive
		}
		if err == nil {
			if err = f.waitForEvidence(ctx, s); err != nil {
				s.subscription.Close()
			}
		} else if _, refused := errors.AsType[nostr.Refusal](err); refused && !c.authenticated.Load() {
			_, _ = c.fetchBaseline(ctx) // for Profile.Gated
		}
		return err
	})
	for err == nil {
		if err = f.waitForSignal(ctx, s, maxProbeInterval, nil); err == nil && a.profile.Load().Gated {
			f.recheckGated(ctx)
		}
	}
	c.closeAndWait()
	if errors.Is(err, errRestarted) {
		f.cursor = ""
	}
	if s == nil || s.since.IsZero() {
		return 0, err
	}
	a.updateProfile(func(p *Profile) { p.Feed = false })
	a.meter.setUp(linkFeed, false)
	f.queue.push(ctx, feedItem{kind: feedDown})
	return max(time.Since(s.since), 1), err
}

// waitForSignal returns nil after timeout or when signal is raised, or else why the feed must end.
func (f *feed) waitForSignal(ctx context.Context, s *feedStream, timeout time.Duration, signal wait.Signal) error {
	select {
	case err := <-s.closed:
		return err
	case <-f.restart:
		return errRestarted
	case <-ctx.Done():
		return ctx.Err()
	case <-signal:
	case <-time.After(timeout):
	}
	return nil
}

// recheckGated repeats the anonymous fetch, which the feed's authenticated connection cannot.
func (f *feed) recheckGated(ctx context.Context) {
	if c, err := f.archive.dial(ctx, linkFeed, nil, nil); err == nil {
		_, _ = c.fetchBaseline(ctx) // an error leaves Profile.Gated set
		c.closeAndWait()
	}
}

// waitForEvidence probes the archive until the open stream s is proven, and activates it.
// It returns an error if access is refused or the stream ends.
func (f *feed) waitForEvidence(ctx context.Context, s *feedStream) error {
	a := f.archive
	for intervals := newBackoff(2*minProbeInterval, maxProbeInterval); ; {
		position := s.getLastBuffered()
		baseline, err := s.conn.proveFeed(ctx, s.resumable)
		if reads := a.reads.Load().conn; refusedAs(err, nostr.PrefixRateLimited) && reads != nil && a.cfg.Key == nil {
			baseline, err = reads.proveFeed(ctx, s.resumable) // the feed may use the only subscription of its connection
		}
		switch {
		case len(s.closed) > 0:
			return <-s.closed
		case err == nil:
			s.activate(ctx, baseline)
			return nil
		case IsAuthError(err) || s.conn.Err() != nil || ctx.Err() != nil:
			return err
		}
		hadEvents := s.discard(position)
		a.updateProfile(func(p *Profile) { p.NoFeed = true })
		f.reportFailure(ctx, err)
		f.queue.push(ctx, feedItem{kind: feedReady})
		if hadEvents { // a busy feed must not cause one probe for each event
			if err := f.waitForSignal(ctx, s, minProbeInterval, nil); err != nil {
				return err
			}
		}
		if err := f.waitForSignal(ctx, s, intervals.NextBackOff(), s.buffered); err != nil {
			return err
		}
	}
}

// open sends perch's FEED if resumable, and otherwise a REQ.
// It waits for its EOSE, for as long as a replay makes progress.
func (f *feed) open(ctx context.Context, c *Conn, resumable bool) (*feedStream, error) {
	s := &feedStream{
		feed: f, conn: c, resumable: resumable,
		opened: make(chan struct{}), closed: make(chan error, 1), buffered: wait.NewSignal(),
	}
	s.buffer.Init(budget.New(nil, f.queue.budget.Limit()), getFeedItemSize) // no parent, so that it needs no Clear
	liveOnly := newSampleFilter(0)
	var err error
	if cursor := f.cursor; resumable {
		s.replaying = cursor != ""
		s.subscription = c.newSubscription(nostr.VerbFeed, []nostr.Filter{liveOnly}, s)
		err = c.open(ctx, &s.subscription.call, func(id string) []byte { return nostr.AppendMessage(nil, nostr.VerbFeed, id, cursor) })
	} else {
		s.subscription = c.newSubscription(nostr.VerbReq, []nostr.Filter{liveOnly}, s)
		err = s.subscription.send(ctx, liveOnly)
	}
	if err != nil {
		return nil, err
	}
	for replayed := uint64(0); ; {
		select {
		case <-s.opened:
			return s, nil
		case err := <-s.closed:
			return s, err
		case <-ctx.Done():
			return s, ctx.Err()
		case <-time.After(2 * f.archive.cfg.getStepTimeout()):
		}
		before := replayed
		if replayed = s.replayed.Load(); replayed == before && (!s.replaying || !c.inReceiver.Load()) {
			return s, errNoEOSE
		}
	}
}

func (f *feed) reportFailure(ctx context.Context, err error) {
	if ctx.Err() != nil || errors.Is(err, errRestarted) {
		return
	}
	f.archive.updateProfile(func(p *Profile) { p.LastError = errorText(fmt.Errorf("no feed: %w", err)) })
	if !f.reported {
		f.reported = true
		f.archive.log.Warn("no feed from the archive; retrying", "error", errorText(err))
	}
}
