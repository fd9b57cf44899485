package budget

import (
	"maps"
	"slices"
	"time"

	"github.com/perch/perch/internal/refusal"
)

// Consumer is a client for which the node queues output. Its methods are called
// from any goroutine, and must not block.
type Consumer interface {
	Backlog() Backlog
	// Abandon drops the client at once, with all that is queued for it.
	Abandon()
}

// StatefulConsumer is a Consumer that holds memory even while its backlog is empty.
type StatefulConsumer interface {
	Consumer
	EstimateStateBytes() int
}

// Backlog is the bytes queued for a consumer. Events count in full, although most are shared with the store.
type Backlog struct {
	Stored int // of stored answers
	Other  int // of live events, replies and buffers
	Unsent int // at most, in the kernel
	// Since is when the consumer stopped keeping up; zero if it keeps up.
	Since time.Time
}

func (b Backlog) sumBytes() int { return b.Stored + b.Other + b.Unsent }

type slowConsumer struct {
	consumer Consumer
	Backlog
}

// Register lets the monitor abandon the consumer, until Unregister.
func (m *Monitor) Register(consumer Consumer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.consumers[consumer] = struct{}{}
}

// Unregister reports whether the consumer was still registered. A call to its methods may be in progress.
func (m *Monitor) Unregister(consumer Consumer) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, wasRegistered := m.consumers[consumer]
	delete(m.consumers, consumer)
	return wasRegistered
}

func (m *Monitor) listConsumers() []Consumer {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.AppendSeq(make([]Consumer, 0, len(m.consumers)), maps.Keys(m.consumers))
}

// listSlowConsumers returns those that stopped keeping up before that time.
func (m *Monitor) listSlowConsumers(before time.Time) (slow []slowConsumer) {
	for _, consumer := range m.listConsumers() {
		if backlog := consumer.Backlog(); !backlog.Since.IsZero() && backlog.Since.Before(before) {
			slow = append(slow, slowConsumer{consumer, backlog})
		}
	}
	return slow
}

func (m *Monitor) abandon(consumer Consumer, reason refusal.Reason) {
	if m.Unregister(consumer) {
		m.config.Refusals.Record(reason)
		consumer.Abandon()
	}
}
