package cache

import "github.com/prometheus/client_golang/prometheus"

// Stats is the size of a store.
type Stats struct {
	Events     int
	EventBytes int64 // their JSON
	IndexBytes int64
	Bytes      int64 // all the memory that Budget counts
	Budget     int64
	FileBytes  int64
	Evictions  uint64
}

// Stats returns the store's size. It is cheap.
func (s *Store) Stats() Stats {
	stats := Stats{Budget: s.budget, FileBytes: s.db.FileSize(), Evictions: s.removed[causeEvicted].Load()}
	s.mu.RLock()
	defer s.mu.RUnlock()
	stats.Events, stats.EventBytes = int(s.contents.bySeq.Length), s.contents.eventBytes
	stats.IndexBytes, stats.Bytes = s.contents.getIndexBytes(), s.contents.getBytes()
	return stats
}

// collector reads a store's metrics when they are scraped.
type collector struct{ store *Store }

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value int64) {
		desc := prometheus.NewDesc("perch_store_"+name, help, nil, nil)
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value))
	}
	stats := c.store.Stats()
	gauge("events", "Events held.", int64(stats.Events))
	gauge("event_bytes", "Size of the stored events as JSON.", stats.EventBytes)
	gauge("index_bytes", "Memory taken by the indexes.", stats.IndexBytes)
	gauge("memory_bytes", "Memory that counts against the budget.", stats.Bytes)
	gauge("budget_bytes", "The memory budget, or 0 for none.", stats.Budget)
	gauge("file_bytes", "Size of the data file.", stats.FileBytes)

	counter := func(name, help, reason string, value uint64) {
		desc := prometheus.NewDesc("perch_store_"+name, help, []string{"reason"}, nil)
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), reason)
	}
	for reason := range causeCount {
		counter("removed_events_total", "Events that left the store.", reason.String(), c.store.removed[reason].Load())
	}
	const unsaved = "Cached events that were kept in memory only."
	counter("unsaved_events_total", unsaved, "backlog_full", c.store.backlog.overflowed.Load())
	counter("unsaved_events_total", unsaved, "write_failed", c.store.backlog.failed.Load())
}
