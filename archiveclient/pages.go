package archiveclient

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/perch/perch/nostr"
)

// ResultPage is a part of an archive's result for a filter, with what it proves.
type ResultPage struct {
	// Filter is the part of the requested filter that the page answers.
	Filter nostr.Filter
	// Events are verified.
	Events []*nostr.Event
	// RequestedAt is Environment.Now before the request was sent.
	RequestedAt int64
	// If Proved, Events are all matches of Filter from ProvedSince up.
	Proved      bool
	ProvedSince int64
	// Unconfirmed says that the archive is not known to support the filter's shape. The page
	// is its answer to this filter, but no evidence for others, so Proved is false.
	Unconfirmed bool
	// Hints has Finish if the page reaches the requested filter's Since. Unless an error
	// follows, the pages together then have every match.
	Hints nostr.Hints
	// ProbeEvents are what the archive served for probes since the previous page. They are no part of the result.
	ProbeEvents []*nostr.Event
}

// Pages reads f on the shared connection until the pages prove its newest f.Limit matches, or
// all of them. An error is the last element. f must have a limit, and be a result of SplitByKeys,
// or else not IsPageable, in which case there is one page, with the archive's hints and no proof.
//
// cached, newest first, are matches that the caller has from this archive. If
// ShouldRevalidate(f), NIP-77 confirms them instead of a second download.
func (a *Archive) Pages(ctx context.Context, f nostr.Filter, cached []*nostr.Event) iter.Seq2[ResultPage, error] {
	return a.iteratePages(ctx, a, f, cached)
}

// Pages is Archive.Pages on a dedicated connection, whose replies say nothing of anonymous access.
func (c *Conn) Pages(ctx context.Context, f nostr.Filter, cached []*nostr.Event) iter.Seq2[ResultPage, error] {
	return c.archive.iteratePages(ctx, c, f, cached)
}

func (a *Archive) iteratePages(ctx context.Context, source querier, f nostr.Filter, cached []*nostr.Event) iter.Seq2[ResultPage, error] {
	return func(yield func(ResultPage, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		p := &pager{archive: a, source: source, profile: a.Profile(), since: f.Since, yield: yield, cancel: cancel}
		var err error
		switch {
		case !IsPageable(&f):
			err = p.readSinglePage(ctx, f)
		case f.IDs != nil:
			err = p.readIDs(ctx, f.IDs)
		default:
			err = p.revalidateAndRead(ctx, f, cached)
		}
		if errors.Is(err, context.Canceled) {
			err = cmp.Or(context.Cause(ctx), err)
		}
		if err != nil && !p.stopped {
			yield(ResultPage{}, err)
		}
	}
}

// IsPageable reports whether f can be widened, split and paged by time. Only the archive can
// evaluate an unknown field, such as search, or an empty #d that Widen would drop.
func IsPageable(f *nostr.Filter) bool {
	if f.Extra != "" || !HasEmptyD(f) {
		return f.Extra == ""
	}
	wide, _ := Widen(f)
	return HasEmptyD(&wide)
}

// maxPages bounds the pages of one filter, at an archive whose pages have few valid matches.
const maxPages = 256

// querier is the shared read connection or a dedicated one.
type querier interface {
	Fetch(context.Context, nostr.Filter) (Page, error)
	Count(context.Context, []nostr.Filter) (count int64, approximate bool, err error)
	Sync(nostr.Filter) *Sync
}

// reply is an archive's answer to one REQ.
type reply struct {
	Page
	filter      nostr.Filter
	requestedAt int64
	err         error
}

// pager is one iteration of Pages. Archives cap pages silently, and some hide
// events after applying the limit, so a short page proves nothing about older events.
type pager struct {
	archive *Archive
	source  querier
	profile Profile
	since   int64 // of the requested filter
	yield   func(ResultPage, error) bool
	cancel  context.CancelFunc

	stopped     bool // yield has returned false
	splitCount  int  // requests spent on timestamps with more events than a page
	probeEvents []*nostr.Event
	unconfirmed atomic.Bool // see ResultPage.Unconfirmed
}

// emit yields r. If proved, r has every match from provedSince up.
func (p *pager) emit(r *reply, proved bool, provedSince int64) {
	var hints nostr.Hints
	if proved && provedSince <= p.since {
		hints = nostr.Finish
	}
	unconfirmed := p.unconfirmed.Load()
	p.yieldPage(ResultPage{
		Filter: r.filter, Events: r.Events, RequestedAt: r.requestedAt, Hints: hints,
		Proved: proved && !unconfirmed, ProvedSince: provedSince, Unconfirmed: unconfirmed,
	})
}

func (p *pager) yieldPage(page ResultPage) {
	page.ProbeEvents, p.probeEvents = p.probeEvents, nil
	if p.stopped = p.stopped || !p.yield(page, nil); p.stopped {
		p.cancel()
	}
}

func (p *pager) newReply(f nostr.Filter) *reply {
	return &reply{filter: f, requestedAt: p.archive.cfg.Environment.Now()}
}

func (p *pager) fetch(ctx context.Context, f nostr.Filter) *reply {
	a, r := p.archive, p.newReply(f)
	if _, err := a.support.getStatus(getShape(&f), r.requestedAt); isListTooLong(err) && f.Extra == "" {
		r.err = err
		return r
	}
	if r.Page, r.err = p.source.Fetch(ctx, f); r.err == nil && r.Hints.Has(nostr.Incomplete) {
		r.err = ErrUnproved
	}
	a.pageCap.largest.raiseTo(r.Sent)
	a.meter.fetchedEvents.Add(float64(r.Sent))
	a.meter.fetchedBytes.Add(float64(nostr.SumSizes(r.Events)))
	if p.source == querier(a) {
		p.evaluateAnonymousReply(ctx, r)
	}
	return r
}

// evaluateAnonymousReply records what a reply on the shared connection shows of the
// archive, and fails the reply if the archive does not support the filter's shape.
func (p *pager) evaluateAnonymousReply(ctx context.Context, r *reply) {
	a, requested := p.archive, getShape(&r.filter)
	a.RecordPublicKinds(r.Events)
	a.OfferCanaries(r.Events)
	if IsAuthError(r.err) {
		a.ScheduleAccessProbes(r.filter.Kinds)
	}
	if r.filter.Extra != "" || r.Hints.Has(nostr.Finish|nostr.More) || (r.err != nil && !errors.Is(r.err, ErrQueryFailed)) {
		return
	}
	if r.Sent > 0 && r.err == nil {
		a.support.recordSuccess(requested, ShortList)
	}
	switch err := a.confirmShape(ctx, requested); {
	case isListTooLong(err):
		r.err = err
	case errors.Is(err, errUnconfirmed):
		p.unconfirmed.Store(true)
	default:
		r.err = cmp.Or(r.err, err)
	}
}

func (p *pager) readSinglePage(ctx context.Context, f nostr.Filter) error {
	if f.Extra == "" {
		f.Limit = max(f.Limit, len(f.IDs))
	}
	r := p.fetch(ctx, f)
	p.yieldPage(ResultPage{Filter: f, Events: r.Events, RequestedAt: r.requestedAt, Hints: r.Hints})
	return r.err
}

// readByTime pages through f from its Until down.
func (p *pager) readByTime(ctx context.Context, f nostr.Filter) (err error) {
	remaining := f.Limit
	var unproved error // a timestamp could not be completed; paging continues below it
	current := p.fetch(ctx, p.setPageLimit(f, remaining))
	for range maxPages {
		switch {
		case current.err != nil:
			p.emit(current, false, 0)
			return current.err
		case current.Hints.Has(nostr.Finish) || hasEveryAddress(current):
			p.emit(current, true, f.Since)
			return unproved
		case current.Sent == 0 && current.filter.Limit < p.profile.MaxLimit:
			// Hidden events may have used up the limit.
			current = p.fetch(ctx, p.setPageLimit(current.filter, p.profile.MaxLimit))
			continue
		case current.Sent == 0:
			if current, err = p.readPastEmptyPage(ctx, current); current == nil {
				return errors.Join(unproved, err)
			}
			continue
		}

		// A page proves only the range above its oldest timestamp.
		p.emit(current, current.Oldest < current.filter.Until, current.Oldest+1)
		counted := p.dropObsolete(current.Events)
		if remaining <= len(counted) && counted[remaining-1].CreatedAt > current.Oldest {
			return unproved
		}
		remaining -= len(counted)
		if current, err = p.completeOldestTimestamp(ctx, current, remaining); errors.Is(err, ErrUnproved) {
			unproved = err
		} else if err != nil {
			return err
		}
		if current == nil {
			return unproved
		}
	}
	return ErrUnproved
}

// dropObsolete returns the events that count against a limit: those not known to be replaced or deleted.
func (p *pager) dropObsolete(events []*nostr.Event) []*nostr.Event {
	return slices.DeleteFunc(slices.Clone(events), p.archive.cfg.Environment.IsObsolete)
}

// setPageLimit adds a margin to eventCount, so that the page usually reaches below
// the timestamp of the last required event, and proves it.
func (p *pager) setPageLimit(f nostr.Filter, eventCount int) nostr.Filter {
	f.Limit = min(eventCount+4+eventCount/16, p.profile.MaxLimit)
	if p.mayHide(&f) {
		f.Limit = p.profile.MaxLimit
	}
	return f
}

// completeOldestTimestamp proves last.Oldest. If events remain to be read it fetches
// the next page concurrently, to save a round trip, and returns that.
func (p *pager) completeOldestTimestamp(ctx context.Context, last *reply, remaining int) (older *reply, err error) {
	boundary, below := last.filter, last.filter
	boundary.Since, boundary.Until, boundary.Limit = last.Oldest, last.Oldest, p.profile.MaxLimit
	below.Until = last.Oldest - 1
	next, isShort := make(chan *reply, 1), last.Sent < last.filter.Limit
	switch {
	case remaining <= 0 || below.Impossible():
		next <- nil
	case isShort: // probably the end, which only the maximum limit can show
		remaining = p.profile.MaxLimit
		fallthrough
	default:
		go func() { next <- p.fetch(ctx, p.setPageLimit(below, remaining)) }()
	}
	boundaryReply := p.fetch(ctx, boundary)
	if older = <-next; older != nil && older.Sent > 0 && isShort {
		p.archive.pageCap.truncated.raiseTo(last.Sent)
	}
	return older, p.proveTimestamp(ctx, boundaryReply)
}
