package readthrough

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Backend implements backend.Backend for an edge.
type Backend struct {
	*backend.Env
	metrics        *Metrics
	archiveMetrics *archiveclient.Metrics
	upstream       atomic.Pointer[upstream] // replaced by a reload

	// announceMu is held from storing new events to marking them, so that removeAnnounced sees both or neither.
	announceMu     sync.Mutex
	announced      recentIDs[uint64] // with the store's LastSeq at the time
	announcedCount atomic.Int64      // announced.addedCount, for readers without the lock

	gapGeneration atomic.Uint64 // incremented after each gap in a feed
	needsCatchUp  wait.Signal   // open subscriptions may have missed events
	replayLog     replayLog

	antiEntropy *peer.AntiEntropy
	purges      purgeLog
}

// NewBackend connects to the archives, without waiting for them.
func NewBackend(env *backend.Env, metrics *Metrics, archiveMetrics *archiveclient.Metrics) *Backend {
	b := &Backend{
		Env: env, metrics: metrics, archiveMetrics: archiveMetrics,
		announced: newRecentIDs[uint64](), needsCatchUp: wait.NewSignal(), antiEntropy: peer.NewAntiEntropy(env.NodeID, env.Store),
	}
	b.replayLog.init(env.Memory.Root())
	b.startUpstream()
	env.Workers.Go(b.runCatchUps)
	return b
}

// Reload reconnects if a setting of the archives has changed, and empties the cache if it is not valid for the new ones.
func (b *Backend) Reload() {
	up, settings := b.upstream.Load(), b.Settings.Load()
	old := up.settings
	if old.CacheIdentity == settings.CacheIdentity && slices.Equal(old.Archives, settings.Archives) &&
		old.Timing == settings.Timing && old.Rules.MaxEventBytes == settings.Rules.MaxEventBytes {
		return
	}
	b.purges.applyMu.Lock() // a closed cache would ignore a purge
	defer b.purges.applyMu.Unlock()
	up.Close()
	b.handleFeedDown()
	if old.CacheIdentity != settings.CacheIdentity {
		b.discardAnnounced()
		if err := b.Store.Reset(settings.CacheIdentity, AllArchives(len(settings.Archives)), settings.Rules.RelayURLs); err != nil {
			b.Log.Error("the data directory could not be emptied for the new archives; the cache runs in memory until that works", "error", err)
		}
	}
	b.startUpstream()
}

func (b *Backend) startUpstream() {
	up := newUpstream(b, b.Settings.Load())
	b.upstream.Store(up)
	up.start()
}

// Close disconnects from the archives.
func (b *Backend) Close() { b.upstream.Load().Close() }

// GetUsedBytes implements budget.Cache.
func (b *Backend) GetUsedBytes() int64 { return b.Store.Stats().Bytes }

// handleLostEvent closes the subscriptions that an undeliverable event matches.
func (b *Backend) handleLostEvent(e *nostr.Event) {
	b.invalidateCursors()
	b.Hub.CloseMatching(e, func() nostr.Refusal { return b.refuseMissedEvents(errFetchFailed) })
}

// handleFeedDown must run before coverage is cleared. The edges that follow this one must not trust theirs either.
func (b *Backend) handleFeedDown() {
	b.closeFeeds("this node's own feed broke")
	b.captureBaselines()
}

// handleArchiveReturn has every open subscription catch up. hadGap is true if live events may have been lost.
func (b *Backend) handleArchiveReturn(hadGap bool) {
	if hadGap {
		b.gapGeneration.Add(1)
		b.invalidateCursors()
	}
	b.needsCatchUp.Raise()
}

func (b *Backend) refuseMissedEvents(cause error) nostr.Refusal {
	return b.Refusals.Refuse(refusal.MissedTooMuch, nostr.PrefixError, "events may have been missed: %v; subscribe again", cause)
}
