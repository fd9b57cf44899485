// Package visit simulates client visits to a relay. A visit is one connection,
// whose queries are built from the results of its earlier ones.
package visit

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

// Config determines a sequence of visits: with equal configurations and equal answers, the queries are equal.
type Config struct {
	Population *workload.Population
	Newest     int64 // the end of the month of events that the relay stores
	Seed       uint64
	Mix        Mix
	Rate       float64       // visits per second; arrivals are a Poisson process
	ThinkTime  time.Duration // the mean pause before each user action

	WarmUpCount, MeasuredCount int // visits
	MaxConcurrency             int // an arrival waits while this many visits are in progress
}

// Target is where visits connect.
type Target struct {
	URLs    []string // on loopback; each visit picks one at random
	AuthURL string   // the relay URL in AUTH events
}

// Run starts visits at cfg.Rate, up to cfg.MaxConcurrency at once. It calls onMeasurementStart
// before the first measured visit, and onMeasurementEnd when all measured visits have finished.
// Unmeasured visits keep arriving until then, so that the load is constant.
func Run(ctx context.Context, cfg Config, target Target, onMeasurementStart, onMeasurementEnd func()) (*Result, error) {
	for _, url := range target.URLs {
		if err := load.CheckURL(url); err != nil {
			return nil, fmt.Errorf("target URL: %w", err)
		}
	}
	var all, measured sync.WaitGroup
	defer all.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	sessions := make([]*session, 0, cfg.MeasuredCount)
	finished, semaphore := make(chan struct{}), make(chan struct{}, cfg.MaxConcurrency)
	measured.Add(cfg.MeasuredCount)
	arrivals, arrivalTime := rand.New(rand.NewPCG(cfg.Seed, 6)), time.Now()
	for index := 0; ; index++ {
		arrivalTime = arrivalTime.Add(time.Duration(arrivals.ExpFloat64() / cfg.Rate * float64(time.Second)))
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-finished:
			onMeasurementEnd()
			return collectResult(sessions, index-cfg.WarmUpCount), nil
		case <-time.After(time.Until(arrivalTime)):
			semaphore <- struct{}{} // every visit ends, by timeout or cancellation at the latest
		}
		if index == cfg.WarmUpCount {
			onMeasurementStart()
		}
		s, url := newSession(&cfg, index), target.URLs[int(arrivals.Int32())%len(target.URLs)]
		isMeasured := index >= cfg.WarmUpCount && len(sessions) < cfg.MeasuredCount
		all.Go(func() {
			s.run(ctx, url, target.AuthURL)
			if isMeasured {
				measured.Done()
			}
			<-semaphore
		})
		if isMeasured {
			if sessions = append(sessions, s); len(sessions) == cfg.MeasuredCount {
				all.Go(func() { measured.Wait(); close(finished) })
			}
		}
	}
}

func collectResult(sessions []*session, startedCount int) *Result {
	result := &Result{StartedCount: startedCount}
	for _, s := range sessions {
		result.Samples = append(result.Samples, s.samples...)
		if s.err != nil {
			result.Errors = append(result.Errors, s.err)
		}
	}
	return result
}
