package soak_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }

const (
	defaultDuration = 4 * time.Second
	slowLink        = 250 * time.Millisecond
	// maxFailures ends a run that has gone wrong.
	maxFailures = 10
)

// soak is a deployment under load, and the model that its answers are checked against.
type soak struct {
	*deployment
	t           *testing.T
	model       *model
	authors     []*nostr.SecretKey
	subscribers []*subscriber
	startedAt   time.Time
	duration    time.Duration
	slowdown    int // stretches every client's pauses

	mu       sync.Mutex
	counters map[string]int
	faultLog []string // the faults so far
}

// TestSoak runs every fault at least once, and goes on for PERCH_SOAK_DURATION.
// The seed fixes the choices of load and faults, but not their timing.
func TestSoak(t *testing.T) {
	t.Parallel()
	duration := readSetting(t, "PERCH_SOAK_DURATION", defaultDuration, time.ParseDuration)
	seed := readSetting(t, "PERCH_SOAK_SEED", 1, strconv.Atoi)
	t.Logf("running for %v with seed %d", duration, seed)
	s := &soak{
		deployment: startDeployment(t), t: t, model: &model{writes: map[nostr.ID]*write{}},
		startedAt: time.Now(), duration: duration, slowdown: 1, counters: map[string]int{},
	}
	if isRaceEnabled() {
		s.slowdown = 3 // all work is several times dearer
	}
	rng := rand.New(rand.NewPCG(uint64(seed), 0))
	stopLoad := s.startLoad(rng)
	defer stopLoad()
	memory := &memoryLog{}

	s.waitForRecovery()
	for round := 0; round == 0 || time.Since(s.startedAt) < duration; round++ {
		faults := s.listFaults(rng)
		rng.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		for _, f := range faults {
			if round > 0 && time.Since(s.startedAt) >= duration {
				break
			}
			s.injectFault(f)
			s.waitForRecovery()
			if duration >= longRun {
				memory.takeSample(s.listNodes(), time.Since(s.startedAt))
			}
		}
	}
	stopLoad()

	// With no write in flight, the archive's file must hold exactly what was acknowledged.
	s.archive.kill()()
	if !s.checkQuery(t.Context(), s.archive, s.archive.queryHTTP, fixture.Filter(`{"limit":%d}`, maxLimit)) {
		t.Error("the archive gave no complete answer after its last restart")
	}
	s.reportCounters()
	memory.expectNoGrowth(t, s.listNodes(), duration)
}

func readSetting[T any](t *testing.T, name string, fallback T, parse func(string) (T, error)) T {
	text := os.Getenv(name)
	if text == "" {
		return fallback
	}
	value, err := parse(text)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return value
}

func (s *soak) startLoad(rng *rand.Rand) (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var clients sync.WaitGroup
	start := func(client func(*rand.Rand)) {
		clientRNG := rand.New(rand.NewPCG(rng.Uint64(), rng.Uint64()))
		clients.Go(func() { client(clientRNG) })
	}
	for i := range writers * authorsPerWriter {
		s.authors = append(s.authors, fixture.Key(1+i))
	}
	// Half of the writers go straight to the archive, which so goes on changing while its link is broken.
	for i, authors := range slices.Collect(slices.Chunk(s.authors, authorsPerWriter)) {
		start(func(rng *rand.Rand) { s.runWriter(ctx, rng, authors, [][]*node{s.edges, {s.archive}}[i%2]) })
	}
	clients.Go(func() { s.sendBeacons(ctx) })
	for _, n := range s.listNodes() {
		start(func(rng *rand.Rand) { s.runReader(ctx, rng, n) })
		start(func(rng *rand.Rand) { s.runFaultyClients(ctx, rng, n) })
		for _, authors := range []int{2, 16} {
			l := &subscriber{node: n}
			s.subscribers = append(s.subscribers, l)
			start(func(rng *rand.Rand) { s.runSubscriber(ctx, rng, l, authors) })
		}
	}
	for _, n := range s.edges {
		start(func(rng *rand.Rand) { s.runReader(ctx, rng, n) })
		clients.Go(func() { s.watchBeacons(ctx, n) })
	}
	return func() { cancel(); clients.Wait() }
}

// fault is something that goes wrong for a while.
type fault struct {
	name        string
	maxDuration time.Duration
	begin       func() (end func())
}

// listFaults spares edge 1 every kill, and the archive those after the start of the
// run, since a process that is restarted cannot show a leak.
func (s *soak) listFaults(rng *rand.Rand) []fault {
	freeze := func(n *node) func() func() {
		return func() func() {
			n.process.Signal(syscall.SIGSTOP)
			return func() { n.process.Signal(syscall.SIGCONT) }
		}
	}
	killed, frozen, reloaded := pickRandom(rng, s.edges[1:]), pickRandom(rng, s.edges), pickRandom(rng, s.listNodes())
	faults := []fault{
		{"cut link", 5 * time.Second, s.link.Cut},
		{"slow link", 5 * time.Second, func() func() { return s.link.Slow(slowLink) }},
		// Past the bound, so that an edge that failed to notice would be caught.
		{"half-open link", maxStaleness + 3*time.Second, s.link.HalfOpen},
		{"SIGKILL of " + killed.name, 3 * time.Second, killed.kill},
		// Long enough for its peers to declare it dead.
		{"SIGSTOP of " + frozen.name, 9 * time.Second, freeze(frozen)},
		{"SIGSTOP of the archive", 5 * time.Second, freeze(s.archive)},
		{"SIGHUP of " + reloaded.name, time.Second, func() func() { reloaded.process.Reload(); return func() {} }},
	}
	if time.Since(s.startedAt) < s.duration/6 || len(s.faultLog) == 0 {
		faults = append(faults, fault{"SIGKILL of the archive", 3 * time.Second, s.archive.kill})
	}
	return faults
}

func (s *soak) injectFault(f fault) {
	length := min(f.maxDuration, s.duration/12)
	s.mu.Lock()
	s.faultLog = append(s.faultLog, fmt.Sprintf("%s for %v at %v", f.name, length.Round(time.Millisecond), s.elapsed()))
	s.mu.Unlock()
	s.incrementCounter("fault: " + f.name)
	end := f.begin()
	time.Sleep(length)
	end()
}

// waitForRecovery waits until the deployment has fully recovered, and audits each node.
func (s *soak) waitForRecovery() {
	recoveredAt := time.Now()
	s.waitUntil("every edge's feed is current", func() error {
		for _, n := range s.edges {
			if sent := n.beacon.Load(); sent == nil || sent.Before(recoveredAt) {
				return fmt.Errorf("%s passes on no beacon", n.name)
			}
		}
		return nil
	})
	s.waitUntil("the cluster is whole", s.checkFullMesh)
	for _, l := range s.subscribers {
		s.waitUntil("long subscriptions have all that they are due", func() error { return l.checkCaughtUp(s.model, recoveredAt) })
	}
	for _, n := range s.listNodes() {
		s.waitUntil("the whole archive can be read", func() error {
			if !s.checkQuery(s.t.Context(), n, n.queryHTTP, fixture.Filter(`{"limit":%d}`, maxLimit)) {
				return fmt.Errorf("%s gives no complete answer", n.name)
			}
			return nil
		})
	}
	s.model.prune(time.Now())
	time.Sleep(min(2*time.Second, s.duration/60)) // some load meets a healthy deployment too
}

func (s *soak) waitUntil(description string, check func() error) {
	for deadline := time.Now().Add(fixture.Timeout); ; time.Sleep(50 * time.Millisecond) {
		err := check()
		s.mu.Lock()
		failures := s.counters["failures"]
		s.mu.Unlock()
		switch {
		case failures >= maxFailures:
			s.t.FailNow()
		case err == nil:
			return
		case time.Now().After(deadline):
			s.fail("gave up waiting until %s: %v", description, err)
			s.t.FailNow()
		}
	}
}

func (s *soak) fail(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counters["failures"]++; s.counters["failures"] <= maxFailures {
		s.t.Errorf("at %v, after %q: %s", s.elapsed(), s.faultLog[max(0, len(s.faultLog)-2):], fmt.Sprintf(format, args...))
	}
}

func (s *soak) elapsed() time.Duration { return time.Since(s.startedAt).Round(time.Millisecond) }

func (s *soak) incrementCounter(description string) { s.addToCounter(description, 1) }

func (s *soak) addToCounter(description string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counters[description] += n
}

// reportCounters prints what the run did, and fails one that proved nothing.
func (s *soak) reportCounters() {
	for _, description := range slices.Sorted(maps.Keys(s.counters)) {
		s.t.Logf("%8d  %s", s.counters[description], description)
	}
	survivor := s.edges[0]
	metric := survivor.process.GetMetric
	hits := metric("perch_queries_total", `cache="hit"`)
	s.t.Logf("%s: %.0f of %.0f queries hit, %.0f evictions, %.0f entries from peers, %.0f slow readers dropped", survivor.name,
		hits, metric("perch_queries_total"), metric("perch_store_removed_events_total", `"evicted"`),
		metric("perch_cluster_entries_received_total"), metric("perch_refusals_total", `"slow_reader"`))
	if hits == 0 {
		s.t.Error("no answer came from the cache")
	}
	for _, description := range []string{"writes acknowledged", "complete answers checked", "events on long subscriptions"} {
		if s.counters[description] == 0 {
			s.t.Errorf("there were no %s", description)
		}
	}
}

// pause paces a client, and reports whether it should go on.
func (s *soak) pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d * time.Duration(s.slowdown)):
	}
	return ctx.Err() == nil
}

func pickRandom[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func isRaceEnabled() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
