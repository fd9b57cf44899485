package edge

import (
	"slices"

	"github.com/perch/perch/nostr"
)

// isFailedLookup reports whether an EOSE would mislead a client that gets no hints.
// A lookup names its events, by id or by address. A client takes a missing one for
// absent, and may then overwrite it, as with a follow list.
func isFailedLookup(filters []nostr.Filter, answer Answer) bool {
	if answer.Complete() || slices.ContainsFunc(filters, isFeedFilter) {
		return false
	}
	return slices.ContainsFunc(filters, func(f nostr.Filter) bool {
		matchCount := 0
		for _, e := range answer.Events {
			if f.Match(e) {
				matchCount++
			}
		}
		return matchCount == 0 || (len(f.Authors) == 1 && matchCount < min(len(f.Kinds), f.Limit))
	})
}

// isFeedFilter reports whether the filter is anything but a lookup.
func isFeedFilter(f nostr.Filter) bool {
	hasNoAddress := func(k nostr.Kind) bool { return !k.Replaceable() && !k.Addressable() }
	return f.Limit == 0 || (f.IDs == nil && (f.Authors == nil || f.Kinds == nil || slices.ContainsFunc(f.Kinds, hasNoAddress)))
}
