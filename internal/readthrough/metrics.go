package readthrough

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Metrics counts an edge's work. It outlasts reloads.
type Metrics struct {
	fetches    *prometheus.CounterVec
	dropped    *prometheus.CounterVec
	feedEvents prometheus.Counter
	feedBreaks *prometheus.CounterVec

	auditMatches, auditMismatches prometheus.Counter
}

// NewMetrics registers the metrics with reg, which may be nil.
func NewMetrics(reg prometheus.Registerer) *Metrics {
	with := promauto.With(reg)
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	counters := func(name, help, label string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
	}
	audits := counters("perch_audits_total", "Hits that were compared with the archives' answer.", "result")
	return &Metrics{
		auditMatches: audits.WithLabelValues("match"), auditMismatches: audits.WithLabelValues("mismatch"),

		fetches:    counters("perch_fetches_total", "Fetches for the cache, by how they ended.", "result"),
		dropped:    counters("perch_fill_dropped_events_total", "Events from archives and peers that were not taken in.", "reason"),
		feedEvents: counter("perch_feed_events_total", "Events that the archives' feeds carried."),
		feedBreaks: counters("perch_feed_breaks_total", "Breaks in an archive's feed: down, or found silent by a check.", "reason"),
	}
}
