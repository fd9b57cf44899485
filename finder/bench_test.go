package finder

import (
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/workload"
)

func cpuTime(r *testFinder) time.Duration {
	var usage syscall.Rusage
	fixture.Check(r.tb, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func workloadEvents(testing.TB) []*nostr.Event {
	return workload.Generate(workload.Config{Seed: 1, Events: 100_000, Unsigned: true})
}

// hintedEvents is the hard case, which the workload lacks: every event names two of 5,000 relays.
func hintedEvents(testing.TB) (events []*nostr.Event) {
	urls := newURLs("r", 5000)
	pick := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), 1.1, 1, uint64(len(urls)-1))
	for i := range 20_000 {
		key := fixture.Key(i % 1000)
		id := key.PubKey().String()
		events = append(events, fixture.Event(key, 1, int64(i), "a reply",
			[]string{"e", id, urls[pick.Uint64()], "root"}, []string{"p", id, urls[pick.Uint64()]}))
	}
	return events
}

// BenchmarkMine times a first cycle over a full store, saving included.
func BenchmarkMine(b *testing.B) {
	for _, c := range []struct {
		name   string
		events func(testing.TB) []*nostr.Event
	}{{"workload", workloadEvents}, {"real", fixture.RealEvents}, {"hinted", hintedEvents}} {
		b.Run(c.name, func(b *testing.B) {
			r := newTestFinder(b, "")
			r.putEvents(1, c.events(b)...)
			var spent time.Duration
			for b.Loop() {
				start := cpuTime(r)
				fixture.Check(r.tb, r.Cycle(b.Context()))
				spent += cpuTime(r) - start
				b.StopTimer()
				for key := range r.readState() {
					fixture.Check(r.tb, r.store.DeleteState(key))
				}
				r.restart()
				b.StartTimer()
			}
			b.ReportMetric(float64(b.N*r.store.Stats().Events)/spent.Seconds(), "events/cpu-s")
		})
	}
}

// BenchmarkIdleCycle shows that a cycle with nothing new costs the same, however much is held.
func BenchmarkIdleCycle(b *testing.B) {
	for _, size := range []string{"small", "large"} {
		b.Run(size, func(b *testing.B) {
			r := newTestFinder(b, "")
			if r.storeNote(1, "wss://a.org"); size == "large" {
				r.putEvents(1, append(workloadEvents(b), hintedEvents(b)...)...)
			}
			candidates := len(r.runCycle())
			for b.Loop() {
				fixture.Check(r.tb, r.Cycle(b.Context()))
			}
			b.ReportMetric(float64(candidates), "candidates")
		})
	}
}
