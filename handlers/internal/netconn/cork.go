package netconn

import (
	"context"
	"net"
	"net/http"
)

// maxDeferredBytes is the largest write that is worth copying to save a system call.
const maxDeferredBytes = 8 << 10

// Corkable is a connection that can join consecutive writes into one system call. net/http
// splits a response that is longer than its buffer, which costs a call and a packet.
type Corkable struct {
	net.Conn

	// Only the writing goroutine uses these.
	isCorked bool
	deferred *[]byte
}

type corkableKey struct{}

var deferredBuffers Pool[[]byte]

// WithCorkable returns the context for the requests on conn.
func WithCorkable(ctx context.Context, conn *Corkable) context.Context {
	return context.WithValue(ctx, corkableKey{}, conn)
}

// Cork wraps a handler that writes its whole response without a pause.
func Cork(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// On HTTP/2 other responses share the connection, and "100 Continue" must not be deferred.
		if conn, ok := r.Context().Value(corkableKey{}).(*Corkable); ok && r.ProtoMajor == 1 && r.Header["Expect"] == nil {
			conn.isCorked = true
			defer conn.uncork(w)
		}
		next.ServeHTTP(w, r)
	}
}

// uncork sends the deferred write, together with what w has buffered.
func (c *Corkable) uncork(w http.ResponseWriter) {
	if c.isCorked = false; c.deferred != nil {
		_ = http.NewResponseController(w).Flush() // the server sees its own errors
	}
	if c.deferred != nil { // w had buffered nothing
		if _, err := c.Write(nil); err != nil {
			_ = c.Close()
		}
	}
}

// Write defers a short write until the next one, while the connection is corked.
func (c *Corkable) Write(p []byte) (n int, err error) {
	switch {
	case c.deferred != nil:
		both := net.Buffers{*c.deferred, p}
		var total int64
		total, err = both.WriteTo(c.Conn)
		n = max(int(total)-len(*c.deferred), 0)
		deferredBuffers.Put(c.deferred)
		c.deferred = nil
	case c.isCorked && len(p) <= maxDeferredBytes:
		c.deferred = deferredBuffers.Get()
		*c.deferred, n = append((*c.deferred)[:0], p...), len(p)
	default:
		n, err = c.Conn.Write(p)
	}
	if err != nil {
		DiscardUnsent(c.Conn)
	}
	return n, err
}

// UnwrapConn returns the underlying connection, for a handler that has hijacked c.
func (c *Corkable) UnwrapConn() net.Conn { return c.Conn }
