package edge

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	queries                           [Stale + 1]prometheus.Counter
	durations                         [Stale + 1]prometheus.Observer
	incompleteAnswers, acceptedWrites prometheus.Counter
}

func newMetrics(registry prometheus.Registerer, n *Node) *metrics {
	with := promauto.With(registry)
	m := &metrics{
		incompleteAnswers: with.NewCounter(prometheus.CounterOpts{Name: "perch_incomplete_answers_total", Help: "Answers that were marked incomplete."}),
		acceptedWrites:    with.NewCounter(prometheus.CounterOpts{Name: "perch_accepted_writes_total", Help: "Writes answered with OK true."}),
	}
	queries := with.NewCounterVec(prometheus.CounterOpts{
		Name: "perch_queries_total", Help: "Queries answered, by what the cache did.",
	}, []string{"cache"})
	durations := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "perch_query_duration_seconds", Help: "Time from a query to its whole answer being ready to send.",
		Buckets: prometheus.ExponentialBuckets(10e-6, 3, 13),
	}, []string{"cache"})
	for status := range Stale + 1 {
		m.queries[status], m.durations[status] = queries.WithLabelValues(status.String()), durations.WithLabelValues(status.String())
	}
	addGauge := func(name, help string, getValue func() int64) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(getValue()) })
	}
	addGauge("perch_connections", "Open client connections and requests.", func() int64 { return int64(n.countSessions()) })
	addGauge("perch_own_connections", "Connections to archives on behalf of single clients.", n.env.DedicatedConnections.Used)
	addGauge("perch_waiting_queries", "Queries waiting for an archive.", n.quotas.CountMisses)
	addGauge("perch_open_syncs", "Open NIP-77 reconciliations.", n.quotas.CountSyncs)
	addGauge("perch_memory_pressure", "1 while memory is short, and 2 while it is full.", func() int64 { return int64(n.env.Memory.Pressure()) })
	addGauge("perch_cache_ceded_bytes", "Bytes of an edge's cache that it has given up while clients need the memory.",
		func() int64 { return n.backend.GetStatus().ShrunkBytes })
	return m
}

func (m *metrics) recordAnswer(end End, began time.Time) {
	m.queries[end.Cache].Inc()
	m.durations[end.Cache].Observe(time.Since(began).Seconds())
	if !end.Complete() {
		m.incompleteAnswers.Inc()
	}
}
