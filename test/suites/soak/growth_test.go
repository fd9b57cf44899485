package soak_test

import (
	"slices"
	"testing"
	"time"
)

const (
	mebibyte = 1 << 20
	// longRun is the least in which the archive reaches its steady size well before the early samples.
	longRun = 3 * time.Minute
)

// gauge is a figure that should not grow by more than a fifth and some slack.
type gauge struct {
	name, metric string
	unit, slack  float64
}

var gauges = [...]gauge{
	{"resident MiB", "process_resident_memory_bytes", mebibyte, 4},
	{"goroutines", "go_goroutines", 1, 20},
	{"open files", "process_open_fds", 1, 10},
	{"events", "perch_store_events", 1, 200},
}

type memorySample struct {
	node   *node
	at     time.Duration
	values [len(gauges)]float64
}

// memoryLog holds each node's gauges after every fault.
type memoryLog struct{ samples []memorySample }

func (l *memoryLog) takeSample(nodes []*node, at time.Duration) {
	for _, n := range nodes {
		sample := memorySample{node: n, at: at}
		for i, g := range gauges {
			sample.values[i] = n.process.GetMetric(g.metric) / g.unit
		}
		l.samples = append(l.samples, sample)
	}
}

// computeMedian is 0 where there are no samples.
func (l *memoryLog) computeMedian(n *node, gauge int, from, to time.Duration) float64 {
	var values []float64
	for _, sample := range l.samples {
		if sample.node == n && from <= sample.at && sample.at < to {
			values = append(values, sample.values[gauge])
		}
	}
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[len(values)/2]
}

// expectNoGrowth compares the last fifth of the run with an early one, which begins
// once the archive has been restarted for the last time and has filled.
func (l *memoryLog) expectNoGrowth(t *testing.T, nodes []*node, duration time.Duration) {
	if duration < longRun {
		t.Logf("memory growth is checked only in a run of %v or more", longRun)
		return
	}
	steady := max(longRun/2, duration/4)
	for _, n := range nodes {
		for i, g := range gauges {
			early, late := l.computeMedian(n, i, steady, steady+duration/5), l.computeMedian(n, i, duration*4/5, 2*duration)
			t.Logf("%-8s %-13s %7.1f early, %7.1f late", n.name, g.name, early, late)
			switch {
			case early == 0 || late == 0:
				t.Errorf("%s gave no figure for %s", n.name, g.metric)
			case late > early*1.2+g.slack:
				t.Errorf("%s grew from %.1f to %.1f %s", n.name, early, late, g.name)
			}
		}
	}
}
