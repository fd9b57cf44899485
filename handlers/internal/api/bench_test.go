package api_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

// discard leaves the socket out, so that the figure is this package's and the node's.
type discard http.Header

func (d discard) Header() http.Header            { return http.Header(d) }
func (discard) Write(p []byte) (int, error)      { return len(p), nil }
func (discard) SetWriteDeadline(time.Time) error { return nil }
func (discard) WriteHeader(status int) {
	if status != http.StatusOK {
		panic(status)
	}
}

func BenchmarkQuery(b *testing.B) {
	s := startNode(b)
	for i := range int64(500) {
		s.publishEvents(newNote(i, fmt.Sprint(i, strings.Repeat(" some words", 40))))
	}
	for _, encoding := range []string{"identity", "zstd", "gzip"} {
		for _, limit := range []int{1, 50, 500} {
			b.Run(fmt.Sprintf("%s/limit=%d", encoding, limit), func(b *testing.B) {
				request := httptest.NewRequest(http.MethodGet, fmt.Sprintf("/v1/query?kinds=1&limit=%d", limit), nil)
				request.Header.Set("Accept-Encoding", encoding)
				w := discard{}
				b.ReportAllocs()
				for b.Loop() {
					clear(w)
					s.handler.ServeHTTP(w, request)
				}
			})
		}
	}
}
