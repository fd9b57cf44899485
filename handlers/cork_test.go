package handlers

import (
	"strings"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
)

func TestAnswersOfEverySizeAroundTheServersBufferArriveWhole(t *testing.T) {
	s := startNode(t, edge.Config{Limits: edge.Limits{NoRateLimit: true}}, Config{})
	const serverBuffer = 4 << 10 // net/http's write buffer
	sizes := []int{2 * serverBuffer, 100 * serverBuffer}
	// With the headers and the rest of the event, one of these fills the buffer exactly.
	for size := serverBuffer - 800; size < serverBuffer-550; size++ {
		sizes = append(sizes, size)
	}
	for _, size := range sizes {
		e := fixture.Event(fixture.Key(1), 1, 1_700_000_000, strings.Repeat("x", size))
		s.HTTP.Post("/v1/events", e.JSON)
		got := s.HTTP.Post("/v1/query", `{"ids":["`+e.ID.String()+`"]}`, "Accept-Encoding", "identity")
		if !strings.Contains(got.Body, e.JSON) {
			t.Fatalf("content of %d bytes came as %.100q", size, got.Body)
		}
	}
}
