package finder

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// dropReason is why a mention did not make a candidate, or a candidate left the list.
type dropReason string

const (
	notDropped      dropReason = ""
	dropMalformed   dropReason = "malformed"
	dropPrivate     dropReason = "private"
	dropAuthorQuota dropReason = "author_quota"
	dropSourceQuota dropReason = "source_quota"
	dropListFull    dropReason = "list_full"
)

// metrics is one collector, so that it is registered as a whole.
type metrics struct {
	prometheus.Collector
	found, queried, mined prometheus.Counter
	dropped               map[dropReason]prometheus.Counter
	apiFailures, checks   *prometheus.CounterVec
	candidates            prometheus.Gauge
	cycleDuration         prometheus.Histogram
}

// newMetrics returns new metrics, or those that an earlier finder registered with reg.
func newMetrics(reg prometheus.Registerer) (*metrics, error) {
	collectors := prometheus.NewRegistry()
	factory := promauto.With(collectors)
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	// service_counter and cycle_duration_seconds keep the names that BigBrotr's dashboards use.
	service := counters("service_counter", "The finder's totals: candidates added to the list, and requests to API sources.", "name")
	m := &metrics{
		Collector:   collectors,
		found:       service.WithLabelValues("candidates_found"),
		queried:     service.WithLabelValues("apis_queried"),
		mined:       counters("perch_finder_events_mined_total", "Events searched for relay URLs, once for each archive that served them.").WithLabelValues(),
		dropped:     map[dropReason]prometheus.Counter{},
		apiFailures: counters("perch_finder_api_failures_total", "Requests to API sources that failed.", "reason"),
		checks:      counters("perch_finder_checks_total", "Probes of candidates.", "result"),
		candidates:  factory.NewGauge(prometheus.GaugeOpts{Name: "perch_finder_candidates", Help: "Relays on the candidate list."}),
		cycleDuration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "cycle_duration_seconds", Help: "How long the finder's cycles take.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 11),
		}),
	}
	dropped := counters("perch_finder_dropped_total", "Relay URLs that were kept off the list or removed from it.", "reason")
	for _, reason := range []dropReason{dropMalformed, dropPrivate, dropAuthorQuota, dropSourceQuota, dropListFull} {
		m.dropped[reason] = dropped.WithLabelValues(string(reason))
	}
	if reg == nil {
		return m, nil
	}
	err := reg.Register(m)
	if duplicate, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
		return duplicate.ExistingCollector.(*metrics), nil
	}
	return m, err
}
