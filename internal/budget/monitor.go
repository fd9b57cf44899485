package budget

import (
	"context"
	"log/slog"
	"math"
	runtimemetrics "runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Pressure says how near the process is to its memory limit.
type Pressure int32

// The values of perch_memory_pressure.
const (
	Normal Pressure = iota
	Short           // the slowest consumers are dropped
	Full            // all slow consumers are dropped, and new work is refused
)

const (
	// Memory is Short from limit/marginDivisor below the limit, and Full from as far
	// above it. The limit is the garbage collector's, which leaves a reserve.
	marginDivisor = 16
	// minClientBytes, and a quarter of the store's size, is available to clients under any limit.
	minClientBytes = 24 << 20
	// Memory is measured again before it could become Short at maxGrowthPerSecond.
	maxGrowthPerSecond = 1 << 30
	minPollInterval    = 10 * time.Millisecond
	// maxLongLivedWhileShort is the open count from which AdmitLongLived refuses while memory is Short.
	maxLongLivedWhileShort = 256
)

// Config is what a Monitor depends on. Only ReadSocketMemory may be nil.
type Config struct {
	ReadMemory       func() (used, limit int64)
	ReadSocketMemory func() int64
	Now              func() time.Time
	Log              *slog.Logger
	Refusals         *refusal.Recorder
}

// Monitor enforces the overall memory limit. The budgets do not all fit in memory at
// once, and none can tell whether a queued event is shared with the store.
type Monitor struct {
	config    Config
	limit     int64
	root      *Budget
	pressure  atomic.Int32
	fullSince atomic.Pointer[time.Time] // nil unless memory is Full
	isShort   wait.Signal

	// The start and end of the latest completed turnover; see ReportTurnover.
	turnoverStart, turnoverEnd atomic.Pointer[time.Time]
	turnedOver                 wait.Signal

	mu        sync.Mutex
	consumers map[Consumer]struct{}
}

// NewMonitor returns a monitor that reports Normal until Run is called.
func NewMonitor(config Config) *Monitor {
	_, limit := config.ReadMemory()
	return &Monitor{
		config: config, limit: limit, root: New(nil, math.MaxInt64), consumers: map[Consumer]struct{}{},
		isShort: wait.NewSignal(), turnedOver: wait.NewSignal(),
	}
}

// Run measures memory and sheds load until ctx ends.
func (m *Monitor) Run(ctx context.Context, cache Cache) {
	var loops sync.WaitGroup
	loops.Go(func() { m.runShedding(ctx, cache) })
	loops.Go(func() { m.runTurnoverChecks(ctx) })
	defer loops.Wait()
	// Shedding has its own goroutine, since a burst can fill the memory during one garbage collection.
	for interval := minPollInterval; wait.For(ctx, interval); {
		pressure, excess := m.measurePressure(cache, m.listSlowConsumers(time.Now().Add(-minConsumerLag)))
		if pressure != Full {
			m.fullSince.Store(nil)
		} else if !m.IsFull() {
			m.fullSince.Store(new(m.config.Now()))
		}
		if m.pressure.Store(int32(pressure)); pressure == Normal {
			m.root.SetLimit(math.MaxInt64)
		} else {
			m.root.SetLimit(m.limit)
			m.isShort.Raise()
		}
		spare := min(max(-excess, 0), maxGrowthPerSecond)
		interval = max(time.Duration(spare)*time.Second/maxGrowthPerSecond, minPollInterval)
	}
}

// Limit returns the process's memory limit at start.
func (m *Monitor) Limit() int64 { return m.limit }

// Root returns the node's budget. It is held to Limit only while memory is Short,
// since an event that is queued for many clients is charged once for each.
func (m *Monitor) Root() *Budget { return m.root }

// Pressure returns the result of the latest measurement.
func (m *Monitor) Pressure() Pressure { return Pressure(m.pressure.Load()) }

// IsShort reports whether optional buffers should be released.
func (m *Monitor) IsShort() bool { return m.Pressure() >= Short }

// IsFull reports whether work that allocates should be refused.
func (m *Monitor) IsFull() bool { return m.Pressure() == Full }

// AdmitLongLived decides on one more of something that cannot be shed cheaply, of which openCount exist.
func (m *Monitor) AdmitLongLived(openCount int64) error {
	if m.IsFull() || (m.IsShort() && openCount >= maxLongLivedWhileShort) {
		return m.Refuse()
	}
	return nil
}

// Refuse records and returns the refusal of work for lack of memory.
func (m *Monitor) Refuse() nostr.Refusal {
	return m.config.Refusals.Refuse(refusal.NoMemory, nostr.PrefixError, "the node is short of memory; try again")
}

// WaitUntilNotFull returns once memory is not Full, or ctx has ended.
func (m *Monitor) WaitUntilNotFull(ctx context.Context) {
	for m.IsFull() && wait.For(ctx, 10*minPollInterval) {
		continue
	}
}

// GetShortThreshold returns the use from which memory is Short, for a store of storeBytes.
func (m *Monitor) GetShortThreshold(storeBytes int64) int64 {
	return getShortThreshold(m.limit, storeBytes)
}

func getShortThreshold(limit, storeBytes int64) int64 {
	return max(limit-limit/marginDivisor, storeBytes+storeBytes/4+minClientBytes)
}

// measurePressure also returns the bytes by which use exceeds the Short threshold.
func (m *Monitor) measurePressure(cache Cache, slow []slowConsumer) (pressure Pressure, excess int64) {
	used, limit := m.config.ReadMemory()
	var socketBytes int64
	for _, consumer := range slow {
		socketBytes += int64(consumer.Unsent)
	}
	if m.config.ReadSocketMemory != nil {
		socketBytes = max(socketBytes, m.config.ReadSocketMemory())
	}
	switch excess = used + socketBytes - getShortThreshold(limit, cache.GetUsedBytes()); {
	case excess > 2*(limit/marginDivisor):
		return Full, excess
	case excess > 0:
		return Short, excess
	}
	return Normal, excess
}

// ReadRuntimeMemory returns what the Go runtime needed at its last collection, and
// its limit. A burst shows sooner in that the runtime cannot keep to the limit.
func ReadRuntimeMemory() (used, limit int64) {
	samples := []runtimemetrics.Sample{
		{Name: "/gc/gomemlimit:bytes"}, {Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	runtimemetrics.Read(samples)
	getValue := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	limit, live, mapped := getValue(0), getValue(1), getValue(2)-getValue(5)
	overhead := mapped - getValue(3) - getValue(4)
	used = live + overhead
	if margin := limit / marginDivisor; mapped-limit > margin/2 { // up to the limit, uncollected garbage is normal
		used = max(used, mapped-margin)
	}
	return used, limit
}
