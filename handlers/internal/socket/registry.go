package socket

import (
	"maps"
	"slices"
	"sync"
)

// registry is the set of open connections.
type registry struct {
	mu        sync.Mutex
	conns     map[*conn]struct{}
	closed    bool
	openConns sync.WaitGroup
}

// add reports false after close.
func (r *registry) add(c *conn) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return false
	}
	r.conns[c] = struct{}{}
	r.openConns.Add(1)
	return true
}

func (r *registry) remove(c *conn) {
	r.mu.Lock()
	delete(r.conns, c)
	r.mu.Unlock()
	r.openConns.Done()
}

// close admits no more connections, and returns those that are open. It may be called repeatedly.
func (r *registry) close() []*conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return slices.Collect(maps.Keys(r.conns))
}
