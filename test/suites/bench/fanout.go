package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

const (
	liveSeed         = 2 // its authors have nothing in the corpus
	liveAuthors      = 2000
	liveFollows      = 20
	liveInterval     = time.Second / 200
	burstEvents      = 500
	burstSubscribers = 1000

	storedEvents    = workload.KindNote
	ephemeralEvents = nostr.Kind(20001)
)

// makeLiveEvents returns n new events of 830 bytes or so, by the first authors of liveSeed in turn.
func (b *bench) makeLiveEvents(kind nostr.Kind, n, authors int) []*nostr.Event {
	b.serial++
	keys := workload.NewKeys(liveSeed, authors)
	text := fmt.Sprint(b.serial, strings.Repeat(" the quick brown fox", 24))
	events := make([]*nostr.Event, n)
	for i := range events {
		events[i] = nostr.Draft{CreatedAt: time.Now().Unix(), Kind: kind, Content: load.FormatNumberedContent(i, text)}.Unsigned(keys.PubKey(i % authors))
	}
	return keys.Sign(events)
}

func (b *bench) makePacedEvents(kind nostr.Kind) []*nostr.Event {
	return b.makeLiveEvents(kind, int(4*b.time/liveInterval), liveAuthors)
}

// makeFollowFilters returns n filters, each for the new events of liveFollows among the first authors of liveSeed.
func makeFollowFilters(n, authors int) []nostr.Filter {
	keys, random := workload.NewKeys(liveSeed, authors), rand.New(rand.NewPCG(liveSeed, 0))
	filters := make([]nostr.Filter, n)
	for i := range filters {
		f := nostr.All()
		f.Kinds, f.Limit = []nostr.Kind{storedEvents, ephemeralEvents}, 0
		for len(f.Authors) < liveFollows {
			if author := keys.PubKey(random.IntN(authors)); !slices.Contains(f.Authors, author) {
				f.Authors = append(f.Authors, author)
			}
		}
		f.Normalize()
		filters[i] = f
	}
	return filters
}

func (b *bench) measureBurst(t *table) error {
	return b.compareFresh(t, b.relays, func(s *server, _ int) ([]measurement, error) {
		subscribers, err := load.NewSubscriberGroup(b.ctx, s.url, makeFollowFilters(burstSubscribers, liveFollows), load.Options{Buffer: 64 << 10})
		if err != nil {
			return nil, err
		}
		defer subscribers.Close()
		events := b.makeLiveEvents(storedEvents, burstEvents, liveFollows)
		return b.measureRate(s, "deliveries: a burst of 500 events to 1,000 subscribers", func() (int, error) {
			latencies, err := subscribers.Broadcast(s.url, events, 0)
			return len(latencies), err
		})
	})
}

func (b *bench) measureOpenConnections(t *table) error {
	for _, n := range []int{b.connections / 10, b.connections} {
		err := b.compareFresh(t, b.listRelaysAndFloor(), func(s *server, run int) ([]measurement, error) {
			return b.measureSubscribers(s, run, n, false, storedEvents, ephemeralEvents)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// measureSubscribers opens n subscriptions and sends them events of each kind. Only one
// relay's connections are open at a time, so the load needs n descriptors.
func (b *bench) measureSubscribers(s *server, run, n int, compress bool, kinds ...nostr.Kind) (measurements []measurement, err error) {
	report := func(title string, value float64) {
		measurements = append(measurements, measurement{humanize.Comma(int64(n)) + " connections: " + title, value})
	}
	before, err := readResidentBytes(s.pid)
	if err != nil {
		return nil, err
	}
	reportMemory := func(when string) error {
		now, err := readResidentBytes(s.pid)
		// A process that has held connections before reuses their memory.
		if s.role != roleFloor && (s.argv != nil || run == 0) {
			report("resident kB each, "+when, (now-before)/float64(n)/1e3)
		}
		return err
	}
	subscribers, err := load.NewSubscriberGroup(b.ctx, s.url, makeFollowFilters(n, liveAuthors), load.Options{Compress: compress, Buffer: 4096})
	if err != nil {
		return nil, err
	}
	defer subscribers.Close()
	if err := reportMemory("idle"); err != nil {
		return nil, err
	}
	for _, kind := range kinds {
		latencies, err := broadcast(subscribers, s, b.makePacedEvents(kind))
		if err != nil {
			return nil, err
		}
		if !compress { // inflating delays the load more than it does the relay
			for _, f := range summarizeLatencies(kind, latencies) {
				report(f.title, f.value)
			}
		}
	}
	err = reportMemory("after fan-out")
	return measurements, err
}

func broadcast(subscribers *load.SubscriberGroup, to *server, events []*nostr.Event) ([]time.Duration, error) {
	runtime.GC() // now, so that the load does not collect while it times deliveries
	return subscribers.Broadcast(to.url, events, liveInterval)
}

func summarizeLatencies(kind nostr.Kind, latencies []time.Duration) []measurement {
	name := "stored"
	if kind.Ephemeral() {
		name = "ephemeral"
	}
	return []measurement{
		{"median ms to delivery, " + name, toMilliseconds(percentile(latencies, 50))},
		{"p99 ms to delivery, " + name, toMilliseconds(percentile(latencies, 99))},
	}
}

// measureChurn has the clients open and close subscriptions as fast as they can while others receive events.
func (b *bench) measureChurn(t *table) error {
	filters := makeFollowFilters(2*burstSubscribers, liveAuthors)
	churnPlan := &plan{expectEmpty: true}
	for _, f := range filters[burstSubscribers:] {
		churnPlan.queries = append(churnPlan.queries, load.Query{JSON: f.String(), Label: formatSizeLabel(0, 0)})
	}
	return b.compareFresh(t, b.relays, func(s *server, _ int) ([]measurement, error) {
		subscribers, err := load.NewSubscriberGroup(b.ctx, s.url, filters[:burstSubscribers], load.Options{Buffer: 4096})
		if err != nil {
			return nil, err
		}
		defer subscribers.Close()
		var latencies []time.Duration
		events := b.makePacedEvents(storedEvents)
		measurements, _, err := b.queryDuring(s, churnPlan, "churn during fan-out to 1,000: subscriptions per CPU second", func(context.Context) (err error) {
			latencies, err = broadcast(subscribers, s, events)
			return err
		})
		if err != nil {
			return nil, err
		}
		return append(measurements, measurement{"churn during fan-out to 1,000: p99 ms to delivery", toMilliseconds(percentile(latencies, 99))}), nil
	})
}

// queryDuring repeats a plan for as long as other work goes on, whose CPU time is counted too.
func (b *bench) queryDuring(s *server, p *plan, title string, work func(context.Context) error) (measurements []measurement, total totals, err error) {
	measurements, err = b.measureRate(s, title, func() (int, error) {
		group, ctx := errgroup.WithContext(b.ctx)
		workCtx, done := context.WithCancel(ctx)
		group.Go(func() error {
			defer done()
			return work(ctx)
		})
		group.Go(func() (err error) {
			total, err = p.runQueries(ctx, newWebSocketDialer(s, load.Options{}), 0, func(int) bool { return workCtx.Err() == nil })
			return err
		})
		err := group.Wait()
		return total.answers, err
	})
	return measurements, total, err
}
