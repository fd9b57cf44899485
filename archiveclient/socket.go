package archiveclient

import (
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// maxCorkedBytes is the buffer size at which a corked socket writes.
const maxCorkedBytes = 32 << 10

// socket is the socket under a WebSocket. The library flushes every frame and
// shows only whole messages; socket lets several frames share a write, and shows
// that bytes are arriving on a slow link.
type socket struct {
	io.ReadWriteCloser
	transport http.RoundTripper
	reads     atomic.Uint64

	mu      sync.Mutex
	corked  bool
	pending []byte
}

func (w *socket) Read(p []byte) (int, error) {
	n, err := w.ReadWriteCloser.Read(p)
	w.reads.Add(1)
	return n, err
}

func (w *socket) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.corked {
		return w.ReadWriteCloser.Write(p)
	}
	if w.pending = append(w.pending, p...); len(w.pending) < maxCorkedBytes {
		return len(p), nil
	}
	_, err := w.ReadWriteCloser.Write(w.pending)
	w.pending = w.pending[:0]
	return len(p), err
}

// cork holds writes back until uncork.
func (w *socket) cork() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.corked = true
}

func (w *socket) uncork() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	pending := w.pending
	w.corked, w.pending = false, nil
	_, err := w.ReadWriteCloser.Write(pending)
	return err
}

// RoundTrip inserts w under the connection that it upgrades.
func (w *socket) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := w.transport.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	if body, ok := response.Body.(io.ReadWriteCloser); ok && response.StatusCode == http.StatusSwitchingProtocols {
		w.ReadWriteCloser = body
		response.Body = w
	}
	return response, nil
}
