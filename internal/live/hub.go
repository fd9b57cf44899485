package live

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Limits bounds each client's subscriptions.
type Limits struct {
	MaxSubscriptions int
	MaxQueueBytes    int // of live events that wait for a stored answer
}

// Hub holds a node's subscriptions, and delivers new events to them.
type Hub struct {
	index       *Index
	memory      *budget.Monitor
	filterBytes *budget.Budget
	refusals    *refusal.Recorder
	workers     *wait.Group
	limits      atomic.Pointer[Limits]

	servedEvents, servedBytes, liveEvents prometheus.Counter
	openCount                             prometheus.Gauge

	mu      sync.Mutex
	clients map[*Client]struct{} // those that have subscribed
	feeds   []*Subscription      // replaced, never changed
}

// NewHub returns a hub in which all open filters may take maxFilterBytes. Call SetLimits before use.
func NewHub(memory *budget.Monitor, maxFilterBytes int64, refusals *refusal.Recorder, workers *wait.Group, registry prometheus.Registerer) *Hub {
	with := promauto.With(registry)
	newCounter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &Hub{
		index: NewIndex(), memory: memory, filterBytes: budget.New(memory.Root(), maxFilterBytes),
		refusals: refusals, workers: workers, clients: map[*Client]struct{}{},
		servedEvents: newCounter("perch_served_events_total", "Stored events sent to clients."),
		servedBytes:  newCounter("perch_served_bytes_total", "JSON bytes of the stored events sent to clients."),
		liveEvents:   newCounter("perch_live_deliveries_total", "New events sent to subscriptions."),
		openCount:    with.NewGauge(prometheus.GaugeOpts{Name: "perch_subscriptions", Help: "Open subscriptions."}),
	}
}

// SetLimits applies the limits from now on.
func (h *Hub) SetLimits(limits Limits) { h.limits.Store(&limits) }

// Publish delivers a new event to every subscription that matches it and may receive it.
func (h *Hub) Publish(e *nostr.Event) { h.index.Publish(e) }

// CloseMatching closes the subscriptions that an undeliverable event matches. getReason is called for each.
func (h *Hub) CloseMatching(e *nostr.Event, getReason func() nostr.Refusal) {
	h.index.Visit(e, func(s Subscriber) { s.(*Subscription).CloseWith(getReason()) })
}

// ListSubscriptions returns all open subscriptions.
func (h *Hub) ListSubscriptions() (all []*Subscription) {
	h.mu.Lock()
	clients := slices.Collect(maps.Keys(h.clients))
	h.mu.Unlock()
	for _, c := range clients {
		all = append(all, c.List()...)
	}
	return all
}

// RecordServed counts stored events on their way to a client, and returns their size.
func (h *Hub) RecordServed(events []*nostr.Event) int64 {
	bytes := nostr.SumSizes(events)
	h.servedEvents.Add(float64(len(events)))
	h.servedBytes.Add(float64(bytes))
	return bytes
}

// AddFeed makes the subscription one of ListFeeds until it closes.
func (h *Hub) AddFeed(sub *Subscription) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.feeds = append(slices.Clip(h.feeds), sub)
	context.AfterFunc(sub.Context(), func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.feeds = slices.DeleteFunc(slices.Clone(h.feeds), func(other *Subscription) bool { return other == sub })
	})
}

// ListFeeds returns the subscriptions by which other nodes follow this one. The caller must not change the slice.
func (h *Hub) ListFeeds() []*Subscription {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.feeds
}
