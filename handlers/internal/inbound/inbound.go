// Package inbound budgets the memory in messages and headers that clients send.
package inbound

import (
	"net/netip"
	"sync"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/quota"
)

const (
	// FreeMessageBytes is the part of each message that needs no reservation.
	FreeMessageBytes = 4 << 10

	// The budget for messages is the memory limit divided by memoryDivisor, within
	// these bounds. It always fits minMessageCount messages of the largest size.
	memoryDivisor      = 12
	minBytes, maxBytes = 16 << 20, 64 << 20
	minMessageCount    = 4
)

// Budget is a class budget, with a child of half its limit for each client that has a reservation.
type Budget struct {
	budget.Budget
	getLimit func() int64

	mu      sync.Mutex
	clients map[netip.Prefix]*budget.Budget
}

// New returns a budget with a fixed limit. The limit of root, which may be nil, does not apply
// to it: an event queued for many clients is charged to root once for each of them.
func New(root *budget.Budget, limit int64) *Budget {
	b := &Budget{getLimit: func() int64 { return limit }, clients: map[netip.Prefix]*budget.Budget{}}
	b.Init(root, limit, limit)
	return b
}

// NewForMessages returns the budget for WebSocket messages and request bodies. Each
// is copied several times, so the limit is lowered as soon as memory is short.
func NewForMessages(node *edge.Node) *Budget {
	memory := node.Memory()
	shortLimit := int64(minMessageCount * node.Limits().MaxMessage)
	normalLimit := max(min(memory.Limit()/memoryDivisor, maxBytes), minBytes, shortLimit)
	limits := [...]int64{budget.Normal: normalLimit, budget.Short: shortLimit, budget.Full: 0}
	b := New(memory.Root(), normalLimit)
	b.getLimit = func() int64 { return limits[memory.Pressure()] }
	return b
}

// Reservation is the bytes reserved for one message. It is not safe for concurrent use.
type Reservation struct {
	class  *Budget
	client netip.Prefix // zero if only the limit of the class applies
	bytes  int64
}

// NewReservation returns an empty reservation. If isLimited, it counts against the limit of client.
func (b *Budget) NewReservation(client netip.Addr, isLimited bool) Reservation {
	if !isLimited {
		return Reservation{class: b}
	}
	return Reservation{class: b, client: quota.GetPrefix(client.Unmap())}
}

// Grow raises the reservation to at least size bytes, unless that would exceed a limit.
func (r *Reservation) Grow(size int) bool {
	increase, class := int64(size)-r.bytes, r.class
	if increase <= 0 {
		return true
	}
	class.mu.Lock()
	defer class.mu.Unlock()
	client := class.clients[r.client]
	if client == nil {
		client = budget.New(&class.Budget, 0)
	}
	limit := class.getLimit()
	if class.SetLimit(limit); r.client.IsValid() {
		limit /= 2
	}
	if client.SetLimit(limit); !client.TryReserve(increase) {
		return false
	}
	class.clients[r.client], r.bytes = client, int64(size)
	return true
}

// Release empties the reservation, which may then be used again.
func (r *Reservation) Release() {
	if r.bytes == 0 {
		return
	}
	r.class.mu.Lock()
	defer r.class.mu.Unlock()
	client := r.class.clients[r.client]
	if client.Release(r.bytes); client.Used() == 0 {
		delete(r.class.clients, r.client)
	}
	r.bytes = 0
}
