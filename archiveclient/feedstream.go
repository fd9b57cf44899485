package archiveclient

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// feedStream is the Listener of one request for the feed. Between its EOSE
// and activate, it buffers events instead of passing them on.
type feedStream struct {
	feed         *feed
	conn         *Conn
	subscription *Subscription
	resumable    bool // the request is perch's FEED
	replaying    bool // what precedes EOSE was missed, rather than stored long ago
	replayed     atomic.Uint64
	opened       chan struct{} // closed at EOSE
	closed       chan error
	buffered     wait.Signal // raised when an event is buffered

	mu        sync.Mutex
	hasEOSE   bool
	resumed   bool      // no event has been missed since the cursor
	since     time.Time // zero until activate
	discarded uint64    // the argument of the latest discard
	buffer    budget.Queue[feedItem]
	cursor    string // the latest position before activate
}

func (s *feedStream) push(item feedItem) { s.feed.queue.push(s.conn.lifetime, item) }

func (s *feedStream) Event(e *nostr.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !s.since.IsZero():
		s.push(feedItem{kind: feedEvent, event: e})
	case s.hasEOSE:
		s.buffer.PushEvicting(feedItem{kind: feedEvent, event: e})
		s.buffered.Raise()
	case s.replaying:
		s.replayed.Add(1)
		s.push(feedItem{kind: feedEvent, event: e})
	default:
		s.conn.archive.meter.dropped(dropUnsolicited, 1)
	}
}

func (s *feedStream) getLastBuffered() (position uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.buffer.LastPushed()
}

// discard drops the buffered events up to position, and reports whether there were any.
// The feed then no longer counts as resumed.
func (s *feedStream) discard(position uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	hadEvents := position > s.discarded
	s.buffer.RemoveThrough(position)
	s.discarded, s.resumed = position, false
	return hadEvents
}

func (s *feedStream) EOSE(hints nostr.Hints) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasEOSE, s.resumed = true, s.replaying && hints.Has(nostr.Resumed)
	close(s.opened)
}

// activate reports the feed as up, and passes on the buffered events.
func (s *feedStream) activate(ctx context.Context, baseline Page) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.conn.archive
	s.since = time.Now()
	start := feedUp
	if s.resumed = s.resumed && s.buffer.LastRemoved() == 0; s.resumed {
		start = feedResumed
	}
	if !s.resumed || s.cursor != "" {
		s.feed.cursor = s.cursor
	}
	s.feed.baseline.Store(&baseline)
	a.RecordPublicKinds(baseline.Events)
	a.OfferCanaries(baseline.Events)
	a.pageCap.largest.raiseTo(baseline.Sent)
	a.updateProfile(func(p *Profile) { p.Feed, p.NoFeed, p.LastError = true, false, "" })
	a.meter.setUp(linkFeed, true)
	if s.feed.reported {
		s.feed.reported = false
		a.log.Info("the archive's feed is back", "resumed", s.resumed)
	}
	s.feed.queue.push(ctx, feedItem{kind: start})
	s.feed.queue.push(ctx, feedItem{kind: feedReady})
	for _, item := range s.buffer.TakeAll() {
		s.feed.queue.push(ctx, item)
	}
}

func (s *feedStream) Closed(err error) { s.closed <- err }

// EventSkipped reports FeedDown and FeedUp, and leaves the connection open. Consecutive gaps are reported once.
func (s *feedStream) EventSkipped() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.since.IsZero() {
		s.resumed = false
	} else if !s.feed.queue.endsWithUp() {
		s.push(feedItem{kind: feedDown})
		s.push(feedItem{kind: feedUp})
	}
}

// recordCursor ignores a cursor before EOSE: until then it is not known whether anything was missed.
func (s *feedStream) recordCursor(cursor string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !s.hasEOSE || len(cursor) >= minMessageLimit/2:
	case s.since.IsZero():
		s.cursor = cursor
	default:
		s.feed.cursor = cursor
	}
}
