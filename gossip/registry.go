package gossip

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/perch/perch/internal/wait"
)

const (
	// Absent nodes are retried at their last addresses, within these bounds.
	// One that exceeds them loses its position in the log, and has to catch up.
	maxAbsent  = 64
	maxAbsence = 24 * time.Hour
)

// peer is another node, present or absent, across that node's restarts.
type peer struct {
	name               string
	sent, received     atomic.Int64
	lastRequestAt      atomic.Pointer[time.Time] // its last request on the link
	ackDue, catchUpDue wait.Signal
	completedResync    atomic.Uint64 // the resync ID of the last catch-up from it that succeeded
	inbox              atomic.Pointer[inbox]
	inboxWriter        sync.Mutex // held by the subscription
	subscriber         subscriber // guarded by the log's lock

	// Guarded by the registry's lock.
	endpoint    *endpoint // nil if it has never been a member
	absentSince time.Time // zero for a member
}

func (p *peer) getIdleTime() time.Duration { return time.Since(*p.lastRequestAt.Load()) }

// registry lists the other nodes, and runs a subscription to each that is a member. It
// implements memberlist.EventDelegate, whose methods run under memberlist's lock and must not block.
type registry struct {
	cluster       *Cluster
	subscriptions *wait.Group

	mu    sync.Mutex
	peers map[string]*peer
}

// getOrAddPeer requires mu.
func (r *registry) getOrAddPeer(name string) *peer {
	p := r.peers[name]
	if p == nil {
		p = &peer{name: name, ackDue: wait.NewSignal(), catchUpDue: wait.NewSignal(), absentSince: time.Now()}
		p.inbox.Store(&inbox{})
		p.lastRequestAt.Store(new(time.Now()))
		r.peers[name] = p
	}
	return p
}

// recordRequest records a request, which may precede the notification that its sender joined.
func (r *registry) recordRequest(name string) *peer {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.getOrAddPeer(name)
	p.lastRequestAt.Store(new(time.Now()))
	return p
}

// NotifyJoin is called only for a node that is absent: one that moves leaves first.
func (r *registry) NotifyJoin(node *memberlist.Node) {
	c := r.cluster
	if node.Name == c.cfg.Name {
		return
	}
	if !isValidName(node.Name) {
		c.metrics.recordDrop(dropUnreadableMember)
		c.cfg.Log.Warn("ignoring a cluster member with an invalid name", "address", node.Address())
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	e := &endpoint{cluster: c, peer: r.getOrAddPeer(node.Name), address: node.Address()}
	e.ctx, e.cancel = context.WithCancel(r.subscriptions.Context)
	if r.subscriptions.Go(e.subscribe) {
		c.cfg.Log.Info("cluster member joined", "peer", node.Name, "address", e.address)
		e.peer.endpoint, e.peer.absentSince = e, time.Time{}
	}
}

func (r *registry) NotifyLeave(node *memberlist.Node) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.peers[node.Name]; p != nil && p.absentSince.IsZero() {
		r.cluster.cfg.Log.Info("cluster member left or failed", "peer", p.name, "address", p.endpoint.address)
		p.absentSince = time.Now()
		p.endpoint.cancel()
	}
}

// NotifyUpdate reports a change of metadata, which nodes do not publish.
func (*registry) NotifyUpdate(*memberlist.Node) {}

// getMembers returns the members by name.
func (r *registry) getMembers() map[string]*endpoint {
	r.mu.Lock()
	defer r.mu.Unlock()
	members := map[string]*endpoint{}
	for name, p := range r.peers {
		if p.absentSince.IsZero() {
			members[name] = p.endpoint
		}
	}
	return members
}

// listAbsentAddresses removes the nodes absent longest, and returns the others' last addresses.
func (r *registry) listAbsentAddresses() (addresses []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	latestFirst := func(a, b *peer) int { return b.absentSince.Compare(a.absentSince) }
	for i, p := range slices.SortedFunc(maps.Values(r.peers), latestFirst) {
		switch {
		case p.absentSince.IsZero():
		case i >= maxAbsent || time.Since(p.absentSince) > maxAbsence:
			delete(r.peers, p.name)
		case p.endpoint != nil:
			addresses = append(addresses, p.endpoint.address)
		}
	}
	return addresses
}
