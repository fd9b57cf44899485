package main

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/perch/perch/test/suites/visit"
)

// requestSummary describes a set of requests. Its percentiles are NaN if the set is empty.
type requestSummary struct {
	count, incompleteCount, localPercent, meanEventCount, p50, p95 float64
}

// summarizeRequests counts a request as local if it was complete in less than roundTrip.
func summarizeRequests(samples []visit.Sample, roundTrip time.Duration) requestSummary {
	summary := requestSummary{count: float64(len(samples)), p50: math.NaN(), p95: math.NaN()}
	var latencies []time.Duration
	for _, s := range samples {
		latencies = append(latencies, s.Latency)
		summary.meanEventCount += float64(s.EventCount) / summary.count
		if !s.IsComplete {
			summary.incompleteCount++
		} else if s.Latency < roundTrip {
			summary.localPercent += 100 / summary.count
		}
	}
	if slices.Sort(latencies); len(latencies) > 0 {
		summary.p50, summary.p95 = toMilliseconds(percentile(latencies, 50)), toMilliseconds(percentile(latencies, 95))
	}
	return summary
}

func formatTarget(edgeCount int) string {
	if edgeCount == 0 {
		return "direct"
	}
	return fmt.Sprintf("edges: %d", edgeCount)
}

// getArchiveCPUPerVisit returns milliseconds.
func (r *visitRun) getArchiveCPUPerVisit() float64 {
	return toMilliseconds(r.end.archiveCPU-r.start.archiveCPU) / float64(r.StartedCount)
}

// addTotals adds the run's column to totals.
func (r *visitRun) addTotals(totals *table, direct *visitRun, roundTrip time.Duration) {
	public, visitCount := summarizeRequests(r.GetPublicQueries(), roundTrip), float64(r.StartedCount)
	column, edgeCPU := formatTarget(r.edgeCount), toMilliseconds(r.end.edgeCPU-r.start.edgeCPU)/visitCount
	for _, f := range []measurement{
		{"public queries", public.count},
		{"local, %", public.localPercent},
		{"p50 ms", public.p50},
		{"p95 ms", public.p95},
		{"events per query", public.meanEventCount},
		{"incomplete answers, of all requests", summarizeRequests(r.Samples, roundTrip).incompleteCount},
		{"visits with an error", float64(len(r.Errors))},
		{"archive CPU ms per visit", r.getArchiveCPUPerVisit()},
		{"archive requests per visit", float64(r.end.requestCount-r.start.requestCount) / visitCount},
		{"archive kB per visit", float64(r.end.byteCount-r.start.byteCount) / 1000 / visitCount},
		{"edge CPU ms per visit", edgeCPU},
		{"edge CPU ÷ direct archive CPU", edgeCPU / direct.getArchiveCPUPerVisit()},
		{"load generator CPU, % of a core", 100 * (r.end.loadCPU - r.start.loadCPU).Seconds() / r.end.readAt.Sub(r.start.readAt).Seconds()},
	} {
		totals.add([]sample{{column, f}})
	}
	if len(r.Errors) > 0 {
		totals.addNote(column, fmt.Errorf("first error: %w", r.Errors[0]))
	}
}

// buildShapeTable returns a table with one line for each shape.
func (r *visitRun) buildShapeTable(direct *visitRun, roundTrip time.Duration) *table {
	t := &table{title: "Visits by query shape, " + formatTarget(r.edgeCount)}
	groups, directGroups := r.GroupByShape(), direct.GroupByShape()
	for _, shape := range slices.Sorted(maps.Keys(groups)) {
		addCell := func(column string, value float64) { t.add([]sample{{column, measurement{shape, value}}}) }
		summary := summarizeRequests(groups[shape], roundTrip)
		addCell("requests", summary.count)
		addCell("events per request", summary.meanEventCount)
		addCell("incomplete", summary.incompleteCount)
		addCell("p50 ms", summary.p50)
		addCell("p95 ms", summary.p95)
		if r != direct {
			baseline := summarizeRequests(directGroups[shape], roundTrip)
			addCell("p50 ÷ direct", summary.p50/baseline.p50)
			addCell("p95 ÷ direct", summary.p95/baseline.p95)
			addCell("local, %", summary.localPercent)
		}
	}
	return t
}
