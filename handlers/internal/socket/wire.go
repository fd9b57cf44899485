package socket

import (
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/perch/perch/handlers/internal/netconn"
)

const (
	readBufferSize = 32 << 10
	// wrappedBufferSize is small because a wrapped connection holds it while idle.
	wrappedBufferSize = 2 << 10
)

// wire is a network connection with the two abilities that net.Conn lacks:
// waiting for input without a buffer, and writing without waiting.
type wire struct {
	net.Conn
	raw syscall.RawConn // nil for TLS and other wrappers, whose bytes are not the socket's

	// The state of tryWrite, kept here so that a call allocates no closure.
	writeOnce func(fd uintptr) bool
	unwritten []byte
}

func (w *wire) attach(conn net.Conn) {
	w.Conn, w.raw = conn, netconn.GetSocket(conn)
	w.writeOnce = func(fd uintptr) bool {
		if n, err := send(fd, w.unwritten); err == nil {
			w.unwritten = w.unwritten[n:]
		}
		return true
	}
}

// tryWrite writes what the socket takes at once. It leaves errors for the
// Write that follows a short count to find. One caller at a time.
func (w *wire) tryWrite(p []byte) int {
	if w.raw == nil {
		return 0
	}
	w.unwritten = p
	_ = w.raw.Write(w.writeOnce)
	n := len(p) - len(w.unwritten)
	w.unwritten = nil
	return n
}

// readAll passes input to consume until that returns false, the peer closes
// or the read deadline passes. Close waits for it, so consume must not call that.
func (w *wire) readAll(buffers *netconn.Pool[[readBufferSize]byte], consume func([]byte) bool) {
	if w.raw == nil {
		buf := make([]byte, wrappedBufferSize)
		for {
			n, err := w.Read(buf)
			if !consume(buf[:n]) || err != nil {
				return
			}
		}
	}
	// The poller calls this function whenever there is input. It reads until EAGAIN,
	// since a short read does not show a FIN that arrived with the last bytes.
	_ = w.raw.Read(func(fd uintptr) (done bool) {
		buf := buffers.Get()
		defer buffers.Put(buf)
		for {
			n, err := receive(fd, buf[:])
			switch {
			case errors.Is(err, syscall.EINTR):
			case err != nil:
				return !errors.Is(err, syscall.EAGAIN)
			case n == 0 || !consume(buf[:n]):
				return true
			}
		}
	})
}

// linger discards input until the peer closes or the read deadline passes.
// Closing a socket with unread input resets it, and the peer may then lose
// the last frames, which say why it was closed.
func (w *wire) linger() {
	if half, ok := w.Conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, w.Conn)
	}
}
