package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

const (
	maxPlanQueries = 1 << 16
	maxPlanBytes   = 32 << 20
	// Each query whose answer is checked costs a scan of all events.
	maxChecked, maxCheckedEventScans = 32, 2_000_000
)

var errIncomplete = errors.New("an answer was marked incomplete")

// queryClient is one client, on any transport.
type queryClient interface {
	RunQuery(*load.Query) (load.Answer, error)
	Close()
}

type dialer func(context.Context) (queryClient, error)

func newWebSocketDialer(s *server, options load.Options) dialer {
	return func(ctx context.Context) (queryClient, error) { return load.Dial(ctx, s.url, options) }
}

// plan is the queries of one row, the same for every relay.
type plan struct {
	title    string
	filters  []nostr.Filter
	queries  []load.Query
	expected []load.Answer // for the first few queries

	expectEmpty      bool
	maxQueriesPerRun int // 0 means that only the duration limits a run
}

// newPlan draws as many queries as memory allows, up to maximum.
func newPlan(corpus *workload.Corpus, shape workload.Shape, maximum int) *plan {
	var filters []nostr.Filter
	queries := corpus.Uniform(corpusSeed)
	for bytes := 0; len(filters) < maximum && bytes < maxPlanBytes; {
		f := queries.Next(shape)
		filters = append(filters, f)
		bytes += f.Values() * 67
	}
	return newPlanFromFilters(shape.Title, corpus, filters)
}

func newPlanFromFilters(title string, corpus *workload.Corpus, filters []nostr.Filter) *plan {
	p := &plan{title: title, filters: filters}
	events, bytes := 0, 0
	for _, f := range filters[:min(len(filters), maxChecked, max(maxCheckedEventScans/len(corpus.Events), 4))] {
		var expected load.Answer
		for _, e := range corpus.Answer(&f) {
			expected.Events++
			expected.Bytes += len(e.JSON)
		}
		p.expected = append(p.expected, expected)
		events, bytes = events+expected.Events, bytes+expected.Bytes
	}
	label := formatSizeLabel((events+len(p.expected)-1)/len(p.expected), bytes/max(events, 1))
	for _, f := range filters {
		p.queries = append(p.queries, load.Query{JSON: f.String(), Label: label})
	}
	return p
}

// checkAnswers compares a relay's answers with the workload's. Relays break ties in
// created_at differently, so sizes in bytes need only be close.
func (p *plan) checkAnswers(ctx context.Context, dial dialer) error {
	client, err := dial(ctx)
	if err != nil {
		return err
	}
	defer client.Close()
	actual, expectedBytes := 0, 0
	for i, expected := range p.expected {
		answer, err := client.RunQuery(&p.queries[i])
		if err != nil {
			return err
		}
		if answer.Events != expected.Events {
			return fmt.Errorf("%w: %d events where %d are expected, for %.200s", errWrongAnswer, answer.Events, expected.Events, p.queries[i].JSON)
		}
		actual, expectedBytes = actual+answer.Bytes, expectedBytes+expected.Bytes
	}
	if actual != 0 && (actual < expectedBytes*9/10 || actual > expectedBytes*11/10) {
		return fmt.Errorf("%w: %d bytes of events where %d are expected", errWrongAnswer, actual, expectedBytes)
	}
	return nil
}

// totals sums answers.
type totals struct {
	answers, events, wireBytes int
	latencies                  []time.Duration
}

// runQueries sends the plan's queries from all clients, starting at index first, while shouldContinue returns true.
func (p *plan) runQueries(ctx context.Context, dial dialer, first int, shouldContinue func(queryCount int) bool) (totals, error) {
	var (
		queryCount atomic.Int64
		mu         sync.Mutex
		total      totals
	)
	group, ctx := errgroup.WithContext(ctx)
	for range clientCount {
		group.Go(func() error {
			client, err := dial(ctx)
			if err != nil {
				return err
			}
			defer client.Close()
			for n := int(queryCount.Add(1)) - 1; n < clientCount || (shouldContinue(n) && n < cmp.Or(p.maxQueriesPerRun, math.MaxInt)); n = int(queryCount.Add(1)) - 1 {
				sent := time.Now()
				answer, err := client.RunQuery(&p.queries[(first+n)%len(p.queries)])
				if err != nil {
					return err
				}
				if answer.Incomplete {
					return errIncomplete
				}
				mu.Lock()
				total.answers++
				total.events += answer.Events
				total.wireBytes += answer.WireBytes
				total.latencies = append(total.latencies, time.Since(sent))
				mu.Unlock()
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return total, err
	}
	if total.events == 0 && !p.expectEmpty {
		return total, fmt.Errorf("%w: all %d answers were empty", errWrongAnswer, total.answers)
	}
	return total, nil
}

func limitDuration(d time.Duration) func(int) bool {
	end := time.Now().Add(d)
	return func(int) bool { return time.Now().Before(end) }
}
