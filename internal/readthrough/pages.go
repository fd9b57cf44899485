package readthrough

import (
	"context"
	"iter"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/nostr"
)

// pageSource is an archive's shared connection, or a client's dedicated one.
type pageSource interface {
	Pages(ctx context.Context, f nostr.Filter, cached []*nostr.Event) iter.Seq2[archiveclient.ResultPage, error]
}

// checkPage looks for counter-evidence in an element of Pages.
func (a *archive) checkPage(page *archiveclient.ResultPage) {
	a.checkAgainstCoverage(page.ProbeEvents)
	a.checkAgainstCoverage(page.Events)
}

// ingestPage commits a fetched page and evicts, within the intake budget. Its result is that of commitPage.
func (a *archive) ingestPage(page *archiveclient.ResultPage) bool {
	up, bytes := a.upstream, nostr.SumSizes(page.Events)
	_ = up.intake.Reserve(context.Background(), bytes) // no holder waits for the network
	defer up.intake.Release(bytes)
	defer up.evict()
	return a.commitPage(page, false)
}

// commitPage returns false if the cache is closed, or if the page's proof was not granted.
func (a *archive) commitPage(page *archiveclient.ResultPage, isFromPeer bool) bool {
	var proof *nostr.Filter
	if page.Proved {
		proof = new(page.Filter)
		proof.Since, proof.Limit = page.ProvedSince, nostr.NoLimit
	}
	return a.upstream.cache.Commit(a.index, coveredcache.Page{
		Events: page.Events, RequestedAt: page.RequestedAt, Proof: proof,
		IsFromPeer: isFromPeer, IsRestricted: !a.upstream.isKeyed && a.Profile().Gated,
	})
}

// fetchByIDs returns the events that the archive serves of ids, also with an error.
func (a *archive) fetchByIDs(ctx context.Context, ids []nostr.ID) (events []*nostr.Event, err error) {
	for fetched, pageErr := range a.Pages(ctx, nostr.ByIDs(ids...), nil) {
		a.checkPage(&fetched)
		events, err = append(events, fetched.Events...), pageErr
	}
	return events, err
}

// listRevalidatable returns the cached matches of f, if NIP-77 could revalidate them.
func (a *archive) listRevalidatable(f *nostr.Filter) []*nostr.Event {
	if !a.ShouldRevalidate(f) {
		return nil
	}
	return slices.Collect(a.upstream.store.Each(f, &cache.View{Archives: a.asSet()}))
}

// environment implements archiveclient.Environment.
type environment struct{ upstream *upstream }

func (e environment) Verify(events []*nostr.Event) []*nostr.Event {
	return e.upstream.verifyEvents(events)
}
func (e environment) IsObsolete(event *nostr.Event) bool { return e.upstream.store.IsObsolete(event) }
func (e environment) Now() int64                         { return e.upstream.cache.Now() }

// ReadEvents implements authproxy.Archive.
func (a *archive) ReadEvents(ctx context.Context, conn *archiveclient.Conn, filter *nostr.Filter) ([]*nostr.Event, error) {
	var result filterResult
	if conn == nil {
		result = a.upstream.resolve(ctx, filter, a.asSet(), nil)
	} else {
		result = a.collectUncached(ctx, conn, filter)
	}
	return result.Events, result.Failures[a]
}
