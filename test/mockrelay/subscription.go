package mockrelay

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

type subscription struct {
	Request
	resumable bool
	cursor    string
	// lastSequence is the highest sequence stored when the query ran, or matched since.
	lastSequence int

	computed, answered bool
	held               [][]byte // live messages from between the two
}

func (c *client) subscribe(m nostr.ClientMessage) {
	r := c.relay
	s := &subscription{Request: Request{Sub: m.Sub, Filters: m.Filters, Keys: c.keys, client: c}, cursor: m.Cursor}
	if s.resumable = m.Verb == nostr.VerbFeed; s.resumable {
		s.Filters = []nostr.Filter{nostr.All()}
	}
	if s.Feed = s.resumable || (len(s.Filters) == 1 && s.Filters[0].String() == `{"limit":0}`); s.Feed {
		r.counters.Feeds = append(r.counters.Feeds, s.Request)
	} else {
		r.counters.Fetches = append(r.counters.Fetches, s.Request)
	}
	delete(c.subs, m.Sub)
	var reason string
	if !r.options.ZeroLimitSkipsPolicy || !hasOnlyZeroLimits(s.Filters) {
		reason = c.readRefusal(s.Filters)
	}
	if reason == "" && s.Feed && r.options.Feed == FeedRefused {
		reason = "blocked: a filter must name something"
	}
	switch most := r.options.MaxSubscriptions; {
	case reason != "":
		c.say(nostr.VerbClosed, m.Sub, reason)
	case r.options.LimitScrapers && slices.ContainsFunc(s.Filters, isScraperFilter):
		c.say(nostr.VerbEOSE, m.Sub)
	case most > 0 && len(c.subs) >= most:
		r.counters.Crowded++
		notice := r.options.Wording.TooManySubscriptions
		if notice == "" {
			c.say(nostr.VerbEOSE, m.Sub)
			notice = "ERROR: too many concurrent REQs"
		}
		c.say(nostr.VerbNotice, notice)
	default:
		c.subs[m.Sub] = s
		r.counters.PeakSubscriptions = max(r.counters.PeakSubscriptions, len(c.subs))
		before, after, options := r.before, r.after, r.options
		r.workers.Go(func() { c.answer(s, before, after, &options) })
	}
}

// answer is called without the lock, which the hooks may need.
func (c *client) answer(s *subscription, before, after func(Request), options *Options) {
	r := c.relay
	if options.Refuse != nil {
		if reason := options.Refuse(s.Request); reason != "" {
			r.locked(func() { c.end(s, reason) })
			return
		}
	}
	if options.RefuseByNotice != nil {
		if notice := options.RefuseByNotice(s.Request); notice != "" {
			r.locked(func() {
				if c.subs[s.Sub] == s {
					delete(c.subs, s.Sub)
				}
				c.say(nostr.VerbNotice, notice)
			})
			return
		}
	}
	if before != nil {
		before(s.Request)
	}
	plan := options.planQuery(s.Request)
	var messages [][]byte
	var hints nostr.Hints
	r.locked(func() {
		var events []*nostr.Event
		s.lastSequence = r.store.getLastSequence()
		if s.computed = true; s.resumable {
			events, hints = c.replay(s.cursor)
			s.held = append(s.held, c.position(s))
		} else {
			events, hints = c.stored(plan.filters)
		}
		for _, e := range events {
			messages = append(messages, r.store.appendEvent(nil, s.Sub, e))
		}
	})
	if after != nil {
		after(s.Request)
	}
	if !wait.For(c.life, options.ReplyDelay) {
		return
	}
	r.locked(func() {
		if c.subs[s.Sub] != s {
			return
		}
		if c.reportFailures(plan); plan.failed {
			hints = 0
		}
		r.counters.EventsSent += len(messages)
		for _, message := range messages {
			c.send(message)
		}
		if !options.NoEOSEForZeroLimit || !hasOnlyZeroLimits(s.Filters) {
			c.send(nostr.AppendEOSE(nil, s.Sub, hints))
		}
		s.answered = true
		for _, message := range s.held {
			c.sendLive(s, message)
		}
		s.held = nil
	})
}

func (c *client) end(s *subscription, reason string) {
	if c.subs[s.Sub] == s {
		delete(c.subs, s.Sub)
		c.say(nostr.VerbClosed, s.Sub, reason)
	}
}

// stored applies each filter's limit first, and hides events afterwards.
func (c *client) stored(filters []nostr.Filter) (events []*nostr.Event, hints nostr.Hints) {
	r := c.relay
	hints = nostr.Finish
	seen := map[nostr.ID]bool{}
	for _, f := range filters {
		matches := r.store.queryIndex(&f, &r.options)
		if f.Limit == nostr.NoLimit && r.options.OldestFirstWithoutLimit {
			slices.Reverse(matches)
			f.Limit = cmp.Or(r.options.DefaultLimit, nostr.NoLimit)
		}
		if most := r.options.PageCap; most > 0 && (f.Limit == nostr.NoLimit || f.Limit > most) {
			f.Limit = most
		}
		page, cut := first(matches, f.Limit)
		if cut {
			hints = nostr.More
		}
		for _, e := range r.visible(page, c.keys) {
			if !seen[e.ID] {
				seen[e.ID] = true
				events = append(events, e)
			}
		}
	}
	if !r.options.Hints {
		hints = 0
	}
	return events, hints
}

// replay returns what arrived since a cursor, which is a number of arrivals.
func (c *client) replay(cursor string) ([]*nostr.Event, nostr.Hints) {
	arrivals := c.relay.store.arrivals
	from, err := strconv.Atoi(cursor)
	if err != nil || from < 0 || from > len(arrivals) {
		return nil, 0
	}
	events := slices.DeleteFunc(slices.Clone(arrivals[from:]), func(e *nostr.Event) bool { return e == nil })
	return c.relay.visible(events, c.keys), nostr.Resumed
}

func (c *client) position(s *subscription) []byte {
	return nostr.AppendMessage(nil, nostr.VerbPosition, s.Sub, strconv.Itoa(len(c.relay.store.arrivals)))
}

// offer sends a new event to the subscriptions that match it.
func (c *client) offer(e *nostr.Event) {
	r := c.relay
	if len(c.subs) == 0 || (r.options.Hidden != nil && r.options.Hidden(e)) {
		return
	}
	for _, s := range c.subs {
		if !s.computed || !slices.ContainsFunc(s.Filters, func(f nostr.Filter) bool { return r.options.matchFilter(&f, e) }) {
			continue
		}
		if m, stored := r.store.metadata[e.ID]; stored {
			if r.options.FeedSkipsAfterDrop && m.sequence <= s.lastSequence {
				continue
			}
			s.lastSequence = m.sequence
		}
		if !r.options.ZeroLimitSkipsPolicy || !hasOnlyZeroLimits(s.Filters) {
			if !r.options.shows(e, c.keys) {
				continue
			}
			if reason := c.membership(); reason != "" {
				c.end(s, reason)
				continue
			}
		}
		r.counters.EventsSent++
		r.counters.LiveSent++
		c.sendLive(s, r.store.appendEvent(nil, s.Sub, e))
		if s.resumable {
			c.sendLive(s, c.position(s))
		}
	}
}

func (c *client) sendLive(s *subscription, message []byte) {
	switch delay := c.relay.options.FeedDelay; {
	case !s.answered:
		s.held = append(s.held, message)
	case delay > 0:
		c.late.push(message, delay)
	default:
		c.send(message)
	}
}
