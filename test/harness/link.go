package harness

import (
	"context"
	"io"
	"net"
	"sync"

	"github.com/perch/perch/test/fixture"
)

// Link is a TCP proxy that can be disconnected. It also gives a node
// an address that is known before it starts.
type Link struct {
	Addr, URL string

	mu     sync.Mutex
	target string
	ctx    context.Context // cancelled by Connect and Cut
	cancel context.CancelFunc
}

// NewLink returns a link to a host:port. With "" it is cut until Connect.
func NewLink(tb fixture.TB, target string) *Link {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Check(tb, err)
	l := &Link{Addr: listener.Addr().String(), URL: "ws://" + listener.Addr().String(), cancel: func() {}}
	l.Connect(target)
	var workers sync.WaitGroup
	workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			workers.Go(func() { l.proxyConnection(conn) })
		}
	})
	tb.Cleanup(func() {
		listener.Close()
		l.Cut()
		workers.Wait()
	})
	return l
}

// Connect drops the link's connections, and routes new ones to a host:port.
func (l *Link) Connect(target string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancel()
	l.target = target
	l.ctx, l.cancel = context.WithCancel(context.Background())
}

// Cut drops the link's connections, and every new one until Connect.
func (l *Link) Cut() { l.Connect("") }

func (l *Link) proxyConnection(downstream net.Conn) {
	defer downstream.Close()
	l.mu.Lock()
	target, ctx := l.target, l.ctx
	l.mu.Unlock()
	if target == "" {
		return
	}
	upstream, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	closeBoth := func() { downstream.Close(); upstream.Close() }
	defer context.AfterFunc(ctx, closeBoth)()
	var reverse sync.WaitGroup
	reverse.Go(func() { _, _ = io.Copy(downstream, upstream); closeBoth() })
	_, _ = io.Copy(upstream, downstream)
	closeBoth()
	reverse.Wait()
}
