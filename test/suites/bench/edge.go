package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

const (
	warmQueries = 1000
	missDelay   = 50 * time.Millisecond

	offloadEvents  = 20_000
	offloadQueries = 6000
)

// startArchiveProxy returns the filled relay that is the edges' archive, behind a counting proxy.
func (b *bench) startArchiveProxy(delay time.Duration) (*load.Proxy, error) {
	if b.perch == "" {
		return nil, errNoPerch
	}
	archive, err := b.getFilledRelay(b.archive)
	if err != nil {
		return nil, err
	}
	return load.StartProxy(archive.url, delay)
}

// measureEdgeHits compares an edge with a warm cache against a standalone node.
func (b *bench) measureEdgeHits(t *table) error {
	proxy, err := b.startArchiveProxy(0)
	if err != nil {
		return err
	}
	defer proxy.Close()
	standalone, err := b.getFilledRelay(perchName)
	if err != nil {
		return err
	}
	edge, err := b.start(newPerchRelay(b.perch, "--archive", proxy.URL))
	if err != nil {
		return err
	}
	defer edge.discard()
	for _, shape := range workload.Shapes() {
		p, dial := newPlan(b.corpus, shape, warmQueries), newWebSocketDialer(edge, load.Options{})
		if _, err := p.runQueries(b.ctx, dial, 0, func(queryCount int) bool { return queryCount < len(p.queries) }); err != nil {
			return fmt.Errorf("warming the edge with %s: %w", shape.Name, err)
		}
		b.compare(t, candidate{name: "edge", measure: func(run int) ([]measurement, error) {
			before := proxy.Replies.Load()
			measurements, total, err := b.measureQueryRate(edge, p, dial, run)
			// An edge also checks its feed periodically.
			if queryCount := int(proxy.Replies.Load() - before); err == nil && queryCount > 2+total.answers/1000 {
				err = fmt.Errorf("%s: %d repeated queries made %d requests to the archive", shape.Name, total.answers, queryCount)
			}
			return measurements, err
		}}, b.newQueryCandidate("standalone", standalone, p, newWebSocketDialer(standalone, load.Options{})))
	}
	return nil
}

// measureMisses times the first query sent to a new edge.
func (b *bench) measureMisses(t *table) error {
	proxy, err := b.startArchiveProxy(missDelay)
	if err != nil {
		return err
	}
	defer proxy.Close()
	articles := nostr.All()
	articles.Kinds = []nostr.Kind{workload.KindArticle}
	first := slices.IndexFunc(b.corpus.Events, articles.Match)
	articles.Authors = []nostr.PubKey{b.corpus.Events[max(first, 0)].PubKey}
	warmUp := newPlanFromFilters("", b.corpus, []nostr.Filter{articles})
	for _, shape := range workload.Shapes() {
		p := newPlan(b.corpus, shape, b.runs)
		err := b.compareFresh(t, []relay{newPerchRelay(b.perch, "--archive", proxy.URL)}, func(edge *server, run int) ([]measurement, error) {
			conn, err := load.Dial(b.ctx, edge.url, load.Options{})
			if err != nil {
				return nil, err
			}
			defer conn.Close()
			// An edge checks once how many requests the archive accepts concurrently.
			if _, err := conn.RunQuery(&warmUp.queries[0]); err != nil {
				return nil, err
			}
			i, sent := run%len(p.expected), time.Now()
			answer, err := conn.RunQuery(&p.queries[i])
			if err == nil && (answer.Incomplete || answer.Events != p.expected[i].Events) {
				err = fmt.Errorf("%w: %s got %+v where %d events are expected", errWrongAnswer, shape.Name, answer, p.expected[i].Events)
			}
			return []measurement{
				{shape.Name + ": ms to the first event", toMilliseconds(answer.FirstEvent)},
				{shape.Name + ": ms to EOSE", toMilliseconds(time.Since(sent))},
			}, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// measureOffload runs once for each size of cluster: it counts, and times nothing.
func (b *bench) measureOffload(t *table) error {
	if b.perch == "" {
		return errNoPerch
	}
	corpus, err := readCorpus(offloadEvents)
	if err != nil {
		return err
	}
	archive, err := b.startOffloadArchive(corpus)
	if err != nil {
		return err
	}
	defer archive.discard()
	p := newPlanFromFilters("", corpus, corpus.Popular(corpusSeed).Mix(offloadQueries))
	for _, size := range b.edges {
		measurements, err := b.measureClusterOffload(archive, size, p)
		if err != nil {
			return fmt.Errorf("edges: %d: %w", size, err)
		}
		for _, f := range measurements {
			t.add([]sample{{fmt.Sprintf("edges: %d", size), f}})
		}
	}
	return nil
}

func (b *bench) startOffloadArchive(corpus *workload.Corpus) (*server, error) {
	for _, r := range b.relays {
		if r.name == b.archive && r.command != nil {
			archive, err := b.start(r)
			if err != nil {
				return nil, err
			}
			return archive, publish(b.ctx, archive, corpus.Events)
		}
	}
	return nil, errRunning
}

func (b *bench) measureClusterOffload(archive *server, size int, p *plan) ([]measurement, error) {
	proxy, err := load.StartProxy(archive.url, 0)
	if err != nil {
		return nil, err
	}
	defer proxy.Close()
	edges, err := b.startCluster(size, "--archive", proxy.URL)
	defer edges.discard()
	if err != nil {
		return nil, err
	}
	delivered, laterHits, err := b.queryRandomEdges(edges, p)
	if err != nil {
		return nil, err
	}
	sent := float64(proxy.Events.Load())
	measurements := []measurement{
		{"events delivered", float64(delivered)},
		{"events that the archive sent", sent},
		{"the same, % of those delivered", 100 * sent / float64(delivered)},
		{"requests that the archive answered", float64(proxy.Replies.Load())},
		{"hits, % of the later half", 100 * float64(laterHits) / (offloadQueries / 2)},
	}
	if size == 1 {
		return measurements, nil
	}
	peerBytes, err := edges.sumMetric("perch_cluster_peer_sent_bytes_total")
	return append(measurements, measurement{"bytes between peers, for each event that the archive sent", peerBytes / sent}), err
}

// queryRandomEdges sends each query to a random edge.
func (b *bench) queryRandomEdges(edges cluster, p *plan) (delivered, laterHits int, err error) {
	var queryClients []*load.HTTP
	for _, edge := range edges {
		client := load.NewHTTP(b.ctx, edge.url)
		defer client.Close()
		queryClients = append(queryClients, client)
	}
	random := rand.New(rand.NewPCG(corpusSeed, 0))
	for i := range p.queries {
		answer, err := queryClients[random.IntN(len(queryClients))].RunQuery(&p.queries[i])
		switch {
		case err != nil:
			return 0, 0, err
		case answer.Incomplete:
			return 0, 0, errIncomplete
		case i < len(p.expected) && answer.Events != p.expected[i].Events:
			return 0, 0, fmt.Errorf("%w: %d events where %d are expected", errWrongAnswer, answer.Events, p.expected[i].Events)
		case answer.Hit && i >= len(p.queries)/2:
			laterHits++
		}
		delivered += answer.Events
	}
	return delivered, laterHits, nil
}
