// Package readthrough is an edge's backend. It fetches what a query lacks, forwards
// writes, applies the archives' feeds and what peers share, and checks the evidence
// for coverage. The cached state itself is in package coveredcache.
package readthrough

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/internal/authproxy"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// upstream is one set of archives, and the cache that is filled from them. It is safe for concurrent use.
//
// An archive's trust.mu is taken before the backend's announceMu. The other locks are never nested.
// The cache may be called under any of them, and a hit takes none of them.
type upstream struct {
	backend   *Backend
	settings  *backend.Settings // as they were when it started
	isKeyed   bool              // the cache is filled under a key, and is for members only
	proxies   *authproxy.Pool
	cache     *coveredcache.Cache
	store     *cache.Store // for reads only
	archives  []*archive   // in the order of their URLs, which is the same on every node
	preferred []*archive   // in the order that they were configured
	workers   *wait.Group  // its context ends with Close

	fetchBudget  *budget.Budget // pages that fetches retain for their queries
	intake       *budget.Budget // pages that are being verified or committed
	evictedBytes atomic.Int64
	unpinned     wait.Signal
	auditSample  atomic.Pointer[nostr.Filter] // a recent hit; nil until there is one
	echoes       echoWaiters

	flightsMu   sync.Mutex
	flightCount int
}

// archive is one archive, and the edge's state for it.
type archive struct {
	*archiveclient.Archive
	upstream       *upstream
	index          int
	trust          feedTrust
	confirmations  chan confirmation
	withheldBudget *budget.Budget // feed events that await confirmation
	timedOut       wait.Signal    // a query has timed out waiting for it
	wasConnected   atomic.Bool    // its profile rests on some contact with it
	stalled        atomic.Bool    // it is connected, but answers nothing in time
	relayUntil     atomic.Int64   // until when peers need its feed relayed

	flights map[coverage.Key][]*flight // guarded by upstream.flightsMu
}

func newUpstream(b *Backend, settings *backend.Settings) *upstream {
	up := &upstream{
		backend: b, settings: settings, isKeyed: settings.ArchiveKey != nil, store: b.Store,
		workers: wait.NewGroup(), unpinned: wait.NewSignal(),
	}
	up.fetchBudget, up.intake = budget.New(b.Memory.Root(), up.getFetchBytes()), budget.New(b.Memory.Root(), up.getFetchBytes()/2)
	up.echoes.signals = map[nostr.ID][]wait.Signal{}
	var proxied []authproxy.Archive
	for _, configured := range settings.Archives {
		a := up.newArchive(configured)
		up.preferred, proxied = append(up.preferred, a), append(proxied, a)
	}
	up.proxies = authproxy.NewPool(b.Env, proxied, up.isKeyed)
	up.archives = slices.SortedFunc(slices.Values(up.preferred), func(a, b *archive) int { return strings.Compare(a.URL(), b.URL()) })
	cacheConfig := coveredcache.Config{
		Store: b.Store, MaxBytes: settings.CacheSize, MaxAge: settings.MaxAge, FetchTimeout: settings.GetFetchTimeout(), Now: b.Now, Epoch: b.Started,
	}
	if up.isKeyed {
		cacheConfig.Hidden = settings.Rules.Private
	}
	for index, a := range up.archives {
		a.index, cacheConfig.Kinds = index, append(cacheConfig.Kinds, a.Archive)
	}
	up.cache = coveredcache.New(cacheConfig)
	return up
}

func (up *upstream) newArchive(configured backend.Archive) *archive {
	b, settings := up.backend, up.settings
	return &archive{
		Archive: archiveclient.New(archiveclient.Config{
			URL: configured.URL, AuthURL: configured.AuthURL, Key: settings.ArchiveKey, Timeout: settings.ArchiveTimeout,
			MaxMessage: settings.Rules.MaxEventBytes, PrivateKinds: settings.Rules.Private, ObservationTTL: settings.MaxAge,
			// Each has its own read budget, so that one which stalls in mid-page blocks no other.
			PageBytes: up.getFetchBytes(), ReadBytes: max(4*up.getFetchBytes()/int64(max(len(settings.Archives), 2)), 4<<20),
			Memory: b.Memory, Intake: up.intake, Environment: environment{up}, NodeID: b.NodeID, Log: b.Log, Metrics: b.archiveMetrics,
		}),
		upstream:      up,
		trust:         feedTrust{hasSuspects: wait.NewSignal(), delivered: newRecentIDs[struct{}](), maxLag: min(defaultFeedLag, settings.FeedCheck/6)},
		confirmations: make(chan confirmation, maxConfirmations), withheldBudget: budget.New(b.Memory.Root(), up.getFetchBytes()),
		timedOut: wait.NewSignal(), flights: map[coverage.Key][]*flight{},
	}
}

// start connects to the archives.
func (up *upstream) start() {
	up.evict() // the size limit may have been lowered since the cache was saved
	up.workers.Go(up.runEvictions)
	up.workers.Go(up.runAudits)
	for _, a := range up.archives {
		a.loadRestrictedKinds()
		up.workers.Go(func() { a.Run(up.workers.Context, feed{a}) })
		up.workers.Go(a.runConfirmations)
		up.workers.Go(a.runFeedChecks)
		up.workers.Go(a.runSuspectChecks)
		up.workers.Go(a.dropRestrictedKinds)
		up.workers.Go(a.runHealthChecks)
	}
}

// Close stops all work. From then on the upstream does not write to the store, which may pass to another.
func (up *upstream) Close() {
	up.flightsMu.Lock() // so that no flight starts afterwards
	up.cache.Close()
	up.flightsMu.Unlock()
	up.workers.Stop()
	up.workers.Wait()
	for _, a := range up.archives {
		a.withheldBudget.Release(a.withheldBudget.Used())
	}
}

// newFetchContext returns the context of a fetch that no client waits for.
func (up *upstream) newFetchContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(up.workers.Context, up.settings.GetFetchTimeout())
}

// AllArchives returns the set of all n archives.
func AllArchives(n int) cache.ArchiveSet { return cache.ArchiveSet(uint64(1)<<n - 1) }

// asSet returns the set of this archive alone.
func (a *archive) asSet() cache.ArchiveSet { return 1 << a.index }

// FeedUp reports whether the archive's feed keeps the cache current.
func (a *archive) FeedUp() bool { return a.upstream.cache.GetFeedState(a.index).IsUp }

// isReachable reports whether the archive is connected and answers.
func (a *archive) isReachable() bool { return a.Profile().Connected && !a.stalled.Load() }

// isFeedless reports whether the archive answers, but has no feed to come back.
func (a *archive) isFeedless() bool {
	profile := a.Profile()
	return profile.Connected && !a.FeedUp() && (profile.NoFeed || a.trust.isDistrusted())
}

// isPrivateToKey reports whether the archive served the event to the edge's key
// alone, so that neither clients nor peers may have it.
func (up *upstream) isPrivateToKey(e *nostr.Event) bool {
	return up.isKeyed && up.settings.Rules.Private.Has(e.Kind)
}

func listIDs(events []*nostr.Event) []nostr.ID {
	ids := make([]nostr.ID, len(events))
	for i, e := range events {
		ids[i] = e.ID
	}
	return ids
}

// verifyEvents drops the events whose signature is invalid. It substitutes the
// cached copy where there is one, so that no event is verified twice.
func (up *upstream) verifyEvents(events []*nostr.Event) []*nostr.Event {
	kept := make([]*nostr.Event, len(events))
	var unknown []*nostr.Event
	for i, e := range events {
		if entry, ok := up.store.Get(e.ID); ok {
			kept[i] = entry.Event
		} else {
			unknown = append(unknown, e)
		}
	}
	valid := up.backend.Verifier.Batch(unknown)
	for i, e := range events {
		if kept[i] != nil {
			continue
		}
		if valid[0] {
			kept[i] = e
		} else {
			up.backend.metrics.dropped.WithLabelValues("bad_signature").Inc()
		}
		valid = valid[1:]
	}
	return slices.DeleteFunc(kept, func(e *nostr.Event) bool { return e == nil })
}

// holdsForAll reports whether the condition holds for every archive.
func (up *upstream) holdsForAll(condition func(*archive) bool) bool {
	return !slices.ContainsFunc(up.preferred, func(a *archive) bool { return !condition(a) })
}

// wasTried reports whether the first attempt to connect has ended. Until then it is not known whether the archive uses AUTH.
func (a *archive) wasTried() bool {
	select {
	case <-a.Ready():
		return true
	default:
		return false
	}
}

// waitForProfiles waits, just after the start, until each archive has been tried. It leaves half of
// the timeout for the request itself, so that one silent archive does not delay the others' answers.
func (up *upstream) waitForProfiles(ctx context.Context) {
	if up.holdsForAll((*archive).wasTried) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, up.settings.ArchiveTimeout/2)
	defer cancel()
	for _, a := range up.preferred {
		select {
		case <-a.Ready():
		case <-ctx.Done():
		}
	}
}
