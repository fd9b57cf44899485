package readthrough

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
)

var (
	// errUncacheable says that the archive answers, but that its answer cannot become
	// coverage, for example because the feed broke or overflowed the journal during the fetch.
	errUncacheable = errors.New("the archive's answer cannot be cached")
	errStalled     = errors.New("the archive does not answer")
)

// filterResult is the answer to one filter.
type filterResult struct {
	Events []*nostr.Event // newest first
	Hints  nostr.Hints
	// Failures says why archives gave no complete answer, such as their refusals.
	Failures map[*archive]error
	// Retry says that a prompt retry may return more. It is not set for an
	// archive that is down, whose recovery is announced.
	Retry bool
	// Forwarded says that part of the answer did not pass through the cache.
	Forwarded bool
}

// isRetryable reports whether a fetch that failed with err may succeed if it is repeated promptly.
func (a *archive) isRetryable(err error) bool {
	if isRefusal(err) {
		return !archiveclient.IsPermanent(err)
	}
	isPersistent := errors.Is(err, archiveclient.ErrUnproved) || errors.Is(err, errStalled) ||
		errors.Is(err, archiveclient.ErrTooLarge) || errors.Is(err, archiveclient.ErrResultTooLarge) || errors.Is(err, context.Canceled)
	// The read connection may break and recover while the feed stays up, which nothing announces.
	return !isPersistent && (a.Profile().Connected || a.Profile().Feed)
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[nostr.Refusal](err)
	return ok
}

// mergeResults joins answers to one filter as if one relay had given them.
func mergeResults(filter *nostr.Filter, parts ...filterResult) filterResult {
	if len(parts) == 1 {
		return parts[0]
	}
	merged := filterResult{Hints: nostr.Finish, Failures: map[*archive]error{}}
	for _, part := range parts {
		merged.Events = append(merged.Events, part.Events...)
		merged.Hints = merged.Hints.Join(part.Hints)
		maps.Copy(merged.Failures, part.Failures)
		merged.Retry = merged.Retry || part.Retry
		merged.Forwarded = merged.Forwarded || part.Forwarded
	}
	if filter.Extra == "" { // a search keeps the archives' ranking
		slices.SortFunc(merged.Events, nostr.NewestFirst)
	}
	current := map[nostr.Address]bool{}
	merged.Events = slices.DeleteFunc(nostr.Distinct(merged.Events), func(e *nostr.Event) bool {
		address, ok := e.Address()
		replaced := ok && current[address]
		if ok {
			current[address] = true
		}
		return replaced
	})
	if len(merged.Events) > filter.Limit {
		merged.Events, merged.Hints = merged.Events[:filter.Limit], merged.Hints.Join(nostr.More)
	}
	return merged
}
