package mockrelay

import (
	"slices"
	"time"

	"github.com/perch/perch/nostr"
)

// FeedMode is what the relay does with live subscriptions.
type FeedMode int

const (
	// FeedLive sends new events to every subscription that they match.
	FeedLive FeedMode = iota
	// FeedRefused closes a request for the feed as blocked. Other subscriptions stay live.
	FeedRefused
	// FeedDead accepts every subscription, and sends nothing after its EOSE.
	FeedDead
)

// Options are a relay's quirks. The zero value is a conforming relay with no limits.
type Options struct {
	// Info is the NIP-11 document, to which the supported NIPs are added. Its limits are
	// only stated: the options below enforce, and state nothing. NoInfo answers 404.
	Info   nostr.RelayInfo
	NoInfo bool

	// PageCap silently lowers every limit.
	PageCap int
	// OldestFirstWithoutLimit answers a filter that has no limit in ascending order,
	// with at most DefaultLimit events if that is set.
	OldestFirstWithoutLimit bool
	DefaultLimit            int
	// Hidden events are never sent, but use up the limit. It must not call the relay.
	Hidden func(*nostr.Event) bool
	// TiesByArrival puts the latest arrival first within a second, rather than the lowest id.
	TiesByArrival bool
	// Hints adds finish or more to EOSE (NIP-67).
	Hints bool
	// Sync answers NIP-77. Without it, as with NoCount, the message gets a NOTICE.
	Sync    bool
	NoCount bool
	// CountAppliesLimit caps the COUNT of each filter at its limit.
	CountAppliesLimit bool
	// ReplyDelay holds back the answer to each REQ, COUNT, NEG message and write.
	ReplyDelay time.Duration
	// HoldVerdicts, if not nil, holds back the answer to each write until it is closed.
	HoldVerdicts <-chan struct{}
	// Refuse, if it returns a reason, closes a REQ with it.
	Refuse func(Request) string
	// RefuseByNotice, if it returns a text, answers a REQ with that NOTICE alone: no EOSE, no CLOSED.
	RefuseByNotice func(Request) string

	// FailQuery simulates a store error. If it returns a text, the request gets a NOTICE with
	// that text and then a plain EOSE, or a COUNT of 0. The subscription stays open. It is not
	// called for a REQ whose limits are all 0, which runs no query.
	FailQuery func(Request) string
	// MaxAuthors, MaxKinds, MaxTagValues and MaxIDs bound the lists of one filter. A filter with
	// a longer list fails as with FailQuery, or without the NOTICE if FailSilently is set.
	// The other filters of the request are answered.
	MaxAuthors, MaxKinds, MaxTagValues, MaxIDs int
	FailSilently                               bool
	// MaxFilters closes a request with more filters.
	MaxFilters int
	// RefuseUnknownFields closes a request with an unknown filter field, which the reason
	// echoes, or with a value that strfry cannot index, such as a #p that is not 64 hex digits.
	RefuseUnknownFields bool
	// LimitScrapers answers a REQ with a bare EOSE and no subscription if one of its
	// filters has no ids and fewer than two of authors, kinds and tags.
	LimitScrapers bool
	// NoEOSEForZeroLimit sends no EOSE if every filter has limit 0. The subscription is live.
	NoEOSEForZeroLimit bool
	// MissingDIsEmpty matches a replaceable or addressable event as if it also had the tag ["d",""].
	MissingDIsEmpty bool
	// SubstringTagMatch makes stored queries and COUNT ignore tag names, and match a value
	// anywhere in the JSON of the tags. The surplus events are sent, and use up the limit.
	SubstringTagMatch bool

	Feed      FeedMode
	FeedDelay time.Duration
	// FeedSkipsAfterDrop reuses the sequence numbers of the newest events after Drop removes
	// them, so subscriptions that were open skip as many new events.
	FeedSkipsAfterDrop bool
	// Resumable offers perch's FEED.
	Resumable bool

	// IgnoreDeletions stores a deletion like any other event, and does not act on it.
	IgnoreDeletions bool
	// IgnoreAddressDeletions acts on the e tags of a deletion only.
	IgnoreAddressDeletions bool
	// SoftDelete keeps deleted events as rows that are never sent or counted, but use up the limit.
	SoftDelete bool
	// DiscardDeletions applies a deletion, and neither stores nor broadcasts it.
	DiscardDeletions bool
	// ReplaceableKinds are replaceable in addition to those of NIP-01.
	ReplaceableKinds []nostr.Kind
	// KeepEphemeral stores and serves ephemeral events.
	KeepEphemeral bool
	// NoOKForEphemeral sends no OK for an ephemeral event that it accepts.
	NoOKForEphemeral bool
	// IndexDelay is the time between the broadcast of an event and its appearance in query results.
	IndexDelay time.Duration
	// RefuseWrites, if not empty, is the reason with which every write is refused.
	RefuseWrites string

	// Members, if not nil, are the only ones who may read or write, after AUTH.
	// Each connection is challenged as it opens.
	Members []nostr.PubKey
	// PrivateKinds show only to an authenticated author or p recipient. For others they use
	// up the limit, and an anonymous request for nothing else is challenged and closed.
	PrivateKinds nostr.KindSet
	// ZeroLimitSkipsPolicy exempts a REQ whose limits are all 0 from Members and PrivateKinds.
	ZeroLimitSkipsPolicy bool
	// CountsHidden includes Hidden events and PrivateKinds in COUNT and NIP-77 results.
	CountsHidden bool
	// RefusePrivateCounts closes an anonymous COUNT that lists any of PrivateKinds, even beside public kinds.
	RefusePrivateCounts bool
	// ChallengeOnConnect sends AUTH as each connection opens, even without Members.
	ChallengeOnConnect bool
	// AuthURLs are accepted in AUTH besides the relay's own URL.
	AuthURLs []string

	// MaxFrame resets, without a close frame, a connection that sends a longer message.
	MaxFrame int
	// MaxSubscriptions answers one too many with an empty EOSE and then a NOTICE, never CLOSED.
	// If Wording.TooManySubscriptions is set, that NOTICE is the only answer.
	MaxSubscriptions int
	// MaxPendingBytes resets a connection that has more bytes queued for sending.
	MaxPendingBytes int
	// LoseEarlyMessages discards the messages received within that time after the handshake.
	LoseEarlyMessages time.Duration
	// MaxMessages is the number of messages accepted in each MessageWindow (default: one minute)
	// from all connections together. Each further message gets only a NOTICE with no prefix.
	MaxMessages   int
	MessageWindow time.Duration
	// RateLimitPerVerb applies MaxMessages to each verb separately, and refuses a REQ or
	// COUNT with CLOSED rate-limited: and a fourth element, the backoff in milliseconds.
	RateLimitPerVerb bool

	Wording Wording
}

// Wording replaces the texts of some replies. An empty field keeps the default.
type Wording struct {
	// AuthRequired is the CLOSED reason for an anonymous request for PrivateKinds.
	AuthRequired string
	// UnknownVerb and TooManySubscriptions are NOTICE texts.
	UnknownVerb, TooManySubscriptions string
	// These are the messages of the OK for an event that is already stored, superseded or deleted.
	Duplicate, Replaced, Deleted string
}

func (o *Options) info() nostr.RelayInfo {
	info := o.Info
	info.SupportedNIPs = append(nostr.NIPs{1, 11, 40}, info.SupportedNIPs...)
	for _, nip := range []struct {
		number    int
		supported bool
	}{
		{9, !o.IgnoreDeletions}, {42, o.Members != nil || !o.PrivateKinds.Empty()},
		{45, !o.NoCount}, {67, o.Hints}, {77, o.Sync},
	} {
		if nip.supported {
			info.SupportedNIPs = append(info.SupportedNIPs, nip.number)
		}
	}
	slices.Sort(info.SupportedNIPs)
	info.SupportedNIPs = slices.Compact(info.SupportedNIPs)
	info.Perch.Feed = info.Perch.Feed || o.Resumable
	return info
}

// shows reports whether a reader with those keys may see the event.
func (o *Options) shows(e *nostr.Event, keys []nostr.PubKey) bool {
	return (o.Hidden == nil || !o.Hidden(e)) && (!o.PrivateKinds.Has(e.Kind) || e.Involves(keys))
}
