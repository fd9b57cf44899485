package workload_test

import (
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

func TestEventsParseAndVerify(t *testing.T) {
	cfg := workload.Config{Seed: 1, Events: 600}
	for _, e := range append(workload.Generate(cfg), workload.Large(cfg, 2)...) {
		parsed, err := nostr.ParseEvent([]byte(e.JSON))
		if err != nil || *parsed != *e || !parsed.Verify() {
			t.Fatalf("%.600s does not parse and verify: %v", e.JSON, err)
		}
	}
}

func TestTheSeedAloneDecidesTheEvents(t *testing.T) {
	first := workload.Generate(workload.Config{Seed: 1, Events: 600})
	again := workload.Generate(workload.Config{Seed: 1, Events: 600})
	unsigned := workload.Generate(workload.Config{Seed: 1, Events: 600, Unsigned: true})
	other := workload.Generate(workload.Config{Seed: 2, Events: 600})
	for i, e := range first {
		if *e != *again[i] || e.ID != unsigned[i].ID || e.PubKey == other[i].PubKey {
			t.Fatalf("event %d:\nfirst %s\nagain %s\nunsigned %s\nother seed %s", i, e.JSON, again[i].JSON, unsigned[i].JSON, other[i].JSON)
		}
	}
}

func TestLargeEventsAreAbout450kB(t *testing.T) {
	if size := len(workload.Large(workload.Config{}, 1)[0].JSON); size < 445_000 || size > 455_000 {
		t.Fatalf("a large event has %d bytes", size)
	}
}

func TestACorpus(t *testing.T) {
	corpus := workload.NewCorpus(workload.Generate(workload.Config{Seed: 1, Events: 20_000, Unsigned: true}))

	t.Run("averages 830 bytes an event, with ties and nothing replaced or repeated", func(t *testing.T) {
		bytes := 0
		ids, seconds, addresses := map[nostr.ID]bool{}, map[int64]bool{}, map[nostr.Address]bool{}
		for _, e := range corpus.Events {
			address, replaceable := e.Address()
			if ids[e.ID] || (replaceable && addresses[address]) || e.CreatedAt > workload.DefaultNewest {
				t.Fatalf("%s repeats, replaces or is too new", e.JSON)
			}
			ids[e.ID], seconds[e.CreatedAt], addresses[address] = true, true, true
			bytes += len(e.JSON)
		}
		if mean := bytes / len(ids); mean < 810 || mean > 850 || len(seconds) > len(ids)/3 {
			t.Errorf("%d events of %d bytes in %d seconds", len(ids), mean, len(seconds))
		}
	})

	t.Run("answers each shape with the stated number of events", func(t *testing.T) {
		expected := map[string][2]int{
			"id": {1, 1}, "profiles": {50, 50}, "feed": {100, 100}, "thread": {17, 23}, "mentions": {50, 50},
			"hashtag": {50, 50}, "notes": {500, 500}, "authors": {100, 100}, "until": {50, 100},
			"author-tag": {1, 20}, "rare-kind": {3, 3},
		}
		const draws = 40
		for _, shape := range slices.Concat(workload.Shapes(), workload.AwkwardShapes()) {
			queries, events := corpus.Uniform(1), 0
			for range draws {
				f := queries.Next(shape)
				events += len(corpus.Answer(&f))
			}
			if bounds := expected[shape.Name]; events < bounds[0]*draws || events > bounds[1]*draws {
				t.Errorf("%s: %d events in %d answers, expected %v in each", shape.Name, events, draws, bounds)
			}
		}
	})

	t.Run("is asked for the same things more often by popular queries", func(t *testing.T) {
		distinct := func(q *workload.Queries) int {
			seen := map[string]bool{}
			for _, f := range q.Mix(1000) {
				seen[f.String()] = true
			}
			return len(seen)
		}
		if popular, uniform := distinct(corpus.Popular(1)), distinct(corpus.Uniform(1)); popular >= uniform*95/100 {
			t.Errorf("%d distinct popular queries, %d uniform ones", popular, uniform)
		}
	})
}

func BenchmarkGenerate(b *testing.B) {
	const events = 100_000
	bytes := 0
	for b.Loop() {
		bytes = 0
		for e := range workload.Stream(workload.Config{Seed: 1, Events: events}) {
			bytes += len(e.JSON)
		}
	}
	b.ReportMetric(float64(bytes)/events, "B/event")
}
