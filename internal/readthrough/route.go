package readthrough

import (
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

// route says where an edge gets one filter's answer for one client.
type route struct {
	// shared lists the archives that answer through the cache.
	shared cache.ArchiveSet
	// archive, if not nil, answers dedicated on the client's dedicated connection, as if the
	// client had dialled there.
	archive   *archive
	dedicated nostr.Filter
	// privateOnly says that the filter names only private kinds.
	privateOnly bool
}

// isSupplement reports whether the dedicated connection only adds to what the cache
// has from the same archive, so that its refusal takes nothing away.
func (r *route) isSupplement() bool { return r.shared&r.archive.asSet() != 0 }

// dedicateAll moves all of the archive's part of f to the dedicated connection.
func (r *route) dedicateAll(a *archive, f *nostr.Filter) {
	r.shared, r.archive, r.dedicated = r.shared&^a.asSet(), a, *f
}

func (c *client) selectRoute(up *upstream, f *nostr.Filter) route {
	settings := c.backend.Settings.Load()
	r := route{shared: AllArchives(len(up.preferred))}
	a := c.getAuthArchive(up)
	if a == nil || f.Impossible() {
		return r
	}
	profile := a.Profile()
	allPrivate := settings.Rules.Private.All || (profile.Groups && !settings.HasPrivateKinds) // NIP-29 hides events by group, not by kind
	signedIn := c.isSignedIn()
	// The archive may hide any kind that it has not served in public. Once it has accepted an anonymous
	// request for the kind, it can hide it only silently, from all but its author and recipients.
	var hiddenKinds []nostr.Kind
	r.privateOnly = len(f.Kinds) > 0
	for _, kind := range f.Kinds {
		isPrivate := a.IsPrivateKind(kind)
		mayBeHidden := signedIn && !a.IsPublicKind(kind) && (!a.WasAccepted(kind) || mentionsKeys(f, c.Identity.Keys()))
		if r.privateOnly = r.privateOnly && isPrivate; isPrivate || mayBeHidden {
			hiddenKinds = append(hiddenKinds, kind)
		}
	}
	switch {
	case !c.mayReadCache(up) || (profile.Gated && !up.isKeyed) || allPrivate || r.privateOnly:
		r.dedicateAll(a, f)
	case signedIn && (f.IDs != nil || f.Extra != "" || f.Kinds == nil):
		r.archive, r.dedicated = a, *f
	case len(hiddenKinds) > 0 && c.Sink != nil: // an anonymous client is challenged there
		r.archive, r.dedicated = a, *f
		r.dedicated.Kinds = hiddenKinds
	}
	return r
}

// mentionsKeys reports whether the filter names one of the keys as an author or a recipient.
func mentionsKeys(f *nostr.Filter, keys []nostr.PubKey) bool {
	return slices.ContainsFunc(keys, func(key nostr.PubKey) bool {
		return slices.Contains(f.Authors, key) || slices.ContainsFunc(f.Tags, func(tag nostr.TagValues) bool {
			return tag.Name == "p" && slices.Contains(tag.Values, key.String())
		})
	})
}

// isCacheSufficient reports whether the cache is all that this client's answer to f
// and its live events depend on, given that foundCount events were found there.
func (c *client) isCacheSufficient(up *upstream, f *nostr.Filter, foundCount int) bool {
	if f.IDs != nil && foundCount == len(f.IDs) {
		return true
	}
	if f.Limit == 0 && !f.Impossible() && !up.holdsForAll(func(a *archive) bool { return a.wasTried() && !a.needsListener(f) }) {
		return false // its live events may need a dedicated connection
	}
	return c.selectRoute(up, f).archive == nil
}

// needsListener reports whether the filter's live events must come on a dedicated connection: the
// archive gives no feed, or only it can tell what matches.
func (a *archive) needsListener(f *nostr.Filter) bool {
	return a.isFeedless() || archiveclient.HasEmptyD(f)
}

func (r *route) listArchivesToListenAt(up *upstream, f *nostr.Filter) []*archive {
	return slices.DeleteFunc(slices.Clone(up.preferred), func(a *archive) bool { return r.shared&a.asSet() == 0 || !a.needsListener(f) })
}
