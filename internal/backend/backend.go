// Package backend is the contract between a node and the source of its events:
// package readthrough on an edge, package standalone otherwise.
package backend

import (
	"context"
	"iter"
	"net/netip"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/policy"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/nostr"
)

// Backend is a source of events. It is safe for concurrent use.
type Backend interface {
	// Connect returns the backend's side of a new session.
	Connect(*Caller) Client
	// Publish stores or forwards verified writes. It does not block, or retain the slice.
	Publish([]Write)
	// Reload applies Env.Settings after they have changed.
	Reload()
	// Close stops the work that is not in Env.Workers.
	Close()

	Admin
	peer.Handler
	budget.Cache
}

// Client is a backend as one session uses it. Its errors are nostr.Refusals.
type Client interface {
	// Lookup appends the stored matches of one filter of the request, without network I/O.
	// Unless the hints include Incomplete, they are the whole answer.
	Lookup(dst []*nostr.Event, request Request, index int) ([]*nostr.Event, nostr.Hints)
	// Fetch answers a request for which a Lookup was incomplete. It ends with an error or a final part.
	Fetch(ctx context.Context, request Request) iter.Seq2[Part, error]
	// Count returns how many events match (NIP-45). An approximate count is a lower bound, or an archive's estimate.
	Count(ctx context.Context, filters []nostr.Filter) (count int64, approximate bool, err error)
	// OpenSync returns what to reconcile a filter with (NIP-77).
	OpenSync(ctx context.Context, filter nostr.Filter) (SyncSource, error)
	// Follow answers a FEED: it replays the events after cursor if it can, and calls Finish.
	Follow(sub *live.Subscription, cursor string) error
	// EstimateBytes returns the memory that the backend holds for the client.
	EstimateBytes() int
	Close()

	Access
}

// Access is a backend's decisions on what one client may do.
type Access interface {
	live.Access
	// Greet challenges a new client, if nothing works without AUTH.
	Greet()
	// Authenticate takes a valid AUTH event that does not answer the node's own challenge.
	Authenticate(ctx context.Context, e *nostr.Event) nostr.Verdict
	CheckRead(filters []nostr.Filter) error
	CheckWrite(e *nostr.Event) error
	// CheckReload returns an error if the client has lost all access by a reload.
	CheckReload() error
	// MayReadStore reports whether the client may currently read the node's store.
	MayReadStore() bool
	// IsPrivate reports whether the client's answers may differ from an anonymous client's.
	IsPrivate() bool
}

// Caller is the part of a session that backends use.
type Caller struct {
	Addr          netip.Addr
	Sink          live.Sink // nil for a single request
	Identity      policy.Identity
	Quota         quota.Account
	Subscriptions live.Client
}

// Request is the filters of a query, each with a limit.
type Request struct {
	Filters      []nostr.Filter
	Subscription *live.Subscription // nil unless live events are to follow
}

// Part is the start of an answer or, if IsFinal, all of it.
type Part struct {
	live.Answer
	IsFinal bool
}

// SyncSource has either Events, about Size of them, or a Remote session at an archive.
type SyncSource struct {
	Events iter.Seq[*nostr.Event]
	Size   int
	Remote interface {
		Exchange(ctx context.Context, message []byte) ([]byte, error)
		Close()
	}
}

// Write is an event whose signature is valid. The backend calls Answer and then Release, once each.
type Write struct {
	Event   *nostr.Event
	Client  Client
	Answer  func(nostr.Verdict)
	Release func() // the backend no longer holds the event for this write
}

// Admin is what operators see of a backend, and do to it.
type Admin interface {
	// CheckReady says why the node should get no new clients, or nil.
	CheckReady() error
	GetStatus() Status
	// Describe returns the backend's part of the NIP-11 document. With hasHTTPProxy, other HTTP paths reach the archive.
	Describe(hasHTTPProxy bool) nostr.RelayInfo
	// Explain says why an anonymous lookup of the filter was a hit or not.
	Explain(filter *nostr.Filter, isHit bool) (reason string, coverage []Coverage)
	// Purge drops the matching events from a cache, and returns their number.
	Purge(filter *nostr.Filter) (int, error)
}

// Status is a backend's state.
type Status struct {
	Role        string // "edge" or "standalone"
	CoverKeys   int
	CoverBytes  int64
	ShrunkBytes int64           // see budget.Cache
	Archives    []ArchiveStatus // in the order that they were configured
}

// ArchiveStatus is one archive's state.
type ArchiveStatus struct {
	Name    string // its URL, without credentials
	Mark    cache.ArchiveSet
	FeedUp  bool // its feed keeps the cache current
	Profile archiveclient.Profile
}

// Coverage says how far one archive's coverage reaches for a filter.
type Coverage struct {
	Archive   string `json:"archive"`
	FeedUp    bool   `json:"feed_up"`
	Dimension string `json:"dimension"` // what the filter is split along
	Keys      int    `json:"keys"`
	Uncovered int    `json:"uncovered"` // keys that a query would fetch
	Need      int64  `json:"need"`      // the oldest second that the answer depends on
}
