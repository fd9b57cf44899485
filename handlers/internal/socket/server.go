// Package socket is the WebSocket transport: NIP-01, 42, 45, 67 and 77, and
// perch's FEED. It turns frames into calls on an edge.Session and decides
// nothing about events.
//
// An idle connection costs one goroutine, its reader, and no buffer. A request
// that hits the cache is parsed, answered and written on that goroutine. Live
// events and short replies wait in a bounded queue for a few shared flushers,
// which never wait for a socket.
package socket

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/gobwas/httphead"
	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsflate"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// defaultPingInterval is below the idle timeout of common proxies.
	defaultPingInterval = 25 * time.Second
	handshakeTimeout    = 10 * time.Second
	maxFlushQueueLength = 1 << 16
)

// Config adjusts a Server. MessageBudget and Log are required.
type Config struct {
	// NoCompression declines permessage-deflate.
	NoCompression bool
	// PingInterval is 25 s if zero. A peer that sends no whole message, or
	// reads none of its backlog, for two to three intervals is dropped.
	PingInterval time.Duration
	// MessageBudget bounds unfinished messages.
	MessageBudget *inbound.Budget
	Log           *slog.Logger
	Metrics       prometheus.Registerer
}

// Server serves a node's WebSockets. Its owner must call Shutdown.
type Server struct {
	node    *edge.Node
	config  Config
	metrics metrics
	codec   *codec // nil with Config.NoCompression

	registry     registry
	outputBudget *budget.Budget

	readBuffers netconn.Pool[[readBufferSize]byte]
	frames      netconn.Pool[frames]
	queues      netconn.Pool[budget.Queue[item]]

	flushQueue   chan *outbox
	stopFlushers func()
	flushers     sync.WaitGroup
}

type metrics struct {
	connections    prometheus.Gauge
	received, sent prometheus.Counter
}

// New starts a server for node.
func New(node *edge.Node, cfg Config) *Server {
	cfg.PingInterval = cmp.Or(cfg.PingInterval, defaultPingInterval)
	factory := promauto.With(cfg.Metrics)
	s := &Server{
		node: node, config: cfg, outputBudget: netconn.NewOutputBudget(node.Memory().Root()),
		registry:   registry{conns: map[*conn]struct{}{}},
		flushQueue: make(chan *outbox, min(max(node.Limits().MaxConnections, 0), maxFlushQueueLength)),
		metrics: metrics{
			connections: factory.NewGauge(prometheus.GaugeOpts{
				Name: "perch_websocket_connections", Help: "Open WebSocket connections.",
			}),
			received: factory.NewCounter(prometheus.CounterOpts{
				Name: "perch_websocket_received_bytes_total", Help: "Bytes of WebSocket frames from clients.",
			}),
			sent: factory.NewCounter(prometheus.CounterOpts{
				Name: "perch_websocket_sent_bytes_total", Help: "Bytes of WebSocket frames for clients, after compression.",
			}),
		},
	}
	if !cfg.NoCompression {
		s.codec = newCodec(node.Memory().Root())
	}
	s.stopFlushers = sync.OnceFunc(func() { close(s.flushQueue) })
	for range runtime.GOMAXPROCS(0) {
		s.flushers.Go(func() {
			for o := range s.flushQueue {
				o.flushScheduled()
			}
		})
	}
	return s
}

// Accept upgrades a request from the client at addr, or refuses it with an
// HTTP status. It returns after the handshake, so that net/http releases its
// buffers and the goroutine's grown stack.
func (s *Server) Accept(w http.ResponseWriter, r *http.Request, addr netip.Addr) {
	c := newConn(s, addr)
	c.hintsEnabled = s.node.AlwaysSendsHints() || r.URL.Query().Get("hints") == "1"
	if !s.registry.add(c) {
		refuseHandshake(w, nostr.Refuse(nostr.PrefixError, "%s", goingAway.text))
		return
	}
	if !s.handshake(c, w, r) {
		c.end(closeSilently)
		c.outbox.seal()
		c.outbox.discardAll()
		s.registry.remove(c)
	}
}

func (s *Server) handshake(c *conn, w http.ResponseWriter, r *http.Request) bool {
	var err error
	if c.session, err = s.node.Open(c.addr, c); err != nil {
		refuseHandshake(w, nostr.AsRefusal(err))
		return false
	}
	if !c.hintsEnabled {
		c.session.DisableHints()
	}
	upgrader := ws.HTTPUpgrader{Timeout: handshakeTimeout}
	deflate := wsflate.Extension{Parameters: noContextTakeover}
	if s.codec != nil {
		upgrader.Negotiate = func(offer httphead.Option) (httphead.Option, error) {
			accepted, _ := deflate.Negotiate(offer) // RFC 7692 declines a malformed offer; an error would fail the handshake
			return accepted, nil
		}
	}
	conn, buffered, _, err := upgrader.Upgrade(r, w)
	if err != nil { // the upgrader has responded
		s.node.RecordRefusal(refusal.BadHandshake)
		c.session.Close()
		if conn != nil {
			_ = conn.Close()
		}
		return false
	}
	if _, accepted := deflate.Accepted(); accepted {
		c.outbox.codec, c.decoder.state = s.codec, ws.StateExtended
	}
	early, _ := buffered.Peek(buffered.Reader.Buffered())
	if wrapper, ok := conn.(interface{ UnwrapConn() net.Conn }); ok {
		conn = wrapper.UnwrapConn()
	}
	c.start(conn, slices.Clone(early))
	c.session.Greet()
	return true
}

func refuseHandshake(w http.ResponseWriter, why nostr.Refusal) {
	status := http.StatusServiceUnavailable
	if why.Prefix == nostr.PrefixRateLimited {
		status = http.StatusTooManyRequests
	}
	w.Header().Set("Retry-After", "5")
	w.Header().Set("Connection", "close")
	http.Error(w, why.Error(), status)
}

// Shutdown refuses new connections, lets writes in flight get their OK, closes
// every connection with code 1001 and waits for that. When ctx ends first, it
// aborts those that remain and returns ctx's error.
func (s *Server) Shutdown(ctx context.Context) error {
	for _, c := range s.registry.close() {
		c.end(goingAway)
	}
	err := wait.UntilReturn(ctx, func() {
		s.registry.openConns.Wait()
		s.stopFlushers() // the outbox of a closed connection is never scheduled
		s.flushers.Wait()
	})
	if err != nil {
		for _, c := range s.registry.close() {
			c.abort()
		}
	}
	return err
}
