package edge_test

import (
	"cmp"
	"os"
	"runtime"
	"strconv"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
)

// BenchmarkOpenSync reconciles over a whole store of 5 million small events,
// which take about 4 GB, or of as many as PERCH_BENCH_EVENTS says.
func BenchmarkOpenSync(b *testing.B) {
	requestedSize, _ := strconv.Atoi(os.Getenv("PERCH_BENCH_EVENTS"))
	size := cmp.Or(requestedSize, 5_000_000)
	node := startNode(b, edge.Config{CacheSize: 1 << 40, Limits: edge.Limits{NoRateLimit: true, MaxSyncItems: size}})
	kinds := []nostr.Kind{1, 7, 1, 6, 7}
	var batch []*nostr.Event
	for i := range size {
		draft := nostr.Draft{Kind: kinds[i%len(kinds)], CreatedAt: baseTime + int64(i/3)}
		if batch = append(batch, draft.Unsigned(nostr.PubKey{byte(i), byte(i>>8) % 16})); len(batch) == 1000 || i == size-1 {
			if _, err := node.Store().Commit(batch); err != nil {
				b.Fatal(err)
			}
			batch = batch[:0]
		}
	}
	if cachedCount := node.Store().Stats().Events; cachedCount != size {
		b.Fatalf("the store holds %d of %d events", cachedCount, size)
	}

	c, opening := connect(b, node), negentropy.NewSet([]negentropy.Item{{CreatedAt: baseTime}}).Open()
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	for b.Loop() {
		if _, err := c.OpenSync(b.Context(), "all", nostr.All(), opening); err != nil {
			b.Fatal(err)
		}
	}
	runtime.ReadMemStats(&after)
	b.ReportMetric(float64(after.TotalAlloc-before.TotalAlloc)/float64(b.N*size), "B/event")
}
