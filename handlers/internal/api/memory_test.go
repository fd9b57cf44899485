package api_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/klauspost/compress/gzhttp"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/test/fixture"
)

func withMemory(memory *fixture.Memory) option {
	return func(c *edge.Config, _ *api.Config) { c.Memory = memory.Read }
}

func TestStalledReadersAreDroppedWhenMemoryIsShort(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryAmple)
	s := startNode(t, withMemory(memory))
	s.publishEvents(bulkyNotes(12, 900_000)...)
	for _, path := range []string{"/v1/query", "/v1/stream"} {
		conn := fixture.Must(net.Dial("tcp", s.Addr))
		defer conn.Close()
		fixture.Check(t, conn.(*net.TCPConn).SetReadBuffer(64<<10))
		fixture.Must(fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: relay.example\r\n\r\n", path))
	}
	s.WaitForMetric(2, "perch_connections")

	memory.Store(fixture.MemoryShort)
	s.WaitForRefusals("holding_memory", 2)
	s.WaitForMetric(0, "perch_connections")
}

func TestAnswersAreTheSameButNotCompressedWhileMemoryIsShort(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryAmple)
	s := startNode(t, withMemory(memory))
	s.publishEvents(bulkyNotes(3, 9000)...)
	expected := s.getJSON("/v1/query").body

	memory.Store(fixture.MemoryShort)
	fixture.WaitUntil(t, "memory has been measured", s.Memory().IsShort)
	for _, encoding := range []string{"identity", "gzip", "zstd"} {
		// On a socket, a busy machine could make this client seem slow, and so have it dropped.
		got, request := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/v1/query", nil)
		request.Header.Set("Accept-Encoding", encoding)
		s.handler.ServeHTTP(got, request)
		expectHeader(t, got.Header(), gzhttp.HeaderNoCompression, "")
		if got.Body.String() != expected {
			t.Errorf("with %s: %.100q", encoding, got.Body)
		}
	}
}

func TestAFullNodeAsksForARetry(t *testing.T) {
	s := startNode(t, withMemory(fixture.NewMemory(fixture.MemoryFull)))
	fixture.WaitUntil(t, "memory has been measured", s.Memory().IsFull)
	refused := s.expectStatus(http.StatusServiceUnavailable, http.MethodGet, "/v1/query", "")
	expectHeader(t, refused.header, "Retry-After", "2")
	if !strings.Contains(refused.Detail, "short of memory") {
		t.Errorf("got %s", refused.body)
	}
}

// slowReader has the node waiting with a mebibyte, and makes memory ample if it is dropped.
type slowReader struct {
	memory *fixture.Memory
	since  time.Time
}

func (r slowReader) Backlog() budget.Backlog { return budget.Backlog{Stored: 1 << 20, Since: r.since} }
func (r slowReader) Abandon()                { r.memory.Store(fixture.MemoryAmple) }

// stuckResponse takes nothing until it is released, and makes memory ample if it is dropped.
type stuckResponse struct {
	http.ResponseWriter
	memory  *fixture.Memory
	writing atomic.Bool
	release chan struct{}
}

func (w *stuckResponse) Write([]byte) (int, error) {
	w.writing.Store(true)
	<-w.release
	return 0, os.ErrDeadlineExceeded
}

func (w *stuckResponse) SetWriteDeadline(deadline time.Time) error {
	if time.Until(deadline) <= 0 {
		w.memory.Store(fixture.MemoryAmple)
	}
	return nil
}

func TestAnAnswerOfIdsWeighsAsMuchAsTheEventsThatItKeeps(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryAmple)
	s := startNode(t, withMemory(memory))
	s.publishEvents(bulkyNotes(12, 900_000)...)
	request := httptest.NewRequest(http.MethodPost, "/v1/channel/query", strings.NewReader("{}"))
	request.Header.Set("Authorization", s.openChannel().bearer[1])
	w := &stuckResponse{ResponseWriter: httptest.NewRecorder(), memory: memory, release: make(chan struct{})}
	var serving sync.WaitGroup
	defer serving.Wait()
	defer close(w.release)
	serving.Go(func() { s.handler.ServeHTTP(w, request) })
	fixture.WaitUntil(t, "the answer is being written", w.writing.Load)
	lighter := slowReader{memory, time.Now()}
	s.Memory().Register(lighter)
	fixture.WaitUntil(t, "both count as slow", func() bool { return time.Since(lighter.since) > time.Second/4 })

	memory.Store(fixture.MemoryShort)
	fixture.WaitUntil(t, "one reader is dropped", func() bool { return memory.Load() == fixture.MemoryAmple })
	if !s.Memory().Unregister(lighter) {
		t.Error("the lighter reader was dropped first")
	}
}
