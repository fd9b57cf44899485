package api

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	requests  *prometheus.CounterVec
	resumes   *prometheus.CounterVec
	connected prometheus.Gauge
	detached  prometheus.Gauge
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	streams := factory.NewGaugeVec(prometheus.GaugeOpts{
		Name: "perch_sse_streams",
		Help: "Streams and channels that are connected, or detached and waiting to be resumed.",
	}, []string{"state"})
	return &metrics{
		requests: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "perch_http_requests_total",
			Help: "Finished requests to the HTTP API, by operation and outcome: ok, or the status of the refusal.",
		}, []string{"operation", "outcome"}),
		resumes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "perch_sse_resumes_total",
			Help: "Reconnections with a Last-Event-ID, by outcome: resumed or reset.",
		}, []string{"outcome"}),
		connected: streams.WithLabelValues("connected"),
		detached:  streams.WithLabelValues("detached"),
	}
}
