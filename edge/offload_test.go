package edge_test

import (
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/workload"
)

// BenchmarkOffload counts the load that a cold edge removes from an archive that gives no
// hints, caps its pages at 500 and breaks ties by arrival.
func BenchmarkOffload(b *testing.B) {
	corpus := workload.NewCorpus(workload.Generate(workload.Config{Seed: 1, Events: 20_000}))
	archive := mockrelay.Start(b, mockrelay.Options{PageCap: 500, TiesByArrival: true})
	archive.Add(corpus.Events...)
	for b.Loop() {
		c := connect(b, startEdge(b, edge.Config{}, archive))
		archive.ResetCounters()
		const n = 6000
		delivered, hits := 0, 0
		for i, f := range corpus.Popular(1).Mix(n) {
			answer := c.query(f)
			if delivered += len(answer.Events); i >= n/2 && answer.Cache == edge.Hit {
				hits++
			}
		}
		b.ReportMetric(100*float64(archive.Counters().EventsSent)/float64(delivered), "%sent")
		b.ReportMetric(100*float64(hits)/(n/2), "%hits")
		b.ReportMetric(float64(len(archive.Counters().Fetches)), "REQs")
	}
}
