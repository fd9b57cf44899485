package archiveclient

import (
	"context"
	"errors"
	"slices"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
)

const (
	// maxReconciled bounds the events in a range that is proved by NIP-77.
	maxReconciled = 10_000
	// minRevalidated is the event count below which a second download is as cheap as NIP-77.
	minRevalidated = 20
)

// ShouldRevalidate reports whether Pages can use cached events for f.
func (a *Archive) ShouldRevalidate(f *nostr.Filter) bool {
	return f.IDs == nil && f.Limit >= minRevalidated && a.profile.Load().Sync
}

// reconcile proves f's whole range by NIP-77.
func (p *pager) reconcile(ctx context.Context, f nostr.Filter, known []*nostr.Event) error {
	f.Limit = nostr.NoLimit
	r, _ := p.listMatches(ctx, f, known)
	if r.err == nil {
		p.emit(r, true, f.Since)
	}
	return r.err
}

// listMatches returns the events that the archive lists for f by NIP-77, fetching only those that are
// not in known, and a filter for the known ones that it does not list. Hidden events may use up f.Limit.
func (p *pager) listMatches(ctx context.Context, f nostr.Filter, known []*nostr.Event) (r *reply, unlisted nostr.Filter) {
	r = p.newReply(f)
	if r.err = ErrUnproved; !p.profile.Sync {
		return r, unlisted
	}
	items := make([]negentropy.Item, len(known))
	for i, e := range known {
		items[i] = negentropy.Item{CreatedAt: e.CreatedAt, ID: e.ID}
	}
	session := p.source.Sync(f)
	// Frames are hex-encoded, in one message with the filter.
	frameLimit := max(negentropy.MinFrameLimit, (p.profile.MaxMessage-envelopeBytes)/2)
	have, need, err := negentropy.NewSet(items).Reconcile(ctx, frameLimit, maxReconciled, session.Exchange)
	if session.Close(); err != nil {
		return r, unlisted
	}
	r.Events, r.err = p.fetchByIDs(ctx, need, p.profile.MaxIDs())
	unlisted = nostr.ByIDs(have...)
	r.Events = append(
		slices.DeleteFunc(slices.Clone(known), unlisted.Match),
		slices.DeleteFunc(r.Events, func(e *nostr.Event) bool { return !Matches(&f, e) })...)
	return r, unlisted
}

// revalidateAndRead proves the range of cached by NIP-77 if it can, and pages through the rest of f.
func (p *pager) revalidateAndRead(ctx context.Context, f nostr.Filter, cached []*nostr.Event) error {
	if requested := getShape(&f); len(cached) >= minRevalidated && (!requested.hasLongList() || p.archive.confirmShape(ctx, requested) == nil) {
		// The limit keeps the archive from listing a range far larger than
		// expected. If the oldest cached event is listed, it truncated nothing.
		oldest, cachedRange := cached[len(cached)-1], f
		cachedRange.Since, cachedRange.Limit = oldest.CreatedAt, 2*len(cached)+minRevalidated
		switch r, unlisted := p.listMatches(ctx, cachedRange, cached); {
		case r.err != nil && !errors.Is(r.err, ErrUnproved):
			return r.err
		case r.err == nil && !unlisted.Match(oldest) && len(r.Events) < cachedRange.Limit:
			p.emit(r, true, cachedRange.Since)
			if f.Until, f.Limit = cachedRange.Since-1, f.Limit-len(r.Events); f.Limit <= 0 || f.Impossible() {
				return nil
			}
		}
	}
	err := p.readByTime(ctx, f)
	if tooLong, ok := errors.AsType[listTooLongError](err); ok {
		return p.readBisected(ctx, f, tooLong)
	}
	return err
}
