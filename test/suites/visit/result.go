package visit

import (
	"slices"
	"time"
)

// The shapes that Result.GetPublicQueries excludes, because no cache can answer them.
const (
	shapeSignIn = "sign-in"
	shapeDMs    = "DMs"
	shapeWrite  = "write"
)

// Sample is the outcome of one request.
type Sample struct {
	Shape      string
	Latency    time.Duration // until EOSE, OK or the failure
	EventCount int
	IsComplete bool // false after a refusal, a timeout, a disconnection or the hint "incomplete"
}

// Result holds the outcome of the measured visits.
type Result struct {
	Samples []Sample
	// Errors holds the first error of each visit that had one.
	Errors []error
	// StartedCount is the number of visits, measured or not, that started during the measurement.
	StartedCount int
}

// GroupByShape returns the samples of each shape.
func (r *Result) GroupByShape() map[string][]Sample {
	groups := map[string][]Sample{}
	for _, s := range r.Samples {
		groups[s.Shape] = append(groups[s.Shape], s)
	}
	return groups
}

// GetPublicQueries returns all samples except sign-ins, DMs and writes.
func (r *Result) GetPublicQueries() []Sample {
	return slices.DeleteFunc(slices.Clone(r.Samples), func(s Sample) bool {
		return s.Shape == shapeSignIn || s.Shape == shapeDMs || s.Shape == shapeWrite
	})
}
