package socket

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/goleak"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

func TestMain(m *testing.M) {
	// BuntDB's goroutine notices that it was closed only at its next tick.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/tidwall/buntdb.(*DB).backgroundManager"))
}

const (
	publicURL = "wss://relay.example"
	someTime  = 1_700_000_000
	ephemeral = 20_001
)

// testNode is a standalone node behind a Server.
type testNode struct {
	*harness.Embedded
	tb     testing.TB
	server *Server
}

type nodeOptions struct {
	Config
	limits               func(*edge.Limits)
	tls                  bool
	hasLongCloseTimeouts bool
	members              []nostr.PubKey
	memory               *fixture.Memory
}

func startNode(tb testing.TB, s nodeOptions) *testNode {
	tb.Helper()
	config := harness.NewConfig()
	config.PublicURL, config.Members, config.CacheSize = publicURL, s.members, 1<<30
	if s.limits != nil {
		s.limits(&config.Limits)
	}
	if s.memory != nil {
		config.Memory = s.memory.Read
	}
	node := harness.StartEmbedded(tb, config)
	s.PingInterval = cmp.Or(s.PingInterval, 1000*time.Hour) // a ping would come between the frames that tests expect
	s.MessageBudget, s.Log = inbound.NewForMessages(node.Node), slog.New(slog.DiscardHandler)
	server := New(node.Node, s.Config)
	if s.hasLongCloseTimeouts {
		node.Server.Listener = extendedListener{node.Server.Listener}
	}
	node.ShutdownHandler = server.Shutdown
	serve := node.Serve
	if s.tls {
		serve = node.ServeTLS
	}
	serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		server.Accept(w, r, netip.MustParseAddrPort(r.RemoteAddr).Addr())
	}))
	return &testNode{node, tb, server}
}

// withLongCloseTimeouts is for tests that read a close frame, which a machine
// stalled longer than closeTimeout or lingerTimeout would otherwise lose. The
// wrapper hides the socket, so tests of reading and writing it directly cannot use this.
func withLongCloseTimeouts(s nodeOptions) nodeOptions {
	s.hasLongCloseTimeouts = true
	return s
}

// extendDeadline adds fixture.Timeout to a future deadline. An expired one still interrupts I/O.
func extendDeadline(deadline time.Time) time.Time {
	if time.Until(deadline) > 0 {
		return deadline.Add(fixture.Timeout)
	}
	return deadline
}

type extendedListener struct{ net.Listener }

func (l extendedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return extendedTCPConn{conn.(*net.TCPConn)}, nil
}

type extendedTCPConn struct{ *net.TCPConn }

func (c extendedTCPConn) SetReadDeadline(t time.Time) error {
	return c.TCPConn.SetReadDeadline(extendDeadline(t))
}
func (c extendedTCPConn) SetWriteDeadline(t time.Time) error {
	return c.TCPConn.SetWriteDeadline(extendDeadline(t))
}

// runOverTCPAndTLS runs a test on plain TCP and on a connection that hides its socket.
func runOverTCPAndTLS(t *testing.T, s nodeOptions, test func(*testing.T, *testNode)) {
	t.Run("TCP", func(t *testing.T) { test(t, startNode(t, s)) })
	s.tls = true
	t.Run("TLS", func(t *testing.T) { test(t, startNode(t, s)) })
}

func (r *testNode) countConnections() int {
	return int(testutil.ToFloat64(r.server.metrics.connections))
}

func (r *testNode) waitForConnections(n int) {
	r.tb.Helper()
	fixture.WaitUntil(r.tb, fmt.Sprintf("%d connections are open", n), func() bool { return r.countConnections() == n })
}

func (r *testNode) dial() *testclient.Conn {
	return r.dialWithCompression(websocket.CompressionDisabled)
}

func (r *testNode) dialWithCompression(mode websocket.CompressionMode) *testclient.Conn {
	r.tb.Helper()
	conn, status := testclient.DialConn(r.tb, fixture.AddHintsParameter(r.URL), websocket.DialOptions{HTTPClient: r.Server.Client(), CompressionMode: mode})
	if conn == nil {
		r.tb.Fatalf("the WebSocket handshake failed with status %d", status)
	}
	return conn
}

func newNote(createdAt int64, content string, tags ...[]string) *nostr.Event {
	return fixture.Event(fixture.Key(1), 1, createdAt, content, tags...)
}

// newPaddedEvents returns n events with that much content each, newest first.
func newPaddedEvents(kind nostr.Kind, n, size int) []*nostr.Event {
	events := make([]*nostr.Event, n)
	key, content := fixture.Key(1), strings.Repeat("x", size)
	for i := range events {
		events[i] = fixture.Event(key, kind, someTime-int64(i), content)
	}
	return events
}

func (r *testNode) listConnections() []*conn {
	r.server.registry.mu.Lock()
	defer r.server.registry.mu.Unlock()
	return slices.Collect(maps.Keys(r.server.registry.conns))
}
