package archiveclient

import (
	"errors"

	"github.com/perch/perch/nostr"
)

var (
	// ErrUnavailable means that there is no connection, or that it ended before the answer.
	ErrUnavailable = errors.New("the archive is unavailable")
	// ErrTooLarge means that a request exceeds the archive's limit, which is Profile.MaxMessage.
	ErrTooLarge = errors.New("the request is too large for the archive")
	// ErrResultTooLarge means that the pages of one filter exceed the memory that they may use.
	ErrResultTooLarge = errors.New("the result exceeds the memory limit of one fetch")
	// ErrBusy means that the request was dropped because too many others are waiting or using memory.
	ErrBusy = errors.New("too many requests are waiting for the archive")
	// ErrSelf means that the archive is this node.
	ErrSelf = errors.New("the archive is this node itself")
	// ErrQueryFailed means that the archive sent a NOTICE for a page or count each time it was requested.
	// The error includes the text. A smaller filter may succeed.
	ErrQueryFailed = errors.New("the archive failed to run the query")
	// ErrUnproved means that the archive's replies do not show whether events are missing.
	ErrUnproved = errors.New("the archive's answer may lack events")
)

// IsPermanent reports whether err is a refusal that a retry will not change:
// one with any prefix except error: and rate-limited:.
func IsPermanent(err error) bool {
	refusal, ok := errors.AsType[nostr.Refusal](err)
	return ok && refusal.Prefix != nostr.PrefixError && refusal.Prefix != nostr.PrefixRateLimited
}

// IsAuthError reports whether the archive refused a request because of who sent it.
func IsAuthError(err error) bool {
	return refusedAs(err, nostr.PrefixAuthRequired) || refusedAs(err, nostr.PrefixRestricted)
}
