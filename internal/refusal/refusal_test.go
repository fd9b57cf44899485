package refusal

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestRefuseCountsItsReasonAndReturnsTheWireText(t *testing.T) {
	registry := prometheus.NewRegistry()
	recorder := NewRecorder(registry)
	recorder.Record(Full)
	if text := recorder.Refuse(Full, nostr.PrefixError, "%d bytes", 7).Error(); text != "error: 7 bytes" {
		t.Errorf("the refusal is %q", text)
	}
	if count := fixture.Metric(t, registry, "perch_refusals_total", "full"); count != 2 {
		t.Errorf("the count is %v, expected 2", count)
	}
}
