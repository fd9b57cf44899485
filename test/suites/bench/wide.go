package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

const (
	syncFrame         = 50_000 // in hex, it fits the smallest message limit in common use
	syncMissingCount  = 100    // events that the client lacks
	largeEventsPerRun = 8      // in one run
	contendedSeed     = 100
)

// countClient makes COUNT look like a query whose events are counted and not sent.
type countClient struct{ *load.Conn }

func (c countClient) RunQuery(q *load.Query) (load.Answer, error) {
	n, err := c.Count(q)
	return load.Answer{Events: n}, err
}

func (b *bench) measureCounts(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	for _, name := range []string{"thread", "mentions", "notes"} {
		filters := newPlan(b.corpus, findShape(name), 4096).filters
		for i := range filters {
			filters[i].Limit = nostr.NoLimit
		}
		p := newPlanFromFilters("COUNT, with no limit: "+name, b.corpus, filters)
		b.compareServers(t, servers, func(s *server, run int) ([]measurement, error) {
			measurements, _, err := b.measureQueryRate(s, p, func(ctx context.Context) (queryClient, error) {
				conn, err := load.Dial(ctx, s.url, load.Options{})
				return countClient{conn}, err
			}, run)
			return measurements, err
		})
	}
	return nil
}

// measureSync reconciles all notes (NIP-77) as a client that lacks a few, spread over the whole time.
func (b *bench) measureSync(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	notes := nostr.All()
	notes.Kinds, notes.Until = []nostr.Kind{workload.KindNote}, newWorkloadConfig(corpusSeed, 0).Newest
	all := b.corpus.Answer(&notes)
	var localItems []negentropy.Item
	for i, e := range all {
		if i%(len(all)/syncMissingCount) != 0 {
			localItems = append(localItems, negentropy.Item{CreatedAt: e.CreatedAt, ID: e.ID})
		}
	}
	missingCount, set := len(all)-len(localItems), negentropy.NewSet(localItems)
	b.compareServers(t, servers, func(s *server, _ int) ([]measurement, error) {
		return b.measureRate(s, "NIP-77 reconciliations of all notes, about 100 missing", func() (done int, err error) {
			for shouldContinue := limitDuration(b.time); err == nil && (done == 0 || shouldContinue(done)); done++ {
				err = b.reconcile(s, &notes, set, missingCount)
			}
			return done, err
		})
	})
	return nil
}

func (b *bench) reconcile(s *server, f *nostr.Filter, set *negentropy.Set, missingCount int) error {
	conn, err := load.Dial(b.ctx, s.url, load.Options{})
	if err != nil {
		return err
	}
	defer conn.Close()
	have, need, err := set.Reconcile(b.ctx, syncFrame, b.events, func(_ context.Context, message []byte) ([]byte, error) {
		opening := f
		f = nil
		return conn.Negotiate(opening, message)
	})
	if err == nil && (len(have) != 0 || len(need) != missingCount) {
		return fmt.Errorf("%w: it lacks %d events and has %d more, where 0 and %d are expected", errWrongAnswer, len(have), len(need), missingCount)
	}
	return err
}

func (b *bench) measureLargeEvents(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	events := workload.Large(newWorkloadConfig(corpusSeed, 0), b.runs*largeEventsPerRun)
	b.compareServers(t, servers, func(s *server, run int) ([]measurement, error) {
		written := events[run*largeEventsPerRun:][:largeEventsPerRun]
		writes, err := b.measureRate(s, "writes of 450 kB", func() (int, error) { return len(written), publish(b.ctx, s, written) })
		if err != nil {
			return nil, err
		}
		var filters []nostr.Filter
		for _, e := range written {
			filters = append(filters, nostr.ByIDs(e.ID))
		}
		reads, _, err := b.measureQueryRate(s, newPlanFromFilters("one event of 450 kB", &workload.Corpus{Events: written}, filters), newWebSocketDialer(s, load.Options{}), 0)
		return append(writes, reads...), err
	})
	return nil
}

// measureContention queries feeds while other authors' events are written at full speed.
func (b *bench) measureContention(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	p := newPlan(b.corpus, findShape("feed"), maxPlanQueries)
	b.compareServers(t, servers, func(s *server, run int) ([]measurement, error) {
		events := workload.Generate(newWorkloadConfig(contendedSeed+uint64(run), 5000))
		startedAt := time.Now()
		measurements, total, err := b.queryDuring(s, p, "feeds during writes: queries per CPU second", func(ctx context.Context) error {
			return publish(ctx, s, events)
		})
		if err != nil {
			return nil, err
		}
		slices.Sort(total.latencies)
		return append(measurements,
			measurement{"feeds during writes: writes per second by the clock", float64(len(events)) / time.Since(startedAt).Seconds()},
			measurement{"feeds during writes: p99 ms to EOSE", toMilliseconds(percentile(total.latencies, 99))}), nil
	})
	return nil
}
