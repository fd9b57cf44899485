package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/perch/perch/nostr"
)

const (
	defaultPageBytes = 64 << 20
	// dedicatedPageBytes is the free budget required for each concurrent page on dedicated connections.
	dedicatedPageBytes = 256 << 10
	// maxDedicatedPagesWhileShort applies while memory is short, since each such page fills a socket buffer.
	maxDedicatedPagesWhileShort = 32
	// pageLimitMargin is the allowance, beyond twice the limit, for live events that some relays mix into a page.
	pageLimitMargin = 100
	// maxAttempts bounds how often a request is sent when the archive asks for less, or for later.
	maxAttempts = 10
	// maxRateLimited is how many of those attempts may end in rate-limited.
	maxRateLimited = 3
)

// Pages up to these sizes in bytes are the last to be truncated when memory is contended.
const (
	SmallPage = 1 << 20
	TinyPage  = 16 << 10
)

// Page is the stored answer to one filter.
type Page struct {
	// Events have no duplicates. They are newest first, but a search keeps the archive's order.
	Events []*nostr.Event
	// Sent counts them, the invalid events, and those left out for a tag that the archive matches
	// more loosely, as strfry does upper-case hex. Oldest is the lowest readable created_at of all.
	Sent   int
	Oldest int64
	// Hints are the archive's own, with Incomplete if a message was malformed, oversized or dropped.
	Hints nostr.Hints
}

// Fetch asks for one page, with the filter's limit lowered to what the archive
// accepts. With an error, the page has the events received before it, marked Incomplete.
func (c *Conn) Fetch(ctx context.Context, f nostr.Filter) (Page, error) {
	ctx, cancel := c.archive.withDefaultTimeout(ctx)
	defer cancel()
	for {
		if maxLimit := c.limits().page; f.Limit == nostr.NoLimit || f.Limit > maxLimit {
			f.Limit = maxLimit
		}
		if page, err := c.fetchAttributed(ctx, f); !c.learnPageLimit(ctx, f.Limit, err) {
			return page, err
		}
	}
}

// fetchAttributed fetches f with its limit unchanged, under the rules of runAttributed.
func (c *Conn) fetchAttributed(ctx context.Context, f nostr.Filter) (Page, error) {
	page := Page{Hints: nostr.Incomplete}
	err := c.runAttributed(ctx, []nostr.Filter{f}, func(ctx context.Context, c *Conn, isolated bool) (err error) {
		page, err = c.fetchOnce(ctx, f, isolated)
		return err
	})
	return page, err
}

func (c *Conn) fetchOnce(ctx context.Context, f nostr.Filter, isolated bool) (Page, error) {
	var dedicatedPages int64
	if c.link == linkDedicated { // each has slots of its own, and there may be thousands
		release, err := c.archive.dedicatedPages.acquireLease(ctx, c)
		if err != nil {
			return Page{Hints: nostr.Incomplete}, err
		}
		defer release()
		dedicatedPages = c.archive.dedicatedFetchCount.Add(1)
		defer c.archive.dedicatedFetchCount.Add(-1)
	}
	if memory := c.archive.cfg.Memory; c.link != linkFeed && (memory.IsFull() || (memory.IsShort() && dedicatedPages > maxDedicatedPagesWhileShort)) {
		return Page{Hints: nostr.Incomplete}, ErrBusy
	}
	p := &collector{filter: f, archive: c.archive, lifetime: c.lifetime, done: make(chan struct{})}
	withoutTags := f
	withoutTags.Tags = nil
	s := c.newSubscription(nostr.VerbReq, []nostr.Filter{withoutTags}, p)
	s.isolated = isolated
	if err := s.send(ctx, f); err != nil {
		return Page{Hints: nostr.Incomplete}, err
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		p.Closed(c.reportContextError(ctx))
	}
	s.Close()
	defer c.archive.pageBudget.Release(p.bytes)
	page := p.page()
	if errors.Is(ctx.Err(), context.Canceled) { // the caller must not wait for Verify
		return Page{Hints: nostr.Incomplete}, c.reportContextError(ctx)
	}
	unverifiedCount, intake := len(page.Events), c.archive.cfg.Intake
	if unverifiedCount == 0 {
		return page, p.err
	}
	if err := intake.Reserve(ctx, p.bytes); err != nil {
		return Page{Hints: nostr.Incomplete}, fmt.Errorf("waiting to verify %d events: %w", unverifiedCount, err)
	}
	defer intake.Release(p.bytes)
	page.Events = c.archive.cfg.Environment.Verify(page.Events)
	p.archive.meter.dropped(dropInvalid, unverifiedCount-len(page.Events))
	return page, p.err
}

// Count asks how many events match (NIP-45).
func (c *Conn) Count(ctx context.Context, filters []nostr.Filter) (count int64, approximate bool, err error) {
	var m nostr.RelayMessage
	err = c.runAttributed(ctx, filters, func(ctx context.Context, c *Conn, _ bool) error {
		k := &call{verb: nostr.VerbCount, receiver: newReplyReceiver(nostr.VerbCount), isQuery: true}
		err := c.openFilters(ctx, k, filters...)
		if err == nil {
			m, err = c.waitForReply(ctx, k)
		}
		c.finish(k, err != nil)
		return err
	})
	return m.Count, m.Approximate, err
}

// runInSlot runs q once a subscription slot is free, and retries it after a subscription limit or rate limit.
func (c *Conn) runInSlot(ctx context.Context, q query, isolated bool) error {
	rateLimited := 0
	for attempt := 1; ; attempt++ {
		if err := c.slots.acquire(ctx, c); err != nil {
			return err
		}
		err := q(ctx, c, isolated)
		c.slots.release(err == nil)
		_, again := errors.AsType[retryableLimitError](err)
		if !again && refusedAs(err, nostr.PrefixRateLimited) {
			rateLimited++
			again = rateLimited < maxRateLimited
		}
		if !again || attempt == maxAttempts {
			return err
		}
	}
}

// collector is the Listener that gathers a page. Once done is closed it no longer changes.
type collector struct {
	filter   nostr.Filter
	archive  *Archive
	lifetime context.Context // of the connection
	done     chan struct{}

	mu     sync.Mutex
	isDone bool
	events []*nostr.Event
	bytes  int64
	hints  nostr.Hints
	err    error
}

func (p *collector) Event(e *nostr.Event) {
	p.mu.Lock()
	size, a := int64(len(e.JSON)), p.archive
	totalBytes := a.pageBudget.Used() + size
	isOversized := len(p.events) >= 2*p.filter.Limit+pageLimitMargin || (p.bytes >= SmallPage && p.bytes+size > a.cfg.PageBytes)
	limit, isAlone := a.cfg.ReadBytes, totalBytes-p.bytes-size < a.cfg.ReadBytes/4
	isOverBudget := !isAlone && ((p.bytes >= SmallPage && totalBytes > limit*3/4) || (p.bytes >= TinyPage && totalBytes > limit))
	if !p.isDone && !isOversized && !isOverBudget {
		p.events, p.bytes = append(p.events, e), p.bytes+size
		a.pageBudget.ForceReserve(size)
	}
	p.mu.Unlock()
	switch {
	case isOversized:
		p.end(nostr.Incomplete, nil)
	case isOverBudget:
		p.end(nostr.Incomplete, ErrBusy)
	default:
		return
	}
	a.meter.dropped(dropExcess, 1)
	p.waitForIntake()
}

// addPlaceholder counts an invalid event against the page's limit.
func (p *collector) addPlaceholder(e *nostr.Event) {
	if e.CreatedAt < p.filter.Since || e.CreatedAt > p.filter.Until {
		e.CreatedAt = nostr.Forever // not the value by which the archive selected it
	}
	p.Event(e)
}

func (p *collector) EOSE(hints nostr.Hints) {
	p.end(hints, nil)
	p.waitForIntake()
}

// waitForIntake blocks the connection's reader while pages wait for Config.Intake. An
// archive can send pages faster than they are processed, and they would accumulate in memory.
func (p *collector) waitForIntake() { waitForCapacity(p.lifetime, p.archive.cfg.Intake) }

func (p *collector) Closed(err error) { p.end(nostr.Incomplete, err) }

func (p *collector) end(hints nostr.Hints, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.isDone {
		p.isDone, p.hints, p.err = true, hints, err
		close(p.done)
	}
}

// page applies the limit as the archive should have, if it did not.
func (p *collector) page() Page {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.filter.Extra == "" {
		slices.SortFunc(p.events, nostr.NewestFirst)
	}
	received := len(p.events)
	page := Page{Events: nostr.Distinct(p.events), Hints: p.hints, Oldest: nostr.Forever}
	p.archive.meter.dropped(dropDuplicate, received-len(page.Events))
	if excess := len(page.Events) - p.filter.Limit; excess > 0 {
		p.archive.meter.dropped(dropExcess, excess)
		page.Events, page.Hints = page.Events[:p.filter.Limit], p.hints&^nostr.Finish|nostr.More
	}
	page.Sent = len(page.Events)
	for _, e := range page.Events {
		page.Oldest = min(page.Oldest, e.CreatedAt)
	}
	valid := slices.DeleteFunc(page.Events, isPlaceholder)
	page.Events = slices.DeleteFunc(valid, func(e *nostr.Event) bool { return !Matches(&p.filter, e) })
	p.archive.meter.dropped(dropMismatch, len(valid)-len(page.Events))
	return page
}
