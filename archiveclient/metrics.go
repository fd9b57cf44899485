package archiveclient

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/perch/perch/nostr"
)

// Metrics are shared by all archives, which a label tells apart.
type Metrics struct {
	up, connections                     *prometheus.GaugeVec
	requests, events, bytes, drops, end *prometheus.CounterVec
	fetchedEvents, fetchedBytes         prometheus.Counter
	duration                            *prometheus.HistogramVec
}

// NewMetrics registers the metrics with reg, which may be nil.
func NewMetrics(reg prometheus.Registerer) *Metrics {
	factory := promauto.With(reg)
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return factory.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, append([]string{"archive"}, labels...))
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{"archive"}, labels...))
	}
	total := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &Metrics{
		up:            gauge("perch_archive_up", "Whether the archive's reads, or its feed, are working.", "link"),
		connections:   gauge("perch_archive_connections", "Open connections to the archive.", "link"),
		requests:      counter("perch_archive_requests_total", "Requests to the archive, by outcome.", "type", "outcome"),
		events:        counter("perch_archive_events_total", "Events received from the archive.", "link"),
		bytes:         counter("perch_archive_received_bytes_total", "Bytes of messages received from the archive."),
		drops:         counter("perch_archive_dropped_total", "Messages from the archive that were not used.", "reason"),
		end:           counter("perch_archive_disconnects_total", "Connections to the archive that broke.", "link"),
		fetchedEvents: total("perch_fetched_events_total", "Events that archives sent in answer to fetches."),
		fetchedBytes:  total("perch_fetched_bytes_total", "JSON bytes of the events that archives sent in answer to fetches."),
		duration: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "perch_archive_request_duration_seconds", Help: "Time from asking the archive to its answer.",
			Buckets: prometheus.ExponentialBuckets(0.001, 2.5, 11),
		}, []string{"archive", "type"}),
	}
}

// link names what a connection is for.
type link string

const (
	linkFeed      link = "feed"
	linkRead      link = "read"
	linkWrite     link = "write"
	linkDedicated link = "own" // dialled for a caller
)

// dropReason says why a message from the archive was not used.
type dropReason string

const (
	dropOversized   dropReason = "oversized"
	dropUnreadable  dropReason = "unreadable"
	dropInvalid     dropReason = "invalid" // an event that does not parse or verify
	dropMismatch    dropReason = "not_matching"
	dropUnsolicited dropReason = "unasked" // includes what crossed a CLOSE on the wire
	dropDuplicate   dropReason = "duplicate"
	dropExcess      dropReason = "over_limit"
)

// meter records one archive's metrics.
type meter struct {
	*Metrics
	archive string
}

func (m meter) dropped(reason dropReason, n int) {
	if n > 0 {
		m.drops.WithLabelValues(m.archive, string(reason)).Add(float64(n))
	}
}

func (m meter) setUp(l link, up bool) {
	value := 0.0
	if up {
		value = 1
	}
	m.up.WithLabelValues(m.archive, string(l)).Set(value)
}

func (m meter) requested(kind string, began time.Time, err error) {
	outcome := "error"
	switch _, refused := errors.AsType[nostr.Refusal](err); {
	case err == nil:
		outcome = "ok"
		m.duration.WithLabelValues(m.archive, kind).Observe(time.Since(began).Seconds())
	case refused:
		outcome = "refused"
	case errors.Is(err, context.DeadlineExceeded):
		outcome = "timeout"
	case errors.Is(err, context.Canceled):
		outcome = "cancelled"
	case errors.Is(err, ErrUnavailable):
		outcome = "unavailable"
	}
	m.requests.WithLabelValues(m.archive, kind, outcome).Inc()
}
