package socket

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/gobwas/ws"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
)

const (
	// verdictTimeout is how long a shutdown waits for the OKs of writes in flight.
	verdictTimeout = 2 * time.Second
	// closeTimeout is how long a client has to read its last frames.
	closeTimeout = time.Second
	// lingerTimeout is how long it then has to close its side.
	lingerTimeout = 500 * time.Millisecond
)

// closeCause says why and how a connection ends.
type closeCause struct {
	code   ws.StatusCode // zero: no close frame, as nobody would read it
	text   string
	reason refusal.Reason // empty unless it counts as a drop
}

var (
	closeSilently = closeCause{}
	pingTimeout   = closeCause{reason: refusal.PingTimeout}
	writeTimeout  = closeCause{reason: refusal.WriteTimeout}
	goingAway     = closeCause{code: ws.StatusGoingAway, text: "the relay is shutting down"}
)

func newProtocolError(code ws.StatusCode, text string) closeCause {
	return closeCause{code: code, text: text, reason: refusal.WebSocketProtocol}
}

// encodeCloseBody returns the payload of the close frame, or nil for no frame.
func (e closeCause) encodeCloseBody() []byte {
	if e.code == 0 {
		return nil
	}
	const maxText = ws.MaxControlFramePayloadSize - 2
	return ws.NewCloseFrameBody(e.code, strings.ToValidUTF8(e.text[:min(len(e.text), maxText)], ""))
}

// conn is one client. Its one goroutine, the reader, runs serve.
type conn struct {
	server  *Server
	addr    netip.Addr
	session *edge.Session
	ctx     context.Context // ends with the connection
	cancel  context.CancelFunc

	// hintsEnabled allows a third element in EOSE and AUTH. Some client
	// libraries discard a message that has one.
	hintsEnabled bool
	challenge    deferredChallenge

	wire      wire
	outbox    outbox
	readTimer roundTimer // runs while the reader waits for a whole message

	mu        sync.Mutex                 // orders deadlines, and guards wire.Conn until the handshake is over
	cause     atomic.Pointer[closeCause] // set once, under mu
	pingTimer *time.Timer                // set with wire.Conn

	// Only the reader uses these.
	decoder  decoder
	tasks    errgroup.Group
	lastSync chan struct{} // closed when the latest NEG-* message is done
	verdicts sync.WaitGroup
}

// newConn returns a connection that holds its own write lock, so that what the
// session sends before the handshake is over waits in the queue.
func newConn(s *Server, addr netip.Addr) *conn {
	c := &conn{server: s, addr: addr}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.decoder.reservation = s.config.MessageBudget.NewReservation(addr, !s.node.Limits().NoRateLimit)
	netconn.InitOutputBudget(&c.outbox.budget, s.outputBudget, 0)
	c.outbox.conn, c.outbox.unlocked.L, c.outbox.isLocked = c, &c.outbox.mu, true
	c.tasks.SetLimit(maxTasks)
	return c
}

// start follows the handshake. early is input that was buffered with it.
func (c *conn) start(conn net.Conn, early []byte) {
	c.mu.Lock()
	c.wire.attach(conn)
	netconn.LimitUnsent(c.wire.Conn, c.server.node.Memory().Limit())
	// The random phase spreads the pings of a round, so that ten thousand of them do not delay a live event.
	c.pingTimer = time.AfterFunc(rand.N(c.server.config.PingInterval), c.runPingRound)
	c.interrupt()
	c.mu.Unlock()
	c.readTimer.start()
	c.outbox.unlockWrites()
	go c.serve(early)
}

func (c *conn) serve(early []byte) {
	c.server.metrics.connections.Inc()
	if c.consume(early) {
		c.wire.readAll(&c.server.readBuffers, c.consume)
	}
	c.end(closeSilently)
	c.close()
	c.server.metrics.connections.Dec()
	c.server.registry.remove(c)
}

// consume handles the bytes of one read, and reports whether to read on.
func (c *conn) consume(data []byte) bool {
	c.server.metrics.received.Add(float64(len(data)))
	limits := c.server.node.Limits()
	for len(data) > 0 && c.cause.Load() == nil {
		m, rest, ok, err := c.decoder.next(data, limits.MaxMessage)
		data = rest
		switch {
		case err != nil:
			c.end(newProtocolError(ws.StatusProtocolError, err.Error()))
		case !ok:
		case c.decoder.isMidMessage(): // pings must not keep a message unfinished forever
			c.receive(m, limits)
		default:
			c.readTimer.stop()
			c.receive(m, limits)
			c.decoder.release()
			c.readTimer.start()
		}
	}
	c.outbox.uncork()
	return c.cause.Load() == nil
}

func (c *conn) receive(m message, limits *edge.Limits) {
	c.flushChallenge()
	if m.compressed {
		sent := len(m.payload)
		if err := c.outbox.codec.inflate(&m, limits.MaxMessage); err != nil {
			c.end(newProtocolError(ws.StatusInvalidFramePayloadData, err.Error()))
			return
		}
		// Otherwise a slow stream of padded CLOSE messages could keep a core busy.
		if m.discarded == nil && len(m.payload) > max(maxNormalRatio*sent, freeInflation) {
			c.chargeMalformed()
		}
		if m.discarded == nil && !c.decoder.reserve(len(m.payload)) {
			m.discarded = errNoBudget
			m.payload = m.payload[:headSize]
		}
	}
	switch {
	case m.op == ws.OpPing:
		c.push(item{op: ws.OpPong, text: string(m.payload)})
	case m.op == ws.OpPong:
	case m.op == ws.OpClose:
		c.end(parseCloseFrame(m.payload))
	case m.discarded != nil:
		c.refuseDiscarded(m, limits)
	case m.op == ws.OpText && !utf8.Valid(m.payload):
		c.end(newProtocolError(ws.StatusInvalidFramePayloadData, "the text is not valid UTF-8"))
	default:
		c.dispatch(m.payload, limits)
	}
}

func parseCloseFrame(body []byte) closeCause {
	if len(body) == 0 {
		return closeCause{code: ws.StatusNormalClosure}
	}
	code, reason := ws.ParseCloseFrameData(body)
	if err := ws.CheckCloseFrameData(code, reason); err != nil {
		return newProtocolError(ws.StatusProtocolError, err.Error())
	}
	return closeCause{code: code}
}

// end makes the reader stop and close the connection. The first call decides
// how. It never blocks, and any goroutine may call it.
func (c *conn) end(how closeCause) {
	c.mu.Lock()
	first := c.cause.CompareAndSwap(nil, &how)
	if first {
		c.interrupt()
	}
	c.mu.Unlock()
	if !first {
		return
	}
	if how != goingAway {
		c.outbox.seal()
	}
	c.cancel()
	if how.reason != "" {
		c.server.node.RecordRefusal(how.reason)
		c.server.config.Log.Debug("dropped a WebSocket", "reason", how.reason, "client", c.addr)
	}
}

// interrupt stops the pings of an ending connection, wakes its reader and bounds
// its writers. It requires mu.
func (c *conn) interrupt() {
	how := c.cause.Load()
	if how == nil || c.wire.Conn == nil {
		return
	}
	var grace time.Duration
	switch {
	case *how == goingAway:
		grace = verdictTimeout + closeTimeout
	case how.code != 0:
		grace = closeTimeout
	}
	c.pingTimer.Stop()
	now := time.Now()
	_ = c.wire.SetReadDeadline(now)
	_ = c.wire.SetWriteDeadline(now.Add(grace))
}

// abort cancels the grace period of a closing connection.
func (c *conn) abort() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.wire.Conn != nil {
		_ = c.wire.SetDeadline(time.Now())
	}
}

// close runs on the reader, after its last read.
func (c *conn) close() {
	how := *c.cause.Load()
	if how == goingAway {
		// Clients get the OKs of their last writes. The wait ends, because the node answers every write.
		ctx, cancel := context.WithTimeout(context.Background(), verdictTimeout)
		_ = wait.UntilReturn(ctx, c.verdicts.Wait)
		cancel()
	}
	c.outbox.seal()
	c.decoder.release()
	_ = c.tasks.Wait() // tasks return no errors
	c.session.Close()
	if c.outbox.sendLast(how.encodeCloseBody()) {
		_ = c.wire.SetReadDeadline(time.Now().Add(lingerTimeout))
		c.wire.linger()
	}
	_ = c.wire.Close()
}
