package cache

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/workload"
)

// getBenchWorkload has 100,000 events, or as many as PERCH_BENCH_EVENTS says.
func getBenchWorkload() workload.Config {
	cfg := workload.Config{Seed: 1, Events: 100_000, Unsigned: true}
	if n, err := strconv.Atoi(os.Getenv("PERCH_BENCH_EVENTS")); err == nil {
		cfg.Events = n
	}
	return cfg
}

func openFilledArchive(b *testing.B, dir string, events []*nostr.Event) *testStore {
	r := newTestStore(b, Config{Dir: dir})
	for batch := range slices.Chunk(events, 1000) {
		_, err := r.Commit(batch)
		fixture.Check(b, err)
	}
	return r
}

func getCPUTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	fixture.Check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// measureCPU runs f, which loops, and adds the CPU time: it holds on a busy machine.
func measureCPU(b *testing.B, f func()) {
	b.ReportAllocs()
	startedAt := getCPUTime(b)
	f()
	b.ReportMetric(float64(getCPUTime(b)-startedAt)/float64(b.N), "cpu-ns/op")
}

func runLoop(b *testing.B, step func(i int)) {
	measureCPU(b, func() {
		for i := 0; b.Loop(); i++ {
			step(i)
		}
	})
}

// BenchmarkRead has one reader for each of -cpu under Parallel.
func BenchmarkRead(b *testing.B) {
	corpus := workload.NewCorpus(workload.Generate(getBenchWorkload()))
	r := openFilledArchive(b, "", corpus.Events)
	defer r.Close()
	view := &View{Private: nostr.KindSet{Kinds: []nostr.Kind{4, 1059}}}
	for _, shape := range slices.Concat(workload.Shapes(), workload.AwkwardShapes()) {
		queries, filters := corpus.Uniform(1), make([]nostr.Filter, 256)
		for i := range filters {
			filters[i] = queries.Next(shape)
		}
		b.Run("Query/"+shape.Name, func(b *testing.B) {
			var events []*nostr.Event
			runLoop(b, func(i int) { events, _ = r.Query(events[:0], &filters[i%len(filters)], view) })
		})
		b.Run("Count/"+shape.Name, func(b *testing.B) {
			runLoop(b, func(i int) { r.count(filters[i%len(filters):][:1], view) })
		})
		b.Run("Parallel/"+shape.Name, func(b *testing.B) {
			measureCPU(b, func() {
				b.RunParallel(func(pb *testing.PB) {
					var events []*nostr.Event
					for i := rand.IntN(len(filters)); pb.Next(); i++ {
						events, _ = r.Query(events[:0], &filters[i%len(filters)], view)
					}
				})
			})
		})
	}
}

// reissueEvent is e as a later or another author's event. Its JSON stays, which the store does not
// mind.
func reissueEvent(e *nostr.Event, by, version int) *nostr.Event {
	again := *e
	again.PubKey, again.CreatedAt = makePubKey(by), e.CreatedAt+int64(version)
	again.ID = sha256.Sum256(fmt.Append(nil, by, version))
	return &again
}

// BenchmarkLargeEvents works with follow lists of 450 kB that name the workload's authors.
func BenchmarkLargeEvents(b *testing.B) {
	const lists, follows = 50, 6160
	r := openFilledArchive(b, b.TempDir(), workload.Generate(getBenchWorkload()))
	defer r.Close()
	keys := workload.NewKeys(getBenchWorkload().Seed, follows)
	var followed []string
	for i := range follows {
		followed = append(followed, "p", keys.PubKey(i).String())
	}
	list, version := makeEvent(0, 3, workload.DefaultNewest, "", followed...), 0
	replace := func(int) {
		version++
		r.expectOutcome(Stored, reissueEvent(list, version%lists, version))
	}
	for i := range lists {
		replace(i)
	}
	followers := fixture.Filter(`{"kinds":[3],"#p":["%s"],"limit":%d}`, keys.PubKey(0), lists)
	var events []*nostr.Event
	queryByID := func(int) { events, _ = r.Query(events[:0], &followers, nil) }

	b.Run("replace", func(b *testing.B) { runLoop(b, replace) })
	b.Run("query", func(b *testing.B) { runLoop(b, queryByID) })
	b.Run("query-while-replacing", func(b *testing.B) {
		var writer sync.WaitGroup
		var stop atomic.Bool
		writer.Go(func() {
			for !stop.Load() {
				replace(0)
			}
		})
		var latencies []time.Duration
		for b.Loop() {
			time.Sleep(50 * time.Microsecond) // or nearly all would fall between two writes
			startedAt := time.Now()
			queryByID(0)
			latencies = append(latencies, time.Since(startedAt))
		}
		stop.Store(true)
		writer.Wait()
		slices.Sort(latencies)
		b.ReportMetric(float64(latencies[len(latencies)*99/100].Microseconds()), "p99-µs")
	})
	b.Run("add", func(b *testing.B) {
		runLoop(b, func(i int) { r.expectOutcome(Stored, reissueEvent(list, lists+i, 0)) })
	})
	b.Run("non-recipient-deletes-wrap", func(b *testing.B) {
		wrap := makeEvent(alice, 1059, 100, "", followed...)
		r.insert(wrap)
		deletion := makeEvent(bob, 5, 100, "", slices.Repeat([]string{"e", wrap.ID.String()}, follows)...)
		runLoop(b, func(i int) { r.expectOutcome(Stored, reissueEvent(deletion, bob, 1<<30+i)) })
	})
}

// BenchmarkPutUnderPressure has a budget for about a third of the workload.
func BenchmarkPutUnderPressure(b *testing.B) {
	events := workload.Generate(getBenchWorkload())
	budget := int64(len(events)) * 400
	r := newTestStore(b, Config{Dir: b.TempDir(), Role: RoleCache, Budget: budget})
	defer r.Close()
	put := func(i int) {
		r.clock.Store(startTime + int64(i/len(events))*halfLife)
		r.Put(events[i%len(events)], Source{Archives: 1}, false)
		r.Evict(budget)
	}
	filled := len(events) / 2
	for i := range filled {
		put(i)
	}
	runLoop(b, func(i int) { put(filled + i) })
}

func BenchmarkCompact(b *testing.B) {
	r := openFilledArchive(b, b.TempDir(), workload.Generate(getBenchWorkload()))
	defer r.Close()
	runLoop(b, func(int) { fixture.Check(b, r.db.Compact(b.Context())) })
}

func getHeapBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkOpen also sets the store's account of its memory against the heap.
func BenchmarkOpen(b *testing.B) {
	dir := b.TempDir()
	fixture.Check(b, openFilledArchive(b, dir, workload.Generate(getBenchWorkload())).Close())
	before := getHeapBytes()
	for b.Loop() {
		startedAt := getCPUTime(b)
		r := newTestStore(b, Config{Dir: dir})
		b.StopTimer()
		b.ReportMetric(float64(getCPUTime(b)-startedAt), "cpu-ns/op")
		heap, stats := getHeapBytes()-before, r.Stats()
		b.ReportMetric(float64(stats.EventBytes)/1e6, "JSON-MB")
		b.ReportMetric(heap/1e6, "heap-MB")
		b.ReportMetric(float64(stats.Bytes)/1e6, "counted-MB")
		b.ReportMetric(100*float64(stats.IndexBytes)/float64(stats.EventBytes), "index-%")
		fixture.Check(b, r.Close())
		b.StartTimer()
	}
}
