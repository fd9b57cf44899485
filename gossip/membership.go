package gossip

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/perch/perch/internal/wait"
)

// maxAttempts bounds the concurrent lookups and joins.
const maxAttempts = 256

func (c *Cluster) startMembership(key []byte) (err error) {
	if c.address, err = c.resolveAdvertised(); err != nil {
		return err
	}
	conf := memberlist.DefaultLANConfig()
	conf.Name = c.cfg.Name
	conf.Transport = c.port
	conf.AdvertiseAddr, conf.AdvertisePort = c.address.Addr().String(), int(c.address.Port())
	conf.SecretKey = key
	conf.Events = c.registry
	conf.Logger = c.libraryLog
	conf.TCPTimeout = c.cfg.Timing.Timeout
	conf.ProbeInterval, conf.ProbeTimeout = c.cfg.Timing.Probe, c.cfg.Timing.Probe/2
	conf.GossipInterval = c.cfg.Timing.Probe / 10
	// A node cannot return on a new address until its old one is declared dead,
	// while a false positive costs only a resumed feed: so the timeouts are short.
	conf.SuspicionMaxTimeoutMult = 2
	conf.AwarenessMaxMultiplier = 4
	conf.DeadNodeReclaimTime = 1 // at once; 0 means never
	if c.memberlist, err = memberlist.Create(conf); err == nil {
		c.workers.Go(func() { c.runJoinLoop(c.registry.subscriptions.Context) })
	}
	return err
}

// runJoinLoop periodically joins every known address that is not in contact with this node.
// memberlist never contacts a dead node again, so it would not recover from a long partition.
func (c *Cluster) runJoinLoop(ctx context.Context) {
	var attempts attemptGroup
	attempts.SetLimit(maxAttempts)
	defer func() { _ = attempts.Wait() }() // errors go to lastError
	start, warnings := time.Now(), rate.Sometimes{Interval: 10 * time.Minute}
	for delay := time.Duration(0); wait.For(ctx, delay); delay = c.cfg.Timing.Retry {
		isInContact := map[string]bool{c.address.String(): true, c.port.boundAddress.String(): true}
		join := func(address string) {
			if !isInContact[address] {
				attempts.start("join "+address, func() error {
					_, err := c.memberlist.Join([]string{address})
					return err
				})
			}
		}
		addresses, members := c.registry.listAbsentAddresses(), c.registry.getMembers()
		for _, member := range members {
			// A member that makes no requests does not count this node as one: it
			// considers it dead, or has an earlier address for it.
			isInContact[member.address] = member.peer.getIdleTime() < 2*c.cfg.Timing.Heartbeat
			addresses = append(addresses, member.address)
		}
		for _, address := range addresses {
			join(address)
		}
		for _, seed := range c.cfg.Join {
			attempts.start("resolve "+seed, func() error {
				found, err := c.resolve(ctx, seed, c.port.boundAddress.Port())
				for _, address := range found {
					join(address.String())
				}
				return err
			})
		}
		if err := attempts.lastError.Swap(nil); err != nil && len(members) == 0 && time.Since(start) > c.cfg.Timing.Timeout {
			warnings.Do(func() { c.cfg.Log.Warn("no other cluster member can be reached; still trying", "error", *err) })
		}
	}
}

// attemptGroup runs attempts in the background, so that an unresponsive address delays no other.
type attemptGroup struct {
	errgroup.Group
	running   sync.Map // the keys of the attempts
	lastError atomic.Pointer[error]
}

// start does nothing if an attempt with that key is running, or the group is full.
func (g *attemptGroup) start(key string, attempt func() error) {
	g.TryGo(func() error {
		if _, isRunning := g.running.LoadOrStore(key, nil); isRunning {
			return nil
		}
		defer g.running.Delete(key)
		if err := attempt(); err != nil {
			g.lastError.Store(&err)
		}
		return nil
	})
}
