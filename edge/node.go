// Package edge is a perch node: the sessions of its clients, with one code path for
// all transports, over a backend that Start selects.
//
// With archives the node is an edge, which answers from a cache that it fills from
// them. With none it is standalone, and its store is the archive.
package edge

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/internal/readthrough"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/standalone"
	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// All open filters may take a quarter of the cache size, and at least minFilterBytes.
const minFilterBytes = 32 << 20

// Node is a running node. It is safe for concurrent use.
type Node struct {
	env       *backend.Env
	backend   backend.Backend
	config    atomic.Pointer[Config]
	quotas    *quota.Table
	writes    *writePipeline
	syncItems budget.Budget // events in all open reconciliations
	metrics   *metrics
	buffers   sync.Pool // of *[]*nostr.Event, for answers

	lifecycleMu sync.Mutex // one Reload or Close at a time
	isDraining  atomic.Bool

	mu       sync.Mutex
	sessions map[*Session]struct{}
}

// Start opens the store and connects to the archives, without waiting for them.
func Start(cfg Config) (*Node, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	env := &backend.Env{
		NodeID: rand.Text(), Started: cfg.Now(), Now: cfg.Now, Log: cfg.Log,
		Verifier: verify.New(), Refusals: refusal.NewRecorder(cfg.Metrics), Workers: wait.NewGroup(),
	}
	env.Memory = budget.NewMonitor(budget.Config{ReadMemory: cfg.Memory, ReadSocketMemory: cfg.SocketMemory, Now: cfg.Now, Log: cfg.Log, Refusals: env.Refusals})
	env.Hub = live.NewHub(env.Memory, max(cfg.CacheSize/4, minFilterBytes), env.Refusals, env.Workers, cfg.Metrics)
	var err error
	env.Store, err = cache.Open(cache.Config{
		Dir: cfg.DataDir, Role: cfg.getRole(), Identity: cfg.getCacheIdentity(), Archives: readthrough.AllArchives(len(cfg.Archives)),
		Budget: cfg.CacheSize, LoadLimit: env.Memory.GetShortThreshold(cfg.CacheSize),
		RelayURLs: cfg.listRelayURLs(), Now: cfg.Now, Log: cfg.Log, Metrics: cfg.Metrics,
	})
	if err != nil {
		return nil, fmt.Errorf("opening the store: %w", err)
	}
	n := &Node{
		env: env, quotas: quota.NewTable(cfg.Now, env.Refusals), writes: newWritePipeline(env.Memory.Root(), cfg.CacheSize),
		buffers: sync.Pool{New: func() any { return new([]*nostr.Event) }}, sessions: map[*Session]struct{}{},
	}
	n.applyConfig(&cfg)

	// Every node has every metric, so that one set of alert rules serves both roles.
	cacheMetrics, archiveMetrics := readthrough.NewMetrics(cfg.Metrics), archiveclient.NewMetrics(cfg.Metrics)
	if cfg.getRole() == cache.RoleCache {
		n.backend = readthrough.NewBackend(env, cacheMetrics, archiveMetrics)
	} else {
		n.backend = standalone.New(env, cap(n.writes.unverified))
	}
	n.metrics = newMetrics(cfg.Metrics, n)
	n.startVerifiers()
	env.Workers.Go(n.runCleanup)
	env.Workers.Go(func() { env.Memory.Run(env.Workers.Context, n.backend) })
	return n, nil
}

// Close ends every session, finishes the writes in progress, and closes the store.
func (n *Node) Close() error {
	n.lifecycleMu.Lock()
	defer n.lifecycleMu.Unlock()
	if n.isClosed() {
		return nil
	}
	n.Drain()
	n.writes.close()
	n.env.Workers.Stop()
	for _, s := range n.listSessions() {
		if s.caller.Sink != nil {
			s.caller.Sink.Disconnect(backend.ErrShuttingDown.Detail)
		}
		s.Close()
	}
	n.backend.Close()
	n.env.Workers.Wait()
	return n.env.Store.Close()
}

func (n *Node) isClosed() bool { return n.env.Workers.Context.Err() != nil }

func (n *Node) listSessions() []*Session {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Keys(n.sessions))
}

func (n *Node) countSessions() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.sessions)
}

// runCleanup releases what idle clients have left behind.
func (n *Node) runCleanup() {
	for wait.For(n.env.Workers.Context, syncIdleTimeout/4) {
		n.quotas.RemoveIdle()
		if now := n.env.Now(); n.quotas.CountSyncs() > 0 {
			for _, s := range n.listSessions() {
				s.closeSyncs(func(_ string, r *reconciliation) bool { return now.Sub(r.lastUsed) > syncIdleTimeout })
			}
		}
	}
}

// Drain makes Ready fail, so that a load balancer moves clients away.
func (n *Node) Drain() { n.isDraining.Store(true) }

// Ready says why the node should get no new clients, or nil.
func (n *Node) Ready() error {
	if n.isDraining.Load() {
		return errors.New(backend.ErrShuttingDown.Detail)
	}
	return n.backend.CheckReady()
}

// Limits returns the limits in force, which the caller must not change.
func (n *Node) Limits() *Limits { return &n.config.Load().Limits }

// PublicURL returns the address that clients dial.
func (n *Node) PublicURL() string { return n.config.Load().PublicURL }

// AlwaysSendsHints returns the current value of Config.AlwaysSendHints.
func (n *Node) AlwaysSendsHints() bool { return n.config.Load().AlwaysSendHints }

// Memory returns the node's memory monitor and budget, for transports.
func (n *Node) Memory() *budget.Monitor { return n.env.Memory }

// RecordRefusal counts a transport's refusal or drop.
func (n *Node) RecordRefusal(reason refusal.Reason) { n.env.Refusals.Record(reason) }

// Replica returns the node as a gossip.Replica.
func (n *Node) Replica() peer.Replica {
	return peer.Replica{Handler: n.backend, Log: n.env.Log, Refusals: n.env.Refusals}
}

// SetPeers says where to send what the node learns first-hand.
func (n *Node) SetPeers(cluster peer.Cluster) { n.env.Peers.SetCluster(cluster) }
