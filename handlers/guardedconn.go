package handlers

import (
	"bytes"
	"container/list"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/refusal"
)

const (
	// freeHeaderBytes is what a request's line and headers may cost without a reservation.
	freeHeaderBytes = 8 << 10
	// headerLineCost is about what net/http spends on a header besides its text.
	headerLineCost = 100

	unavailableResponse = "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 2\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
)

// A guardedConn is a connection that a guard counts.
type guardedConn struct {
	netconn.Corkable
	guard *guard
	peer  netip.Prefix

	state           atomic.Int32 // an http.ConnState
	hasReadDeadline atomic.Bool
	waitingElement  *list.Element // its latest in guard.waiting; guarded by guard.mu

	mu          sync.Mutex // on HTTP/2, one goroutine reads and another changes the state
	headerCost  int
	reservation inbound.Reservation // held until the request ends, as its headers are
}

// SetReadDeadline records whether the server expects input. During a request, a server from NewServer
// has a deadline until the body is complete. Later reads only detect that the client has disconnected.
func (c *guardedConn) SetReadDeadline(deadline time.Time) error {
	c.hasReadDeadline.Store(!deadline.IsZero())
	return c.Conn.SetReadDeadline(deadline)
}

// Read counts as waiting, whether for a request, the rest of its headers or its body.
func (c *guardedConn) Read(p []byte) (int, error) {
	state := http.ConnState(c.state.Load())
	if state == http.StateHijacked || state == http.StateActive && !c.hasReadDeadline.Load() {
		return c.Conn.Read(p)
	}
	c.guard.setWaiting(c, true)
	n, err := c.Conn.Read(p)
	c.guard.setWaiting(c, false)
	if isHeader := state == http.StateNew || state == http.StateIdle; isHeader && n > 0 && !c.reserveHeaders(p[:n]) {
		c.guard.node.RecordRefusal(refusal.NoRoomForHeaders)
		_ = c.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = io.WriteString(c.Conn, unavailableResponse)
		_ = c.Close()
		return 0, net.ErrClosed
	}
	return n, err
}

func (c *guardedConn) reserveHeaders(data []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.headerCost += len(data) + headerLineCost*bytes.Count(data, []byte{'\n'})
	// An HTTP/2 read can complete after the connection's last state change.
	return c.state.Load() == int32(http.StateClosed) || c.reservation.Grow(c.headerCost-freeHeaderBytes)
}

// CloseWrite lets net/http end a refusal without resetting the connection.
func (c *guardedConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// addCorkable is an http.Server's ConnContext.
func addCorkable(ctx context.Context, conn net.Conn) context.Context {
	if c, guarded := conn.(*guardedConn); guarded {
		return netconn.WithCorkable(ctx, &c.Corkable)
	}
	return ctx
}

// trackConnState is an http.Server's ConnState. A connection is active from the
// end of a request's headers to the end of its response.
func trackConnState(conn net.Conn, state http.ConnState) {
	if secured, ok := conn.(*tls.Conn); ok { // from ServeTLS
		conn = secured.NetConn()
	}
	c, guarded := conn.(*guardedConn)
	if !guarded {
		return
	}
	c.state.Store(int32(state))
	// An HTTP/2 connection becomes idle during a Read that began while it was active.
	defer c.guard.setWaiting(c, state == http.StateIdle)
	if state == http.StateActive {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.headerCost = 0
	c.reservation.Release()
	if state == http.StateHijacked || state == http.StateClosed {
		c.guard.remove(c)
	}
}
