// Package gossip joins nodes into a cluster and carries opaque entries from
// each to all the others.
//
// memberlist tracks membership. Data travels on the link, HTTP in mutual TLS
// on the same port; both are keyed from the cluster key. Each node numbers what
// it shares in a bounded log, and each peer reads that log as a stream of
// server-sent events and acknowledges its position. Entries are not relayed.
//
// A subscriber resumes from its own position after a disconnection, and from the
// one that the source stores after a restart. For each gap the source assigns a
// resync ID, which stays pending until the subscriber has run Replica.CatchUp. An
// entry is delivered twice only if its receiver crashed before acknowledging it.
//
// What a failed source delivered to only some peers spreads by anti-entropy: each
// node periodically runs Replica.Reconcile with every other.
package gossip

import (
	"fmt"
	"log"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
)

// Cluster is this node's part in a cluster. It is safe for concurrent use.
type Cluster struct {
	cfg        Config
	address    netip.AddrPort
	libraryLog *log.Logger
	metrics    *metrics

	feed       *feedLog
	registry   *registry
	port       *sharedPort
	memberlist *memberlist.Memberlist
	transport  *http.Transport

	catchUpSlot *budget.Budget
	forwarded   atomic.Pointer[http.Handler]
	workers     sync.WaitGroup
	shutdown    func() error
}

// Member is another node of the cluster, as this one sees it.
type Member struct {
	Name    string `json:"name"`
	Address string `json:"address"`
	// SameGroup is false until the member has accepted this node's group.
	SameGroup bool `json:"same_group"`
	// Connected says that the feeds in both directions are open.
	Connected bool `json:"connected"`
	// CatchingUp says that either side still has to catch up with the other.
	CatchingUp bool `json:"catching_up"`
	// Lag counts this node's entries that the member has not acknowledged.
	Lag uint64 `json:"lag"`
	// The bytes of feeds and catch-ups, without those of HTTP and TLS.
	BytesSent     int64 `json:"bytes_sent"`
	BytesReceived int64 `json:"bytes_received"`
}

// Start listens, and joins the other nodes in the background.
func Start(cfg Config) (*Cluster, error) {
	cfg.setDefaults()
	c := &Cluster{cfg: cfg, libraryLog: newLibraryLog(cfg.Log), feed: newFeedLog(&cfg), catchUpSlot: budget.New(nil, 1)}
	c.metrics = newMetrics(c)
	c.registry = &registry{cluster: c, subscriptions: wait.NewGroup(), peers: map[string]*peer{}}
	c.shutdown = sync.OnceValue(func() error {
		defer cfg.Metrics.Unregister(c.metrics)
		return c.leave()
	})
	if err := c.start(); err != nil {
		return nil, fmt.Errorf("cluster: %w", err)
	}
	return c, nil
}

func (c *Cluster) start() error {
	if err := c.cfg.validate(); err != nil {
		return err
	}
	membershipKey, tlsConfig, err := deriveSecrets(c.cfg.Key)
	if err != nil {
		return err
	}
	if c.port, err = c.listen(); err != nil {
		return fmt.Errorf("listen address %q: %w", c.cfg.Listen, err)
	}
	c.transport = &http.Transport{
		DialContext:         c.port.dial,
		TLSClientConfig:     tlsConfig,
		TLSHandshakeTimeout: c.cfg.Timing.Timeout,
		IdleConnTimeout:     3 * c.cfg.Timing.Timeout,
		MaxIdleConnsPerHost: 16,
		DisableCompression:  true,
	}
	if err := c.startMembership(membershipKey); err != nil {
		_ = c.port.Shutdown()
		return err
	}
	c.workers.Go(func() { c.serveLink(tlsConfig) })
	if err := c.cfg.Metrics.Register(c.metrics); err != nil {
		_ = c.leave()
		return fmt.Errorf("register metrics: %w", err)
	}
	return nil
}

// Name is this node's name.
func (c *Cluster) Name() string { return c.cfg.Name }

// Addr is the address at which other nodes reach this one.
func (c *Cluster) Addr() string { return c.address.String() }

// Share sends payload to every member of this node's group, with the time at which it
// was learned. It never blocks, and does not retain payload. A payload over MaxMessage
// makes the peers catch up instead.
func (c *Cluster) Share(payload []byte, learnedAt time.Time) {
	if len(payload) > MaxMessage {
		c.metrics.recordDrop(dropEntryTooLarge)
		c.cfg.Log.Warn("an entry is too large to share", "bytes", len(payload), "limit", MaxMessage)
		c.feed.add(nil, learnedAt)
		return
	}
	c.feed.add(encodeBody(payload), learnedAt)
	c.metrics.shared.Inc()
}

// Members lists the other nodes, by name.
func (c *Cluster) Members() []Member {
	now, members := c.feed.getGeneration(), []Member{}
	for name, e := range c.registry.getMembers() {
		p, inbound := e.peer, e.peer.inbox.Load()
		member := Member{
			Name: name, Address: e.address, SameGroup: inbound.isSameGroup(now),
			BytesSent: p.sent.Load(), BytesReceived: p.received.Load(),
		}
		if member.SameGroup {
			isOpen, needsResync, lag := c.feed.getStatus(&p.subscriber)
			member.Connected = inbound.isConnected && isOpen
			member.CatchingUp, member.Lag = p.getPendingResync(now) != 0 || needsResync, lag
		}
		members = append(members, member)
	}
	slices.SortFunc(members, func(a, b Member) int { return strings.Compare(a.Name, b.Name) })
	return members
}

// Close lets connected peers read what is left, acknowledges what this node has
// applied, and announces that it is leaving; each step waits for at most
// Timing.Retry. The Replica is not called after Close returns, except for Group.
func (c *Cluster) Close() error { return c.shutdown() }

func (c *Cluster) leave() error {
	isLagging := func(m Member) bool { return m.Connected && m.Lag > 0 }
	for deadline := time.Now().Add(c.cfg.Timing.Retry); slices.ContainsFunc(c.Members(), isLagging) && time.Now().Before(deadline); {
		time.Sleep(ackInterval / 4)
	}
	c.registry.subscriptions.Stop() // and the join loop
	c.registry.subscriptions.Wait()
	if err := c.memberlist.Leave(c.cfg.Timing.Retry); err != nil {
		c.cfg.Log.Debug("some members may have missed that this node left", "error", err)
	}
	err := c.memberlist.Shutdown() // closes the port, and with it the link
	c.transport.CloseIdleConnections()
	c.workers.Wait()
	c.feed.clear()
	return err
}
