package main

import (
	"fmt"
	"slices"

	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

func (b *bench) measureQueries(t *table, shape workload.Shape) error {
	if err := b.loadCorpus(); err != nil {
		return err
	}
	var servers []*server
	if len(b.relays) > 0 {
		filled, err := b.getFilledRelays()
		if err != nil {
			return err
		}
		servers = slices.Clone(filled)
	}
	return b.compareWithFloor(t, servers, newPlan(b.corpus, shape, maxPlanQueries))
}

func (b *bench) compareWithFloor(t *table, servers []*server, p *plan) error {
	floor, err := b.start(b.floor)
	if err != nil {
		return err
	}
	defer floor.discard()
	b.compareServers(t, append(servers, floor), func(s *server, run int) ([]measurement, error) {
		measurements, _, err := b.measureQueryRate(s, p, newWebSocketDialer(s, load.Options{}), run)
		return measurements, err
	})
	return nil
}

// measureQueryRate makes one run of a plan, after checking the answers if it is the first.
func (b *bench) measureQueryRate(s *server, p *plan, dial dialer, run int) (measurements []measurement, total totals, err error) {
	if run == 0 && s.role != roleFloor {
		if err := p.checkAnswers(b.ctx, dial); err != nil {
			return nil, total, err
		}
	}
	measurements, err = b.measureRate(s, p.title, func() (int, error) {
		total, err = p.runQueries(b.ctx, dial, run*len(p.queries)/b.runs, limitDuration(b.time))
		return total.answers, err
	})
	return measurements, total, err
}

func findShape(name string) workload.Shape {
	shapes := workload.Shapes()
	return shapes[slices.IndexFunc(shapes, func(s workload.Shape) bool { return s.Name == name })]
}

// measureDeflate compares compressed answers with plain ones, and holds connections that offer compression.
func (b *bench) measureDeflate(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	for _, name := range []string{"id", "feed"} {
		p := newPlan(b.corpus, findShape(name), maxPlanQueries)
		b.compareServers(t, servers, func(s *server, run int) ([]measurement, error) {
			plainRate, plain, err := b.measureQueryRate(s, p, newWebSocketDialer(s, load.Options{}), run)
			if err != nil {
				return nil, err
			}
			rate, compressed, err := b.measureQueryRate(s, p, newWebSocketDialer(s, load.Options{Compress: true}), run)
			if err != nil {
				return nil, err
			}
			perEvent := func(t totals) float64 { return float64(t.wireBytes) / float64(t.events) }
			return []measurement{
				{fmt.Sprintf("%s: queries per CPU second", name), rate[0].value},
				{fmt.Sprintf("%s: CPU time, as a multiple of plain", name), plainRate[0].value / rate[0].value},
				{fmt.Sprintf("%s: bytes sent, %% of plain", name), 100 * perEvent(compressed) / perEvent(plain)},
			}, nil
		})
	}
	return b.compareFresh(t, b.relays, func(s *server, run int) ([]measurement, error) {
		return b.measureSubscribers(s, run, b.connections, true, storedEvents)
	})
}
