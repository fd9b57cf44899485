// Package standalone is the backend of a node without archives: its store is the archive.
package standalone

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/nostr"
)

// Backend implements backend.Backend.
type Backend struct {
	*backend.Env
	writes chan backend.Write

	commitMu sync.Mutex // orders each commit with its publication
	// publishedSeq is the last stored event that all subscriptions have been given.
	publishedSeq atomic.Uint64

	antiEntropy *peer.AntiEntropy
	compareSlot *budget.Budget // one full comparison at a time, since each takes a snapshot
	snapshot    snapshot
	overflow    overflow
}

// New starts a backend that is given at most maxWrites unreleased writes at a time.
func New(env *backend.Env, maxWrites int) *Backend {
	b := &Backend{
		Env: env, writes: make(chan backend.Write, maxWrites),
		antiEntropy: peer.NewAntiEntropy(env.NodeID, env.Store), compareSlot: budget.New(nil, 1),
	}
	b.publishedSeq.Store(env.Store.LastSeq())
	env.Workers.Go(b.runCommits)
	return b
}

// Reload has nothing to do, since the settings are read on each use.
func (b *Backend) Reload() {}

// Close has nothing to do, since all work runs in Env.Workers.
func (b *Backend) Close() {}

// GetUsedBytes implements budget.Cache.
func (b *Backend) GetUsedBytes() int64 { return b.Store.Stats().Bytes }

// ShrinkBudget frees nothing, since an archive never evicts.
func (b *Backend) ShrinkBudget(int64, float64) int64 { return 0 }

// CheckReady implements backend.Admin.
func (b *Backend) CheckReady() error { return nil }

// GetStatus implements backend.Admin.
func (b *Backend) GetStatus() backend.Status { return backend.Status{Role: "standalone"} }

// Describe implements backend.Admin.
func (b *Backend) Describe(bool) nostr.RelayInfo {
	membersOnly := b.Settings.Load().Rules.Members != nil
	return nostr.RelayInfo{
		Name: "perch", SupportedNIPs: nostr.NIPs{9, 42, 62, 98},
		Limitation: nostr.Limitation{AuthRequired: membersOnly, RestrictedWrites: membersOnly},
	}
}

// Explain implements backend.Admin.
func (b *Backend) Explain(*nostr.Filter, bool) (string, []backend.Coverage) {
	return "This node is its own archive, so its store has the whole answer.", nil
}

// Purge always fails.
func (b *Backend) Purge(*nostr.Filter) (int, error) {
	return 0, errors.New("a standalone node holds the only copy of its events, and cannot be purged")
}
