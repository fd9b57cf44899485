package main

import (
	"context"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
)

const (
	clientCount    = 8
	writesInFlight = 128 // on each connection
)

// measureWrites reports on the filling of the relays, each run being the next part of the events.
func (b *bench) measureWrites(t *table) error {
	if _, err := b.getFilledRelays(); err != nil {
		return err
	}
	t.add(b.fillRate)
	return nil
}

// getFilledRelays returns a server of each relay, holding the corpus.
func (b *bench) getFilledRelays() ([]*server, error) {
	if len(b.relays) == 0 {
		return nil, errNoRelay
	}
	if b.filled == nil && b.fillErr == nil {
		b.fillErr = b.fill()
	}
	if b.fillErr != nil {
		return nil, b.fillErr
	}
	return b.filled, nil
}

func (b *bench) getFilledRelay(name string) (*server, error) {
	servers, err := b.getFilledRelays()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(servers, func(s *server) bool { return s.name == name })
	if i < 0 {
		return nil, errNoPerch // other names were checked with the flags
	}
	return servers[i], nil
}

func (b *bench) fill() error {
	if err := b.loadCorpus(); err != nil {
		return err
	}
	for _, r := range b.relays {
		s, err := b.start(r)
		if err != nil {
			return err
		}
		b.filled = append(b.filled, s)
	}
	for run := range b.runs {
		events := b.corpus.Events[run*b.events/b.runs : (run+1)*b.events/b.runs]
		verifications, err := measureVerificationRate(events)
		if err != nil {
			return err
		}
		for _, s := range b.filled {
			measurements, err := b.measureRate(s, "writes", func() (int, error) { return len(events), publish(b.ctx, s, events) })
			if err != nil {
				return fmt.Errorf("filling %s: %w", s.name, err)
			}
			for _, f := range append(measurements, measurement{"cost of a write, in btcec verifications", verifications / measurements[0].value}) {
				b.fillRate = append(b.fillRate, sample{s.name, f})
			}
		}
	}
	return nil
}

// publish distributes the events round-robin over all clients, so that they arrive roughly in order.
func publish(ctx context.Context, s *server, events []*nostr.Event) error {
	var batches [clientCount][]*nostr.Event
	for i, e := range events {
		batches[i%clientCount] = append(batches[i%clientCount], e)
	}
	writers, ctx := errgroup.WithContext(ctx)
	for _, batch := range batches {
		writers.Go(func() error {
			conn, err := load.Dial(ctx, s.url, load.Options{})
			if err != nil {
				return err
			}
			defer conn.Close()
			return conn.Publish(batch, writesInFlight)
		})
	}
	return writers.Wait()
}

// measureVerificationRate returns how many signatures btcec checks, one at a time, in a second of CPU time.
func measureVerificationRate(events []*nostr.Event) (float64, error) {
	events = events[:min(len(events), 500)]
	events[0].Verify() // the first use builds btcec's tables
	before, err := readCPUTime(os.Getpid())
	if err != nil {
		return 0, err
	}
	for _, e := range events {
		if !e.Verify() {
			return 0, fmt.Errorf("generated event %s has a bad signature", e.ID)
		}
	}
	after, err := readCPUTime(os.Getpid())
	return float64(len(events)) / (after - before).Seconds(), err
}
