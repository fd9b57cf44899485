package archiveclient

import (
	"context"
	"slices"
	"time"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// noticeGrace allows for a NOTICE that a relay writes from another thread than its pongs.
const noticeGrace = 25 * time.Millisecond

// Listener receives a subscription, one call at a time and in order. While a call
// blocks, nothing else is read from the connection.
type Listener interface {
	Event(*nostr.Event)
	// EOSE comes once. It has Incomplete if anything before it had to be skipped.
	EOSE(nostr.Hints)
	// Closed is the last call. It does not follow Subscription.Close.
	Closed(error)
}

// Subscription is an open REQ.
type Subscription struct {
	call
	conn     *Conn
	filters  []nostr.Filter
	listener Listener
	liveOnly bool // it is a REQ whose limits are all 0

	// Guarded by the connection's delivering.
	stage     stage
	hints     nostr.Hints
	hadEvents bool
	noticeErr error // an unattributed NOTICE arrived while it was open
}

type stage uint8

const (
	stageStored       stage = iota
	stageEOSEDeferred       // EOSE has arrived, and is not delivered yet
	stageLive
)

// Subscribe opens a subscription with the filters as they are. ctx bounds only the opening.
func (c *Conn) Subscribe(ctx context.Context, filters []nostr.Filter, listener Listener) (*Subscription, error) {
	ctx, cancel := c.archive.withDefaultTimeout(ctx)
	defer cancel()
	if c.handshakeDeferred.Load() { // no timeout would reveal a lost subscription
		if err := c.handshake(ctx); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	open := c.countCalls(nostr.VerbReq)
	c.mu.Unlock()
	if limit := c.archive.getInfo().Limitation.MaxSubscriptions; limit > 0 && open >= limit {
		return nil, nostr.Refuse(nostr.PrefixRateLimited, "the archive takes %d subscriptions on a connection", limit)
	}
	s := c.newSubscription(nostr.VerbReq, filters, listener)
	if err := s.send(ctx, filters...); err != nil {
		return nil, err
	}
	return s, nil
}

func (c *Conn) newSubscription(verb nostr.Verb, filters []nostr.Filter, listener Listener) *Subscription {
	s := &Subscription{conn: c, filters: filters, listener: listener}
	_, s.isQuery = listener.(*collector)
	s.verb, s.receiver, s.isPersistent = verb, s, !s.isQuery
	s.liveOnly = verb == nostr.VerbReq && !slices.ContainsFunc(filters, func(f nostr.Filter) bool { return f.Limit != 0 })
	return s
}

// send opens the subscription with a REQ for filters, which may be narrower than s.filters.
func (s *Subscription) send(ctx context.Context, filters ...nostr.Filter) error {
	err := s.conn.openFilters(ctx, &s.call, filters...)
	if err == nil && s.liveOnly {
		s.conn.workers.Go(s.inferEOSE)
	}
	return err
}

// inferEOSE supplies the EOSE that nostr-rs-relay omits if every limit is 0:
// the reply to a later request shows that the archive has processed this one.
func (s *Subscription) inferEOSE() {
	c := s.conn
	if !c.archive.omitsEOSE.Load() && !wait.For(c.lifetime, c.getResendDelay()) {
		return
	}
	pending := false
	if c.deliver(&s.call, func() { pending = s.stage == stageStored }); !pending {
		return
	}
	ctx, cancel := context.WithTimeout(c.lifetime, c.archive.cfg.getStepTimeout())
	defer cancel()
	err := c.roundTrip(ctx)
	c.deliver(&s.call, func() {
		switch {
		case s.stage != stageStored:
		case s.noticeErr != nil: // the NOTICE may have refused the subscription
			s.conn.failCall(&s.call, s.noticeErr, true)
		case err == nil:
			c.archive.omitsEOSE.Store(true)
			s.stage = stageEOSEDeferred
			s.deliverEOSE()
		}
	})
}

// Close ends the subscription. It never blocks, so a call to the Listener that is under way may outlast it.
func (s *Subscription) Close() { s.conn.finish(&s.call, true) }

func (s *Subscription) receive(m *nostr.RelayMessage) {
	switch m.Verb {
	case nostr.VerbEvent:
		if isPlaceholder(m.Event) {
			if page, ok := s.listener.(*collector); ok && s.stage == stageStored {
				s.hadEvents = true
				page.addPlaceholder(m.Event)
			}
			return
		}
		if !slices.ContainsFunc(s.filters, func(f nostr.Filter) bool { return Matches(&f, m.Event) }) {
			s.conn.archive.meter.dropped(dropMismatch, 1)
			s.markLoss()
			return
		}
		s.hadEvents = true
		s.deliverEOSE()
		if !s.ended.Load() {
			s.listener.Event(m.Event)
		}
	case nostr.VerbEOSE:
		if s.liveOnly {
			s.conn.archive.omitsEOSE.Store(false)
		}
		if s.stage == stageStored {
			s.hints |= m.Hints
			s.stage = stageEOSEDeferred
			if s.hadEvents || m.Hints != 0 || !s.deferEOSE() {
				s.deliverEOSE()
			}
		}
	case nostr.VerbPosition:
		if f, ok := s.listener.(*feedStream); ok {
			f.recordCursor(m.Text)
		}
	default:
		s.conn.archive.meter.dropped(dropUnsolicited, 1)
	}
}

// deferEOSE reports whether an EOSE without events or hints is deferred. Past its limit strfry sends EOSE
// and only then a NOTICE, so where more subscriptions were open than the archive
// is known to take, the EOSE counts only after a ping has come back without one.
func (s *Subscription) deferEOSE() bool {
	c := s.conn
	if s.depthWithCounts <= max(c.provenDepth.get(), 1) {
		return false
	}
	c.workers.Go(func() {
		ctx, cancel := context.WithTimeout(c.lifetime, stuckTimeoutFactor*c.archive.cfg.getStepTimeout())
		defer cancel()
		if c.ping(ctx) != nil {
			c.fail(errUnresponsive)
		} else if wait.For(c.lifetime, noticeGrace) {
			c.deliver(&s.call, s.deliverEOSE)
		}
	})
	return true
}

// deliverEOSE passes on the EOSE, if one is deferred.
func (s *Subscription) deliverEOSE() {
	if s.stage != stageEOSEDeferred {
		return
	}
	if s.noticeErr != nil && s.isQuery {
		s.conn.failCall(&s.call, s.noticeErr, true)
		return
	}
	if s.noticeErr != nil && s.verb == nostr.VerbReq && !s.liveOnly {
		s.hints |= nostr.Incomplete
	}
	s.stage = stageLive
	s.conn.provenDepth.raiseTo(s.depth)
	if s.hints.Has(nostr.Incomplete) {
		s.hints &^= nostr.Finish | nostr.Resumed
	}
	s.listener.EOSE(s.hints)
}

func (s *Subscription) markLoss() {
	if s.stage != stageLive {
		s.hints |= nostr.Incomplete
	} else if l, ok := s.listener.(interface{ EventSkipped() }); ok {
		l.EventSkipped()
	}
}

func (s *Subscription) fail(err error) { s.listener.Closed(err) }
