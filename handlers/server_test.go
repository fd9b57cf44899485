package handlers

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
)

func TestSlowRequestsAreDroppedWhileOlderStreamsLive(t *testing.T) {
	s := startNode(t, edge.Config{}, Config{}, func(server *http.Server) {
		// Every time-out that NewServer sets, and no other, becomes short, though not
		// so short that a busy machine loses the requests that are sent whole.
		for _, timeout := range []*time.Duration{&server.ReadHeaderTimeout, &server.ReadTimeout, &server.WriteTimeout, &server.IdleTimeout} {
			*timeout = min(*timeout, 4*time.Second)
		}
	})
	socket, _ := s.dialConn("/")
	stream := s.HTTP.Open(http.MethodGet, "/v1/stream?kinds=1", nil)
	defer stream.Body.Close()

	slow := map[string]net.Conn{}
	for _, beginning := range []string{
		"",
		"GET / HTTP/1.1\r\nHost: relay.example\r\nUpgrade: webso",
		"POST / HTTP/1.1\r\nHost: relay.example\r\nContent-Length: 100\r\n\r\n{",
		"GET /healthz HTTP/1.1\r\nHost: relay.example\r\n\r\n",
	} {
		conn := s.DialTCP()
		_, err := io.WriteString(conn, beginning)
		fixture.Check(t, err)
		slow[beginning] = conn
	}
	for beginning, conn := range slow {
		if _, err := io.Copy(io.Discard, conn); err != nil {
			t.Errorf("after %q the server did not hang up: %v", beginning, err)
		}
	}

	s.expectRelay(socket)
	e := fixture.Event(fixture.Key(1), 1, 1_700_000_000, "still here")
	s.HTTP.Post("/v1/events", e.JSON, "Content-Type", "application/json")
	for lines := bufio.NewScanner(stream.Body); !strings.Contains(lines.Text(), e.JSON); {
		if !lines.Scan() {
			t.Fatalf("the stream ended: %v", lines.Err())
		}
	}
}
