// Package gossiptest runs clusters in one process, on loopback, and breaks the
// links between their nodes.
package gossiptest

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/perch/perch/gossip"
)

var errCut = errors.New("gossiptest: the link is cut")

// Network connects the nodes started through it, which it knows by name. They
// can reach nothing else. The zero value is ready for use.
type Network struct {
	keyed  sync.Once
	secret [32]byte

	mu     sync.Mutex
	names  map[string]string // by address
	faults map[pair]fault
	conns  map[*conn]struct{}
	// abandoned were closed while stalled, which their other ends learn at Heal.
	abandoned []net.Conn
}

type pair [2]string

func between(a, b string) pair { return pair{min(a, b), max(a, b)} }

type fault int

const (
	healthy fault = iota
	cut
	stalled
)

// Start is gossip.Start on this network. Unless cfg says otherwise the node
// has a free loopback port, the network's key and short timings.
func (n *Network) Start(cfg gossip.Config) (*gossip.Cluster, error) {
	if cfg.Listen == "" {
		cfg.Listen = "127.0.0.1:0"
	}
	if cfg.Key == [32]byte{} {
		cfg.Key = n.key()
	}
	if cfg.Timing == (gossip.Timing{}) {
		cfg.Timing = Timing()
	}
	cfg.Network.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		return n.dial(ctx, cfg.Name, network, address)
	}
	cfg.Network.Drops = func(address string) bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		_, open := n.path(cfg.Name, address)
		return !open
	}
	cluster, err := gossip.Start(cfg)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.names == nil {
		n.names, n.conns = map[string]string{}, map[*conn]struct{}{}
	}
	n.names[cluster.Addr()] = cfg.Name
	return cluster, nil
}

// key is the network's own. A stopped node is still sought at its port, which
// a node of another network may have by then.
func (n *Network) key() [32]byte {
	n.keyed.Do(func() { _, _ = rand.Read(n.secret[:]) }) // it never fails
	return n.secret
}

// Timing is short enough for a node to be declared dead within two seconds.
func Timing() gossip.Timing {
	const tick = 100 * time.Millisecond
	return gossip.Timing{Probe: 2 * tick, Heartbeat: tick, Timeout: 20 * tick, Retry: 2 * tick, AntiEntropy: 2 * tick, Ack: 10 * tick}
}

// Cut closes the connections between node and each of others, and lets nothing
// more through until Heal. To crash a node, cut it from the rest and close it.
func (n *Network) Cut(node string, others ...string) { n.inflict(cut, node, others) }

// Stall is Cut without notifying either side: their connections stay open, and
// never carry anything again, even after Heal.
func (n *Network) Stall(node string, others ...string) { n.inflict(stalled, node, others) }

// Heal lets every node reach every other again.
func (n *Network) Heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.faults)
	for _, c := range n.abandoned {
		_ = c.Close()
	}
	n.abandoned = nil
}

func (n *Network) inflict(f fault, node string, others []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.faults == nil {
		n.faults = map[pair]fault{}
	}
	for _, other := range others {
		n.faults[between(node, other)] = f
	}
	for c := range n.conns {
		switch n.faults[c.ends] {
		case cut:
			_ = c.Conn.Close()
		case stalled:
			c.stalled = true
		case healthy:
		}
	}
}

// path needs the lock.
func (n *Network) path(from, address string) (ends pair, open bool) {
	to, known := n.names[address]
	ends = between(from, to)
	return ends, known && n.faults[ends] == healthy
}

func (n *Network) dial(ctx context.Context, from, network, address string) (net.Conn, error) {
	// Loopback connects at once, and holding the lock leaves no gap for a Cut to miss.
	n.mu.Lock()
	defer n.mu.Unlock()
	ends, open := n.path(from, address)
	if !open {
		return nil, errCut
	}
	raw, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: raw, network: n, ends: ends, closed: make(chan struct{})}
	n.conns[c] = struct{}{}
	return c, nil
}

// conn is the dialling end of a connection, which is enough to control both.
type conn struct {
	net.Conn
	network *Network
	ends    pair
	closed  chan struct{}
	stalled bool // guarded by the network's lock
}

func (c *conn) isStalled() bool {
	c.network.mu.Lock()
	defer c.network.mu.Unlock()
	return c.stalled
}

func (c *conn) Read(b []byte) (int, error) {
	for {
		n, err := c.Conn.Read(b)
		var failure net.Error
		switch {
		case !c.isStalled():
			return n, err
		case errors.As(err, &failure) && failure.Timeout():
			return 0, err
		case err != nil:
			<-c.closed // not even the other end's close gets through
			return 0, net.ErrClosed
		}
	}
}

func (c *conn) Write(b []byte) (int, error) {
	if c.isStalled() {
		return len(b), nil
	}
	return c.Conn.Write(b)
}

func (c *conn) Close() error {
	c.network.mu.Lock()
	defer c.network.mu.Unlock()
	if _, open := c.network.conns[c]; open {
		delete(c.network.conns, c)
		close(c.closed)
	}
	if c.stalled {
		c.network.abandoned = append(c.network.abandoned, c.Conn)
		return c.SetDeadline(time.Now())
	}
	return c.Conn.Close()
}
