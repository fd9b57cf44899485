package edge

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/nostr"
)

// Status is what an operator sees of a node.
type Status struct {
	backend.Status
	PublicURL   string
	Version     string
	Started     time.Time
	Connections int
	Store       cache.Stats
}

// ArchiveStatus is one archive's state.
type ArchiveStatus = backend.ArchiveStatus

// Status reports the node's state.
func (n *Node) Status() Status {
	cfg := n.config.Load()
	return Status{n.backend.GetStatus(), cfg.PublicURL, cfg.Version, n.env.Started, n.countSessions(), n.env.Store.Stats()}
}

// Explanation says why an anonymous query would hit or miss.
type Explanation struct {
	Hit      bool               `json:"hit"`
	Held     int                `json:"held"` // events in the store's answer
	Reason   string             `json:"reason"`
	Coverage []backend.Coverage `json:"coverage,omitempty"`
}

// Explain says what the node would do for the filter now, without asking an archive.
func (n *Node) Explain(filter *nostr.Filter) Explanation {
	request := backend.Request{Filters: applyLimits([]nostr.Filter{*filter}, n.Limits())}
	answer := lookup(context.Background(), n.backend.Connect(new(backend.Caller)), nil, request)
	reason, coverage := n.backend.Explain(&request.Filters[0], answer.Complete())
	return Explanation{answer.Complete(), len(answer.Events), reason, coverage}
}

// Purge says what to drop from the caches: one of these.
type Purge struct {
	IDs        []nostr.ID     `json:"ids,omitempty"`
	Authors    []nostr.PubKey `json:"authors,omitempty"`
	Everything bool           `json:"everything,omitempty"`
}

// Purge drops events from the cache of this edge and of its peers, so that the next
// query asks the archives. It returns how many events this edge dropped.
func (n *Node) Purge(p Purge) (int, error) {
	f := nostr.All()
	switch ids, authors := len(p.IDs) > 0, len(p.Authors) > 0; {
	case ids && !authors && !p.Everything:
		f.IDs = p.IDs
	case authors && !ids && !p.Everything:
		f.Authors = p.Authors
	case ids || authors || !p.Everything:
		return 0, errors.New("a purge names exactly one of ids, authors and everything")
	}
	f.Normalize()
	return n.backend.Purge(&f)
}

// Catalog is the finder's view of a node's store: its key-value state, and its events except for private kinds.
type Catalog struct {
	catalogStore
	env *backend.Env
}

type catalogStore interface {
	ID() string
	LastSeq() uint64
	State(key string) (string, bool)
	SetState(key, value string) error
	DeleteState(key string) error
	StateKeys(prefix string) []string
}

// Catalog returns the node's catalog.
func (n *Node) Catalog() Catalog { return Catalog{n.env.Store, n.env} }

// Scan appends up to limit entries that follow afterSeq. An event of a private kind has only its id, for cursors.
func (c Catalog) Scan(dst []cache.Entry, afterSeq uint64, limit int) []cache.Entry {
	entries, private := c.env.Store.Scan(dst, afterSeq, limit), c.env.Settings.Load().Rules.Private.Kinds
	for i := len(dst); i < len(entries); i++ {
		if e := entries[i].Event; slices.Contains(private, e.Kind) {
			entries[i].Event = nostr.Draft{Kind: e.Kind}.Unsigned(nostr.PubKey{})
			entries[i].Event.ID = e.ID
		}
	}
	return entries
}
