// Package watched lets a node drop the client of an HTTP response that is slow
// to read it, when memory is short.
package watched

import (
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
)

// compressorBytes is about what a compressor holds while its client is waited for.
const compressorBytes = 1 << 20

// A response is the budget.Consumer of one request.
type response struct {
	http.ResponseWriter

	mu         sync.Mutex
	backlog    budget.Backlog
	isFinished bool
}

// Serve calls next with a ResponseWriter that the node watches.
func Serve(node *edge.Node, w http.ResponseWriter, next func(http.ResponseWriter)) {
	r := &response{ResponseWriter: w}
	node.Memory().Register(r)
	defer func() {
		node.Memory().Unregister(r)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.isFinished = true
	}()
	next(r)
}

// SetStoredBytes records that the response under w retains that many bytes of stored events until it ends.
func SetStoredBytes(w http.ResponseWriter, bytes int) {
	switch w := w.(type) {
	case *response:
		w.mu.Lock()
		defer w.mu.Unlock()
		w.backlog.Stored = bytes
	case interface{ Unwrap() http.ResponseWriter }:
		SetStoredBytes(w.Unwrap(), bytes)
	}
}

func (r *response) Write(p []byte) (int, error) {
	r.beginWrite(len(p))
	defer r.endWrite()
	return r.ResponseWriter.Write(p)
}

func (r *response) FlushError() error {
	r.beginWrite(0)
	defer r.endWrite()
	return http.NewResponseController(r.ResponseWriter).Flush()
}

func (r *response) beginWrite(buffered int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.backlog.Stored > 0 && r.Header()["Content-Encoding"] != nil { // else the encoding is another server's
		buffered += compressorBytes
	}
	if r.backlog.Unsent, r.backlog.Other = netconn.MaxUnsentBytes, buffered; r.backlog.Since.IsZero() {
		r.backlog.Since = time.Now()
	}
}

// endWrite ends the wait of a stream, which may now be idle for long.
func (r *response) endWrite() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.backlog.Stored == 0 {
		r.backlog = budget.Backlog{}
	}
}

// SetWriteDeadline cannot undo Abandon.
func (r *response) SetWriteDeadline(deadline time.Time) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isFinished {
		return os.ErrDeadlineExceeded
	}
	return http.NewResponseController(r.ResponseWriter).SetWriteDeadline(deadline)
}

func (r *response) Unwrap() http.ResponseWriter { return r.ResponseWriter }

func (r *response) Backlog() budget.Backlog {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.backlog
}

func (r *response) Abandon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.isFinished { // else the connection may be serving its next request
		r.isFinished = true
		_ = http.NewResponseController(r.ResponseWriter).SetWriteDeadline(time.Now())
	}
}
