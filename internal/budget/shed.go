package budget

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
)

const (
	// minConsumerLag is the lag from which a consumer counts as slow.
	minConsumerLag = 100 * time.Millisecond
	// HeavyBytes is the memory from which a client counts as heavy.
	HeavyBytes = 64 << 10
	// Memory is often Full only because of work in progress. So clients that keep up are
	// dropped only after heavyTimeout if heavy, and else after lightTimeout, which outlasts a fetch.
	heavyTimeout, lightTimeout = 2 * time.Second, 20 * time.Second
	// turnoverGrace is how long a consumer may take, however fast the cache turns over.
	turnoverGrace = time.Second
)

// Cache is the node's store, as far as the monitor may shrink it.
type Cache interface {
	GetUsedBytes() int64
	// ShrinkBudget lowers the cache's budget by bytes, or raises it again if bytes is negative,
	// keeping the total reduction within maxFraction of it. It returns the bytes freed.
	ShrinkBudget(bytes int64, maxFraction float64) (freed int64)
}

// runShedding frees memory while it is Short, and returns it to the cache afterwards.
func (m *Monitor) runShedding(ctx context.Context, cache Cache) {
	regrow := time.NewTicker(heavyTimeout)
	defer regrow.Stop()
	warning, escalation := rate.Sometimes{Interval: time.Minute}, rate.Sometimes{Interval: heavyTimeout / 4}
	collectGarbage := func() {
		wait.For(ctx, minPollInterval) // for the dropped clients' goroutines to exit
		runtime.GC()
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-regrow.C:
			if _, excess := m.measurePressure(cache, nil); excess < 0 && !m.IsShort() {
				cache.ShrinkBudget(excess/2, 1)
			}
			continue
		case <-m.isShort:
		}
		slow := m.listSlowConsumers(time.Now().Add(-minConsumerLag))
		switch pressure, excess := m.measurePressure(cache, slow); {
		case pressure == Full && cache.ShrinkBudget(excess, 0.25) > 0, pressure != Normal && len(slow) > 0:
			m.dropSlowest(slow, pressure)
			collectGarbage()
		case pressure == Full:
			escalation.Do(func() {
				m.shedWhileFull(cache, excess)
				collectGarbage() // a node that refuses work allocates too little to trigger a collection
			})
		default:
			continue
		}
		warning.Do(func() { m.config.Log.Warn("memory is short, so clients are being shed", "limit_bytes", m.limit) })
	}
}

// dropSlowest abandons the consumers with the largest and oldest backlogs.
// Several often share the same events, so dropping one would free nothing.
func (m *Monitor) dropSlowest(slow []slowConsumer, pressure Pressure) {
	now := time.Now()
	getCost := func(s slowConsumer) float64 { return float64(s.sumBytes()) * min(now.Sub(s.Since).Seconds(), 1) }
	var maxCost float64
	for _, s := range slow {
		maxCost = max(maxCost, getCost(s))
	}
	for _, s := range slow {
		if pressure == Full || getCost(s) >= maxCost/4 {
			m.abandon(s.consumer, refusal.HoldingMemory)
		}
	}
}

// shedWhileFull frees bytes of a memory that stays Full: from heavy clients, then the cache, then any clients.
func (m *Monitor) shedWhileFull(cache Cache, bytes int64) {
	since := m.fullSince.Load()
	if since == nil || m.config.Now().Sub(*since) < heavyTimeout {
		return
	}
	if bytes -= m.dropHeaviest(bytes, HeavyBytes); bytes > 0 {
		bytes -= cache.ShrinkBudget(bytes, 0.75)
	}
	if m.config.Now().Sub(*since) >= lightTimeout {
		m.dropHeaviest(bytes, 0)
	}
}

// dropHeaviest abandons the largest stateful consumers of at least minBytes, until bytes are freed.
func (m *Monitor) dropHeaviest(bytes int64, minBytes int) (freed int64) {
	type sized struct {
		consumer Consumer
		bytes    int
	}
	var all []sized
	for _, consumer := range m.listConsumers() {
		if stateful, ok := consumer.(StatefulConsumer); ok {
			all = append(all, sized{consumer, stateful.EstimateStateBytes() + consumer.Backlog().sumBytes()})
		}
	}
	slices.SortFunc(all, func(a, b sized) int { return cmp.Compare(b.bytes, a.bytes) })
	for i := 0; i < len(all) && freed < bytes && all[i].bytes >= minBytes; i++ {
		m.abandon(all[i].consumer, refusal.HoldingMemory)
		freed += int64(all[i].bytes)
	}
	return freed
}

// ReportTurnover says that the cache has evicted another fixed share of its size. A queued
// answer keeps evicted events in memory, so a consumer whose answer outlasts a turnover is dropped.
func (m *Monitor) ReportTurnover() {
	m.turnoverStart.Store(m.turnoverEnd.Swap(new(time.Now())))
	m.turnedOver.Raise()
}

func (m *Monitor) runTurnoverChecks(ctx context.Context) {
	for m.turnedOver.Await(ctx) {
		start := m.turnoverStart.Load()
		if start == nil || !wait.For(ctx, turnoverGrace) {
			continue
		}
		for _, s := range m.listSlowConsumers(*start) {
			if s.Stored > 0 {
				m.abandon(s.consumer, refusal.StaleAnswer)
			}
		}
	}
}
