package edge

import (
	"errors"
	"fmt"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/policy"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/nostr"
)

// Reload applies new settings without dropping clients, except those with a dedicated
// connection to archives that changed. With an error, the old settings stay. The data
// directory, the role and the cache size need a restart.
func (n *Node) Reload(cfg Config) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	cfg = cfg.withDefaults()
	n.lifecycleMu.Lock()
	defer n.lifecycleMu.Unlock()
	switch old := n.config.Load(); {
	case n.isClosed():
		return errors.New("the node is closed")
	case cfg.DataDir != old.DataDir:
		return fmt.Errorf("data: changing it to %q needs a restart", cfg.DataDir)
	case cfg.getRole() != old.getRole():
		return errors.New("archive: changing between an edge and a standalone node needs a restart, with another data directory")
	case cfg.CacheSize != old.CacheSize:
		return fmt.Errorf("cache-size: changing it to %d bytes needs a restart", cfg.CacheSize)
	}
	n.applyConfig(&cfg)
	n.backend.Reload()
	n.env.Store.SetRelayURLs(cfg.listRelayURLs())
	for _, s := range n.listSessions() {
		if err := s.client.CheckReload(); err != nil {
			for _, sub := range s.caller.Subscriptions.List() {
				sub.CloseWith(nostr.AsRefusal(err))
			}
		}
	}
	return nil
}

// applyConfig gives each component its settings.
func (n *Node) applyConfig(cfg *Config) {
	env, limits := n.env, &cfg.Limits
	settings := &backend.Settings{
		Rules: policy.Rules{
			Private: cfg.getPrivateKinds(), RelayURLs: cfg.listRelayURLs(), MaxEventBytes: limits.MaxMessage, MaxFuture: limits.MaxFuture,
			Now: env.Now, Refusals: env.Refusals,
		},
		CacheSize: cfg.CacheSize, DefaultLimit: limits.DefaultLimit, MaxLimit: limits.MaxLimit,
		ForwardClientIP: cfg.ForwardClientIP, HasPrivateKinds: cfg.PrivateKinds != nil,
		CacheIdentity: cfg.getCacheIdentity(), ArchiveKey: cfg.ArchiveKey,
		Timing: backend.Timing{MaxAge: cfg.MaxAge, ArchiveTimeout: cfg.ArchiveTimeout, FeedCheck: cfg.FeedCheck},
	}
	for _, a := range cfg.Archives {
		settings.Archives = append(settings.Archives, backend.Archive(a))
	}
	if cfg.Members != nil {
		settings.Rules.Members = map[nostr.PubKey]bool{}
	}
	for _, key := range cfg.Members {
		settings.Rules.Members[key] = true
	}
	n.config.Store(cfg)
	env.Settings.Store(settings)
	env.Hub.SetLimits(live.Limits{MaxSubscriptions: limits.MaxSubscriptions, MaxQueueBytes: limits.MaxLiveQueue})
	env.DedicatedConnections.SetLimit(int64(limits.MaxOwnConnections))
	n.syncItems.SetLimit(int64(limits.MaxSyncItems))
	n.quotas.SetLimits(quota.Limits{
		NoRateLimit: limits.NoRateLimit, MaxConnections: limits.MaxConnections, ConnectionsPerAddress: limits.ConnectionsPerAddress,
		MaxSyncs: limits.MaxSyncs, RequestsPerSecond: limits.RequestsPerSecond, WritesPerSecond: limits.WritesPerSecond,
	})
}
