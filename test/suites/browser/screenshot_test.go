package browser_test

import (
	"context"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/gossiptest"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/suites/browser"
	"github.com/perch/perch/test/workload"
)

// TestPictures takes screenshots of one of three clustered edges under generated traffic,
// on each screen and in each scheme. docs/dashboard.png is its desktop-light.png.
func TestPictures(t *testing.T) {
	outputDirectory := os.Getenv("PERCH_PICTURES")
	if outputDirectory == "" {
		t.Skip("set PERCH_PICTURES to a directory for the dashboard screenshots")
	}
	events := workload.Generate(workload.Config{Seed: 1, Events: 8000, Newest: time.Now().Unix() - 60})
	corpus := workload.NewCorpus(events)
	archive := mockrelay.Start(t, mockrelay.Options{Info: nostr.RelayInfo{Name: "mock archive"}, Hints: true, Sync: true})
	archive.Add(events...)

	var network gossiptest.Network
	var edges []*harness.Embedded
	var clusters []*gossip.Cluster
	var join []string
	for _, name := range []string{"edge-1", "edge-2", "edge-3"} {
		config := harness.NewConfig(archive.URL())
		config.PublicURL, config.CacheSize = "wss://relay.example.com", 7e6
		s := harness.StartEmbedded(t, config)
		cluster := s.JoinCluster(&network, name, join...)
		edges, clusters, join = append(edges, s), append(clusters, cluster), append(join, cluster.Addr())
	}
	mining := finder.DefaultConfig()
	mining.API.Enabled, mining.Checks.Enabled = false, false // nothing is dialled
	found, err := finder.New(mining, finder.Options{Store: edges[0].Catalog()})
	if err != nil {
		t.Fatal(err)
	}
	page := browser.Open(t, serveAdmin(edges[0], handlers.AdminConfig{Members: clusters[0].Members, Candidates: found.Candidates}).HTTP.URL)

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	for i := range 45 {
		clients.Go(func() {
			runClient(ctx, edges[i%len(edges)].Node, corpus.Popular(uint64(i)), time.Duration(i)*time.Second/2)
		})
	}
	const charted = `document.querySelector("#hit-rate .line")?.getAttribute("d").split("L").length`
	page.Wait(charted + ">= 10")
	if err := found.Cycle(ctx); err != nil {
		t.Fatal(err)
	}
	page.Wait(charted + ">= 24")
	for _, screen := range listScreens() {
		for _, scheme := range []string{"light", "dark"} {
			emulateScreen(page, screen, scheme)
			if err := os.WriteFile(filepath.Join(outputDirectory, screen.name+"-"+scheme+".png"), page.Screenshot(), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
}

// runClient connects after delay, then queries at a sinusoidally varying rate.
func runClient(ctx context.Context, node *edge.Node, queries *workload.Queries, delay time.Duration) {
	pause := func(d time.Duration) bool {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
		return ctx.Err() == nil
	}
	pause(delay)
	session, err := node.Open(netip.IPv6Loopback(), nil)
	if err != nil {
		return
	}
	defer session.Close()
	for _, filter := range queries.Mix(5000) {
		if !pause(time.Duration((90 + 25*math.Sin(float64(time.Now().Unix())/4)) * float64(time.Millisecond))) {
			return
		}
		_, _ = session.Query(ctx, []nostr.Filter{filter}) // a refusal shows in the picture
	}
}
