package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/perch/perch/test/workload"
)

var (
	// errSkipped marks a row that does not apply to the configured relays.
	errSkipped = errors.New("skipped")
	// errWrongAnswer marks an answer that differs from the workload's.
	errWrongAnswer = errors.New("wrong answer")
)

// bench is one run of the command.
type bench struct {
	*settings
	ctx              context.Context
	report, progress io.Writer
	placement        *placement
	dir              string
	floor            relay

	// Made when a row first needs them.
	corpus   *workload.Corpus
	filled   []*server
	fillErr  error
	fillRate []sample

	servers    []*server // every one that may still run
	serial     int       // makes each broadcast's events distinct
	failures   int
	portsTried int
}

func newBench(ctx context.Context, s *settings, report, progress io.Writer) (*bench, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	b := &bench{settings: s, ctx: ctx, report: report, progress: progress}
	b.floor = relay{name: floorName, role: roleFloor, command: []string{self, floorName, "{port}"}}
	if b.placement, err = newPlacement(s.cores); err != nil {
		return nil, err
	}
	b.dir, err = os.MkdirTemp("", "perch-bench-")
	return b, err
}

func (b *bench) close() {
	for _, s := range slices.Backward(b.servers) {
		s.discard()
	}
	os.RemoveAll(b.dir)
}

func (b *bench) run() error {
	fmt.Fprintf(b.report, "%s; %s; %s events; medians of %d runs of %v; %s.\n",
		readProcessorName(), b.placement, humanize.Comma(int64(b.events)), b.runs, b.time, runtime.Version())
	for _, s := range listSections() {
		t := &table{title: s.title, ratios: s.ratios}
		for _, r := range s.rows {
			if slices.ContainsFunc(b.only, r.isSelectedBy) && b.ctx.Err() == nil {
				b.measureRow(r, t)
			}
		}
		t.print(b.report)
	}
	if b.ctx.Err() != nil {
		return errors.New("interrupted")
	}
	if b.failures > 0 {
		return fmt.Errorf("%d measurements failed; see the notes under the tables", b.failures)
	}
	return nil
}

func (b *bench) measureRow(r row, t *table) {
	startedAt := time.Now()
	t.subject = r.name
	if err := r.measure(b, t); err != nil && b.ctx.Err() == nil {
		t.addNote("", err)
		if !errors.Is(err, errSkipped) {
			b.failures++
		}
	}
	fmt.Fprintf(b.progress, "%s took %v\n", r.name, time.Since(startedAt).Round(100*time.Millisecond))
}

// measurement is one number from one run. Its title names its line in the table.
type measurement struct {
	title string
	value float64
}

type sample struct {
	column string
	measurement
}

// candidate is one column's way to make one run's measurements.
type candidate struct {
	name      string
	mayRefuse bool // another project's relay has its own limits, which fail no run
	measure   func(run int) ([]measurement, error)
}

// compare interleaves the candidates' runs, so that background load affects
// all equally. A candidate that fails gets a note and no measurements.
func (b *bench) compare(t *table, candidates ...candidate) {
	samples := make([][]sample, len(candidates))
	failed := make([]bool, len(candidates))
	for run := range b.runs {
		for i, c := range candidates {
			if failed[i] || b.ctx.Err() != nil {
				continue
			}
			measurements, err := c.measure(run)
			for _, f := range measurements {
				samples[i] = append(samples[i], sample{c.name, f})
			}
			if err != nil && b.ctx.Err() == nil {
				failed[i], samples[i] = true, nil
				t.addNote(c.name, err)
				if !errors.Is(err, errSkipped) && (!c.mayRefuse || errors.Is(err, errWrongAnswer)) {
					b.failures++
				}
			}
		}
	}
	if b.ctx.Err() == nil {
		for _, c := range candidates {
			t.addColumn(c.name)
		}
		t.add(slices.Concat(samples...))
	}
}

func (b *bench) compareServers(t *table, servers []*server, measure func(s *server, run int) ([]measurement, error)) {
	var candidates []candidate
	for _, s := range servers {
		candidates = append(candidates, candidate{s.name, s.role == rolePeer, func(run int) ([]measurement, error) { return measure(s, run) }})
	}
	b.compare(t, candidates...)
}

// compareFresh measures a new, empty server of each relay in each run. A relay that was already running is used as it is.
func (b *bench) compareFresh(t *table, relays []relay, measure func(s *server, run int) ([]measurement, error)) error {
	if len(relays) == 0 {
		return errNoRelay
	}
	var candidates []candidate
	for _, r := range relays {
		candidates = append(candidates, candidate{r.name, r.role == rolePeer, func(run int) ([]measurement, error) {
			s, err := b.start(r)
			if err != nil {
				return nil, err
			}
			defer s.discard()
			return measure(s, run)
		}})
	}
	b.compare(t, candidates...)
	return nil
}

// measureRate returns how much work the server does in a second of its CPU time and,
// if it has several cores, in a second of wall-clock time.
func (b *bench) measureRate(s *server, title string, work func() (done int, err error)) ([]measurement, error) {
	before, err := readCPUTime(s.pid)
	if err != nil {
		return nil, err
	}
	startedAt := time.Now()
	done, err := work()
	if err != nil {
		return nil, err
	}
	elapsed := time.Since(startedAt)
	after, err := readCPUTime(s.pid)
	if err != nil {
		return nil, err
	}
	if after == before {
		return nil, fmt.Errorf("%w: process %d did no work, so it is not the relay", errWrongAnswer, s.pid)
	}
	measurements := []measurement{{title, float64(done) / (after - before).Seconds()}}
	if b.cores > 1 {
		measurements = append(measurements, measurement{title + ", per second by the clock", float64(done) / elapsed.Seconds()})
	}
	return measurements, nil
}

func toMilliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func percentile[T any](sorted []T, p int) T { return sorted[(len(sorted)-1)*p/100] }
