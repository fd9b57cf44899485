package archiveclient

import (
	"context"
	"errors"
	"slices"

	"github.com/perch/perch/nostr"
)

// hiddenScanLimit is how many events, hidden or not, are listed to get past a
// page of hidden ones in a range with more than maxReconciled.
const hiddenScanLimit = 2000

// mayHide reports whether private events are likely to use up the filter's limit
// with no hint. A filter of private kinds alone is refused or scoped instead.
func (p *pager) mayHide(f *nostr.Filter) bool {
	a, usesAuth := p.archive, p.profile.UsesAuth
	mayBeHidden := func(k nostr.Kind) bool { return a.IsPrivateKind(k) || (usesAuth && !a.IsPublicKind(k)) }
	mayBeServed := func(k nostr.Kind) bool { return !a.IsPrivateKind(k) }
	mixed := len(f.Kinds) > 1 && slices.ContainsFunc(f.Kinds, mayBeHidden) && slices.ContainsFunc(f.Kinds, mayBeServed)
	return (f.Kinds == nil || mixed) && !p.profile.Lists(67)
}

// readPastEmptyPage handles an empty reply to the maximum limit. Usually it is the end, and is emitted
// as proof. But anyone can publish a page of gift wraps, and the events below those are returned as next.
func (p *pager) readPastEmptyPage(ctx context.Context, empty *reply) (next *reply, err error) {
	f := empty.filter
	f.Limit = nostr.NoLimit
	if empty.Hints.Has(nostr.More) {
		return nil, ErrUnproved
	}
	mayHide, count := p.mayHide(&f) && (p.profile.UsesAuth || p.profile.Sync), int64(-1)
	if mayHide && p.profile.Lists(45) {
		if n, _, err := p.source.Count(ctx, []nostr.Filter{f}); err == nil {
			count = n
		}
	}
	switch {
	case !mayHide || count == 0:
	case p.profile.Sync && count > maxReconciled:
		return p.listNewest(ctx, f)
	case p.profile.Sync:
		return nil, p.reconcile(ctx, f, nil)
	case count > 0 || f.Authors == nil || len(f.Tags) > 0:
		return nil, ErrUnproved
	}
	// Without COUNT or NIP-77, this is wrong only for authors with a full page of hidden events.
	p.emit(empty, true, f.Since)
	return nil, nil
}

// listNewest returns, as a full page, what NIP-77 lists among the newest hiddenScanLimit matches.
func (p *pager) listNewest(ctx context.Context, f nostr.Filter) (*reply, error) {
	f.Limit = hiddenScanLimit
	r, _ := p.listMatches(ctx, f, nil)
	if r.err != nil || len(r.Events) == 0 {
		return nil, errors.Join(ErrUnproved, r.err)
	}
	slices.SortFunc(r.Events, nostr.NewestFirst)
	r.filter.Limit, r.Sent, r.Oldest = len(r.Events), len(r.Events), r.Events[len(r.Events)-1].CreatedAt
	return r, nil
}
