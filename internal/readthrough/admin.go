package readthrough

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/nostr"
)

// CheckReady passes once any archive has been tried. Without its archives an edge still serves its cache.
func (b *Backend) CheckReady() error {
	if !slices.ContainsFunc(b.upstream.Load().preferred, (*archive).wasTried) {
		return errors.New("the node is connecting to its archives")
	}
	return nil
}

// GetStatus implements backend.Admin.
func (b *Backend) GetStatus() backend.Status {
	up := b.upstream.Load()
	status := backend.Status{Role: "edge", ShrunkBytes: up.cache.GetShrunkBytes()}
	status.CoverKeys, status.CoverBytes = up.cache.GetCoverageSize()
	for _, a := range up.preferred {
		status.Archives = append(status.Archives, backend.ArchiveStatus{Name: a.Name(), Mark: a.asSet(), FeedUp: a.FeedUp(), Profile: a.Profile()})
	}
	return status
}

// Describe returns the first archive's identity and terms, with the message limit and the NIPs that hold from end to end.
func (b *Backend) Describe(hasHTTPProxy bool) nostr.RelayInfo {
	up := b.upstream.Load()
	info, maxMessage, archiveCounts := nostr.RelayInfo{Name: "perch"}, b.Settings.Load().Rules.MaxEventBytes, map[int]int{}
	for _, a := range slices.Backward(up.preferred) {
		if stated := a.Profile().Info; stated != nil {
			info, maxMessage = *stated, min(maxMessage, cmp.Or(max(stated.Limitation.MaxMessageLength, 0), maxMessage))
			for _, nip := range slices.Compact(slices.Sorted(slices.Values(stated.SupportedNIPs))) {
				archiveCounts[nip]++
			}
		}
	}
	info.SupportedNIPs, info.Perch, info.Limitation.MaxMessageLength = nil, nostr.PerchInfo{}, maxMessage
	// One archive is enough for groups and search. DNS identifiers, management, files and HTTP authentication need the proxy.
	needsOneArchive, needsHTTPProxy := nostr.NIPs{29, 50}, nostr.NIPs{5, 86, 96, 98}
	for nip, count := range archiveCounts {
		if (count == len(up.preferred) || needsOneArchive.Has(nip)) && (hasHTTPProxy || !needsHTTPProxy.Has(nip)) {
			info.SupportedNIPs = append(info.SupportedNIPs, nip)
		}
	}
	if a := up.proxies.SelectAuthArchive(); a != nil {
		info.SupportedNIPs, info.Perch.AuthURLs = append(info.SupportedNIPs, 42), []string{archiveclient.Redact(a.AuthURL())}
	}
	return info
}

// Explain implements backend.Admin.
func (b *Backend) Explain(f *nostr.Filter, isHit bool) (reason string, coverage []backend.Coverage) {
	up, anonymous := b.upstream.Load(), &client{Caller: new(backend.Caller), backend: b}
	coverage = up.describeCoverage(f)
	uncovered := slices.IndexFunc(coverage, func(c backend.Coverage) bool { return c.Uncovered > 0 })
	switch {
	case isHit:
		reason = "The cache holds every event that the archives hold for this filter, as far down as the answer reaches."
	case up.isKeyed:
		reason = "The archive is for members only. A non-member's query runs on a dedicated connection; a member's uses the coverage below."
	case anonymous.selectRoute(up, f).archive != nil:
		reason = "The answer depends on who asks, so it is read on a dedicated connection and never cached."
	case f.Extra != "":
		reason = "Only an archive can apply " + f.Extra + ", so the filter is forwarded and not cached."
	case up.cache.IsUncacheable(new(newQuery(f, up.archives))):
		reason = "The archive may answer with events that are never cached, such as ephemeral ones, so the filter is forwarded."
	case uncovered < 0:
		reason = "The coverage changed during the lookup. Try again."
	case !coverage[uncovered].FeedUp:
		reason = coverage[uncovered].Archive + " gives no feed now, so nothing cached from it is known to be current."
	default:
		c := coverage[uncovered]
		reason = fmt.Sprintf("%d of %d keys (%s) are not covered at %s: never fetched that far down, or since evicted or aged out.",
			c.Uncovered, c.Keys, c.Dimension, c.Archive)
	}
	return reason, coverage
}
