package admin

import dto "github.com/prometheus/client_model/go"

// bucket counts the queries that took at most Seconds.
type bucket struct {
	Seconds float64 `json:"seconds"`
	Count   uint64  `json:"count"`
}

// summarizeTraffic returns the metrics that the dashboard charts. All but
// subscriptions are totals since the node started.
func summarizeTraffic(families []*dto.MetricFamily) object {
	series := make(map[string][]*dto.Metric, len(families))
	for _, family := range families {
		series[family.GetName()] = family.GetMetric()
	}
	return object{
		"queries":        sumByLabel(series["perch_queries_total"], "cache"),
		"refusals":       sumByLabel(series["perch_refusals_total"], "reason"),
		"served_events":  sum(series["perch_served_events_total"]),
		"served_bytes":   sum(series["perch_served_bytes_total"]),
		"fetched_events": sum(series["perch_fetched_events_total"]),
		"fetched_bytes":  sum(series["perch_fetched_bytes_total"]),
		"writes":         sum(series["perch_accepted_writes_total"]),
		"subscriptions":  sum(series["perch_subscriptions"]),
		"latency":        mergeBuckets(series["perch_query_duration_seconds"]),
	}
}

// sum adds up counters or gauges.
func sum(series []*dto.Metric) (total float64) {
	for _, m := range series {
		total += m.GetCounter().GetValue() + m.GetGauge().GetValue()
	}
	return total
}

func sumByLabel(counters []*dto.Metric, name string) map[string]float64 {
	totals := map[string]float64{}
	for _, m := range counters {
		for _, label := range m.GetLabel() {
			if label.GetName() == name {
				totals[label.GetValue()] += m.GetCounter().GetValue()
			}
		}
	}
	return totals
}

// mergeBuckets adds up the histograms of one family, which share their bounds.
func mergeBuckets(histograms []*dto.Metric) (merged []bucket) {
	for _, m := range histograms {
		for i, b := range m.GetHistogram().GetBucket() {
			if i == len(merged) {
				merged = append(merged, bucket{Seconds: b.GetUpperBound()})
			}
			merged[i].Count += b.GetCumulativeCount()
		}
	}
	return merged
}
