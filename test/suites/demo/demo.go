package main

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/client"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/workload"
)

const (
	edgeCount   = 3
	sampleQuery = "/v1/query?kinds=1&limit=20"
	sampleSize  = 20
)

func runDemo(r *runner, s settings, out io.Writer) {
	fmt.Fprintf(out, "Loading %d generated events into an archive, and starting %d edges.\n", s.events, edgeCount)
	events := workload.Generate(workload.Config{Seed: 1, Events: s.events, Newest: time.Now().Add(-time.Hour).Unix()})
	archive := harness.NewProcess(r, "--name", "perch demo")
	harness.ImportEvents(r, archive.DataDir, events...)
	edges := startEdges(r, archive.Start())
	waitForPeerHits(r, edges[0], edges[1])

	fmt.Fprintf(out, "\nGET %s\n", sampleQuery)
	printQueryResult(r, out, "edge 1", edges[0])
	printQueryResult(r, out, "edge 1, again", edges[0])
	fixture.WaitUntil(r, "edge 2 has the entries of edge 1", func() bool {
		return r.ctx.Err() != nil || edges[1].GetMetric("perch_store_events") >= sampleSize && edges[0].GetMetric("perch_cluster_peer_lag_entries") == 0
	})
	printQueryResult(r, out, "edge 2, never asked", edges[1])

	fmt.Fprintf(out, "\narchive  %-21s  http://%s\n", archive.URL, archive.AdminAddr)
	for i, edge := range edges {
		fmt.Fprintf(out, "edge %d   %-21s  http://%s\n", i+1, edge.URL, edge.AdminAddr)
	}
	fmt.Fprintf(out, "\nDashboard: http://%s\nTry: curl -i '%s'\n", edges[0].AdminAddr, edges[0].HTTP.URL+sampleQuery)
	fmt.Fprintf(out, "\nTraffic runs for %s, or until Ctrl-C.\n", s.duration)

	var t traffic
	err := t.run(r.ctx, s.duration, edges, workload.NewCorpus(events))
	fmt.Fprintf(out, "\n%d queries answered, %d notes published, %d live deliveries.\n", t.queries.Load(), t.notes.Load(), t.deliveries.Load())
	fixture.Check(r, err)
}

// startEdges returns edges of the archive that are each connected to all the others.
func startEdges(r *runner, archive *harness.Process) (edges []*harness.Process) {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // never fails
	for range edgeCount {
		flags := []string{"--archive", archive.URL, "--cache-size", "64MiB", "--gossip-listen", "127.0.0.1:0", "--cluster-key", hex.EncodeToString(key)}
		flags = append(flags, "--archive-timeout", fixture.Timeout.String()) // a timed-out write would end the demo
		for _, peer := range edges {
			flags = append(flags, "--join", peer.GossipAddr)
		}
		edges = append(edges, harness.StartProcess(r, flags...))
	}
	fixture.WaitUntil(r, "the edges have found each other", func() bool {
		return !slices.ContainsFunc(edges, func(edge *harness.Process) bool { return edge.GetMetric("perch_cluster_peer_connected") < edgeCount-1 })
	})
	return edges
}

// waitForPeerHits waits until what one edge fetches is a hit on the other. An edge
// trusts only what its peers fetched well after its own feed came up.
func waitForPeerHits(r *runner, fetcher, peer *harness.Process) {
	attempt := 0
	fixture.WaitUntil(r, "an edge trusts what its peer fetches", func() bool {
		attempt++
		uncachedQuery := fmt.Sprintf("/v1/query?authors=%064x", attempt)
		fetcher.HTTP.Get(uncachedQuery)
		fixture.WaitUntil(r, "the peer has applied the entry", func() bool { return fetcher.GetMetric("perch_cluster_peer_lag_entries") == 0 })
		return strings.Contains(peer.HTTP.Get(uncachedQuery).Header.Get("Cache-Status"), "; hit")
	})
}

// printQueryResult prints how the edge answers the sample query.
func printQueryResult(r *runner, out io.Writer, label string, edge *harness.Process) {
	startedAt := time.Now()
	response := edge.HTTP.Get(sampleQuery)
	took := time.Since(startedAt)
	var answer client.Answer
	if err := json.Unmarshal([]byte(response.Body), &answer); err != nil || response.Status != http.StatusOK {
		r.Fatalf("%s answered %d %.200s", label, response.Status, response.Body)
	}
	fmt.Fprintf(out, "  %-20s %d events in %5.1f ms   Cache-Status: %s\n", label, len(answer.Events), took.Seconds()*1000, response.Header.Get("Cache-Status"))
}
