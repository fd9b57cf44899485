// Package refusal names each reason for which a node refuses a request or drops
// a client, and counts them. docs/monitoring.md describes the reasons.
package refusal

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/perch/perch/nostr"
)

// Reason is a value of the label "reason" of perch_refusals_total.
type Reason string

// Recorder counts refusals and drops.
type Recorder struct{ counts *prometheus.CounterVec }

// NewRecorder registers the counter with registry, which may be nil.
func NewRecorder(registry prometheus.Registerer) *Recorder {
	options := prometheus.CounterOpts{Name: "perch_refusals_total", Help: "Requests refused and clients dropped, by reason."}
	return &Recorder{promauto.With(registry).NewCounterVec(options, []string{"reason"})}
}

// Record counts one refusal or drop.
func (r *Recorder) Record(reason Reason) { r.counts.WithLabelValues(string(reason)).Inc() }

// Refuse records reason, and returns the refusal to send to the client.
func (r *Recorder) Refuse(reason Reason, prefix nostr.Prefix, format string, args ...any) nostr.Refusal {
	r.Record(reason)
	return nostr.Refuse(prefix, format, args...)
}
