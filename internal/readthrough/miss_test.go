package readthrough

import (
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

// startTestUpstream returns an upstream of one archive, once its feed is up.
func startTestUpstream(t *testing.T, archiveURL string, registry *prometheus.Registry) *upstream {
	const cacheBytes = 16 << 20
	env := &backend.Env{
		Started: time.Now(), Now: time.Now, Log: slog.New(slog.DiscardHandler), Verifier: verify.New(), Workers: wait.NewGroup(),
		Memory: budget.NewMonitor(budget.Config{ReadMemory: fixture.NewMemory(0).Read}), Refusals: refusal.NewRecorder(registry),
	}
	env.Hub = live.NewHub(env.Memory, cacheBytes, env.Refusals, env.Workers, registry)
	env.Store = fixture.Must(cache.Open(cache.Config{Role: cache.RoleCache, Archives: AllArchives(1), Budget: cacheBytes, Now: time.Now, Log: env.Log}))
	env.Settings.Store(&backend.Settings{
		CacheSize: cacheBytes, Archives: []backend.Archive{{URL: archiveURL}},
		Timing: backend.Timing{MaxAge: time.Hour, ArchiveTimeout: fixture.Timeout, FeedCheck: time.Hour},
	})
	b := NewBackend(env, NewMetrics(registry), archiveclient.NewMetrics(registry))
	t.Cleanup(func() {
		env.Workers.Stop()
		b.Close()
		env.Workers.Wait()
		fixture.Check(t, env.Store.Close())
	})
	up := b.upstream.Load()
	fixture.WaitUntil(t, "the feed is up", up.archives[0].FeedUp)
	return up
}

func TestConcurrentMissesShareOneFetchAndReleaseItsBudget(t *testing.T) {
	const authorCount, clientCount = 20, 16
	relay, registry := mockrelay.Start(t, mockrelay.Options{}), prometheus.NewRegistry()
	var events []*nostr.Event
	for i := range authorCount {
		events = append(events, fixture.Event(fixture.Key(i+1), 1, 1000, ""))
	}
	relay.Add(events...)
	f := startTestUpstream(t, relay.URL(), registry)
	for _, e := range events {
		filter := fixture.Filter(`{"authors":[%q],"kinds":[1],"limit":10}`, e.PubKey)
		var clients sync.WaitGroup
		for range clientCount {
			clients.Go(func() {
				result := f.resolve(t.Context(), &filter, AllArchives(1), nil)
				if result.Hints != nostr.Finish || !slices.Equal(fixture.IDs(result.Events), []nostr.ID{e.ID}) {
					t.Errorf("hints %v, failures %v, events:\n%s", result.Hints, result.Failures, fixture.Lines(result.Events))
				}
			})
		}
		clients.Wait()
	}
	f.Close()
	if count := fixture.Metric(t, registry, "perch_fetches_total"); count != authorCount {
		t.Errorf("%v fetches, expected %d", count, authorCount)
	}
	if used := f.backend.Memory.Root().Used(); used != 0 {
		t.Errorf("%d bytes of the node's budget are still reserved", used)
	}
}
