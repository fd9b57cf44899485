package gossip

import (
	"bufio"
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
)

const (
	// tlsHandshake opens every TLS connection and is no memberlist message type.
	tlsHandshake = 0x16
	// maxPendingConns bounds the connections that have yet to send their first byte.
	maxPendingConns = 512
)

// sharedPort is memberlist's transport. It is also the link's net.Listener, which gets the
// TLS connections that arrive on the same port, so that a firewall needs one rule.
type sharedPort struct {
	*memberlist.NetTransport
	cluster          *Cluster
	boundAddress     netip.AddrPort
	membership, link chan net.Conn
	workers          *wait.Group
}

func (c *Cluster) listen() (*sharedPort, error) {
	found, err := c.resolve(context.Background(), c.cfg.Listen, defaultListenPort)
	if err != nil {
		return nil, err
	}
	address := found[0]
	sockets := &memberlist.NetTransportConfig{
		BindAddrs: []string{address.Addr().WithZone("").String()},
		BindPort:  int(address.Port()),
		Logger:    c.libraryLog,
	}
	transport, err := memberlist.NewNetTransport(sockets)
	// A port that the kernel picked for TCP may be taken for UDP.
	for tries := 0; err != nil && address.Port() == 0 && tries < 10; tries++ {
		transport, err = memberlist.NewNetTransport(sockets)
	}
	if err != nil {
		return nil, err
	}
	p := &sharedPort{
		NetTransport: transport,
		boundAddress: netip.AddrPortFrom(address.Addr(), uint16(transport.GetAutoBindPort())),
		cluster:      c,
		workers:      wait.NewGroup(),
		membership:   make(chan net.Conn),
		link:         make(chan net.Conn),
	}
	p.workers.Go(p.dispatchAll)
	return p, nil
}

func (p *sharedPort) dispatchAll() {
	pending := budget.New(nil, maxPendingConns)
	for {
		select {
		case <-p.workers.Context.Done():
			return
		case conn := <-p.NetTransport.StreamCh():
			if !pending.TryReserve(1) {
				p.cluster.metrics.recordDrop(dropTooManyConnections)
				_ = conn.Close()
				continue
			}
			p.workers.Go(func() {
				defer pending.Release(1)
				p.dispatch(p.track(conn))
			})
		}
	}
}

func (p *sharedPort) dispatch(conn *trackedConn) {
	_ = conn.SetReadDeadline(time.Now().Add(p.cluster.cfg.Timing.Timeout))
	first, err := conn.reader.Peek(1)
	if err != nil {
		p.cluster.metrics.recordDrop(dropSilentConnection)
		_ = conn.Close()
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	destination := p.membership
	if first[0] == tlsHandshake {
		destination = p.link
	}
	select {
	case destination <- conn:
	case <-p.workers.Context.Done():
	}
}

// trackedConn is closed, at the latest, with the port.
type trackedConn struct {
	net.Conn
	reader  *bufio.Reader // of the minimum size, which larger reads bypass
	untrack func() bool
}

func (p *sharedPort) track(conn net.Conn) *trackedConn {
	untrack := context.AfterFunc(p.workers.Context, func() { _ = conn.Close() })
	return &trackedConn{Conn: conn, reader: bufio.NewReaderSize(conn, 1), untrack: untrack}
}

func (c *trackedConn) Read(b []byte) (int, error) { return c.reader.Read(b) }

func (c *trackedConn) Close() error {
	c.untrack()
	return c.Conn.Close()
}

func (p *sharedPort) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := p.cluster.cfg.Network.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return p.track(conn), nil
}

func (p *sharedPort) StreamCh() <-chan net.Conn { return p.membership }

func (p *sharedPort) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(p.workers.Context, timeout)
	defer cancel()
	return p.dial(ctx, "tcp", to.Addr)
}

func (p *sharedPort) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	if drops := p.cluster.cfg.Network.Drops; drops != nil && drops(to.Addr) {
		return time.Now(), nil
	}
	return p.NetTransport.WriteToAddress(packet, to)
}

// Shutdown closes the sockets and every connection made through them.
func (p *sharedPort) Shutdown() error {
	err := p.NetTransport.Shutdown() // first: it waits until dispatchAll has taken its last connection
	p.workers.Stop()
	p.workers.Wait()
	return err
}

// Accept fails after Shutdown.
func (p *sharedPort) Accept() (net.Conn, error) {
	select {
	case conn := <-p.link:
		return conn, nil
	case <-p.workers.Context.Done():
		return nil, net.ErrClosed
	}
}

func (p *sharedPort) Addr() net.Addr { return net.TCPAddrFromAddrPort(p.boundAddress) }
func (*sharedPort) Close() error     { return nil }
