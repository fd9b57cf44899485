package handlers

import (
	"container/list"
	"net"
	"net/netip"
	"sync"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/internal/refusal"
)

const (
	// publicWaiting bounds the connections that the server waits to read from.
	// Each costs net/http's buffers and a goroutine, and most have no session.
	publicWaiting = 2048
	publicHeaders = 16 << 20

	privateConnections = 128
	privateWaiting     = 64
	privateHeaders     = 1 << 20

	// spareConnections lets an address at its limit be told so.
	spareConnections = 16
)

// Guard bounds the connections that a server from NewServer takes from l, and
// the memory in their headers. The node's own limits, which answer with a
// reason, are reached first by clients that complete their requests. A
// WebSocket leaves the count once it is open.
func (h *Handler) Guard(l net.Listener) net.Listener {
	if tcp, ok := l.(*net.TCPListener); ok {
		if socket, err := tcp.SyscallConn(); err == nil {
			netconn.LimitReceiveBuffer(socket, h.node.Memory().Limit())
		}
	}
	return newGuard(l, h.node, publicWaiting, publicHeaders, func(peer netip.Addr) (all, fromPeer int) {
		limits := h.node.Limits()
		all = limits.MaxConnections + publicWaiting
		if limits.NoRateLimit || h.isTrustedProxy(peer) {
			return all, all
		}
		// A channel's client has a second connection, for its requests.
		return all, 2*limits.ConnectionsPerAddress + spareConnections
	})
}

// GuardPrivate is Guard for a port that serves only operators and scrapers.
func GuardPrivate(l net.Listener, node *edge.Node) net.Listener {
	return newGuard(l, node, privateWaiting, privateHeaders, func(netip.Addr) (all, fromPeer int) {
		return privateConnections, privateConnections
	})
}

// A guard is a listener that keeps count of the connections that net/http holds.
type guard struct {
	net.Listener
	node       *edge.Node
	limits     func(peer netip.Addr) (all, fromPeer int)
	maxWaiting int
	headers    *inbound.Budget

	mu      sync.Mutex
	open    int
	byPeer  map[netip.Prefix]int
	waiting list.List // of *guardedConn, longest idle first
}

func newGuard(l net.Listener, node *edge.Node, maxWaiting int, headerBytes int64, limits func(netip.Addr) (int, int)) *guard {
	return &guard{
		Listener: l, node: node, limits: limits, maxWaiting: maxWaiting,
		headers: inbound.New(node.Memory().Root(), headerBytes), byPeer: map[netip.Prefix]int{},
	}
}

// Accept returns the next connection that is within the limits, and closes those before it.
func (g *guard) Accept() (net.Conn, error) {
	for {
		conn, err := g.Listener.Accept()
		if err != nil {
			return nil, err
		}
		peer, _ := parseHop(conn.RemoteAddr().String())
		c := &guardedConn{Conn: conn, guard: g, peer: quota.GetPrefix(peer)}
		reason := g.admit(c, peer)
		if reason == "" {
			netconn.LimitUnsent(conn, g.node.Memory().Limit())
			return c, nil
		}
		g.node.RecordRefusal(reason)
		_ = conn.Close()
	}
}

func (g *guard) admit(c *guardedConn, peer netip.Addr) refusal.Reason {
	all, fromPeer := g.limits(peer)
	c.reservation = g.headers.NewReservation(peer, fromPeer < all)
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.open >= all:
		return refusal.MaxConnections
	case g.byPeer[c.peer] >= fromPeer:
		return refusal.ConnectionsPerAddress
	}
	g.open++
	g.byPeer[c.peer]++
	return ""
}

func (g *guard) remove(c *guardedConn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open--
	if g.byPeer[c.peer]--; g.byPeer[c.peer] == 0 {
		delete(g.byPeer, c.peer)
	}
}

// setWaiting moves c to the back of the waiting list, or removes it. A full list evicts the connection
// that has been idle longest. Refusing the newest would let idle connections lock out all clients.
func (g *guard) setWaiting(c *guardedConn, isWaiting bool) {
	var evicted *guardedConn
	g.mu.Lock()
	if c.waitingElement != nil {
		g.waiting.Remove(c.waitingElement) // does nothing if it was already removed
	}
	if isWaiting {
		c.waitingElement = g.waiting.PushBack(c)
	}
	if g.waiting.Len() > g.maxWaiting {
		evicted = g.waiting.Remove(g.waiting.Front()).(*guardedConn)
	}
	g.mu.Unlock()
	if evicted != nil {
		g.node.RecordRefusal(refusal.TooManyWaiting)
		_ = evicted.Close()
	}
}
