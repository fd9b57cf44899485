package main

import (
	"context"

	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

// maxStreamsPerRun bounds one run, because a node keeps each dropped stream for a while in case it resumes.
const maxStreamsPerRun = 200

// measureTransports sends one node the same queries over each of the four transports.
func (b *bench) measureTransports(t *table) error {
	s, err := b.getFilledRelay(perchName)
	if err != nil {
		return err
	}
	for _, shape := range workload.Shapes() {
		p := newPlan(b.corpus, shape, maxPlanQueries)
		streams := *p
		streams.maxQueriesPerRun = maxStreamsPerRun
		b.compare(t,
			b.newQueryCandidate("WebSocket", s, p, newWebSocketDialer(s, load.Options{})),
			b.newQueryCandidate("HTTP", s, p, func(ctx context.Context) (queryClient, error) { return load.NewHTTP(ctx, s.url), nil }),
			b.newQueryCandidate("stream", s, &streams, func(ctx context.Context) (queryClient, error) { return load.NewStream(ctx, s.url), nil }),
			b.newQueryCandidate("channel", s, p, func(ctx context.Context) (queryClient, error) { return load.OpenChannel(ctx, s.url) }))
	}
	return nil
}

func (b *bench) newQueryCandidate(column string, s *server, p *plan, dial dialer) candidate {
	return candidate{name: column, measure: func(run int) ([]measurement, error) {
		measurements, _, err := b.measureQueryRate(s, p, dial, run)
		return measurements, err
	}}
}
