package main

import (
	"slices"

	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/testclient"
)

// measureMemory reads the filled relays' resident memory, after whatever rows came before.
func (b *bench) measureMemory(t *table) error {
	servers, err := b.getFilledRelays()
	if err != nil {
		return err
	}
	eventBytes := 0.0
	for _, e := range b.corpus.Events {
		eventBytes += float64(len(e.JSON))
	}
	b.compareServers(t, servers, func(s *server, _ int) ([]measurement, error) {
		resident, err := readResidentBytes(s.pid)
		measurements := []measurement{{"resident MB, holding " + formatThreeDigits(eventBytes/1e6) + " MB of events", resident / 1e6}}
		if err != nil || s.role != rolePerch {
			return measurements, err
		}
		indexBytes, err := testclient.ScrapeMetric(s.adminURL, "perch_store_index_bytes")
		return append(measurements, measurement{"indexes, % of the events' JSON", 100 * indexBytes / eventBytes}), err
	})
	return nil
}

// measureStartTimes measures from a process's start to its first answer.
func (b *bench) measureStartTimes(t *table) error {
	if len(b.relays) > 0 {
		servers, err := b.getFilledRelays()
		if err != nil {
			return err
		}
		p := newPlan(b.corpus, findShape("id"), maxChecked)
		b.compareServers(t, servers, func(s *server, _ int) ([]measurement, error) {
			if err := b.restart(s); err != nil {
				return nil, err
			}
			if err := p.checkAnswers(b.ctx, newWebSocketDialer(s, load.Options{})); err != nil {
				return nil, err
			}
			resident, err := readResidentBytes(s.pid)
			return []measurement{{"resident MB after a restart", resident / 1e6}, {"ms to start with the events stored", toMilliseconds(s.startTime)}}, err
		})
	}
	return b.compareFresh(t, b.listRelaysAndFloor(), func(s *server, _ int) ([]measurement, error) {
		if s.argv == nil {
			return nil, errRunning
		}
		return []measurement{{"ms to start with none", toMilliseconds(s.startTime)}}, nil
	})
}

func (b *bench) listRelaysAndFloor() []relay { return append(slices.Clone(b.relays), b.floor) }
