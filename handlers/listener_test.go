package handlers

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

const (
	healthCheck    = "GET /healthz HTTP/1.1\r\nHost: relay.example\r\n\r\n"
	unfinishedPost = "POST /v1/query HTTP/1.1\r\nHost: relay.example\r\nContent-Length: 100\r\n\r\n{"
)

// sendRaw connects and sends text, of which the server may refuse a part.
func (s *testNode) sendRaw(text string) net.Conn {
	s.t.Helper()
	conn := s.DialTCP()
	_, _ = io.WriteString(conn, text)
	return conn
}

// readStatus returns the status of the next response, or 0 if the server closes the connection.
func (s *testNode) readStatus(conn net.Conn) int {
	s.t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		s.t.Fatal("the server neither answered nor hung up")
	}
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	return response.StatusCode
}

func (s *testNode) waitForCounts(open, waiting int) {
	s.t.Helper()
	g := s.guard
	fixture.WaitUntil(s.t, "the guard has counted the connections", func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		return g.open == open && g.waiting.Len() == waiting && len(g.byPeer) == min(open, 1)
	})
}

// waitForIdleConnection waits until one connection is waited for, in that state and with
// that much of its headers read. It waits for its first bytes too, so a count would not do.
func (s *testNode) waitForIdleConnection(state http.ConnState, read int) {
	s.t.Helper()
	g := s.guard
	fixture.WaitUntil(s.t, "the server has read all that was sent", func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.waiting.Len() != 1 {
			return false
		}
		c := g.waiting.Front().Value.(*guardedConn) // it needs mu to go on, so its fields are at rest
		return http.ConnState(c.state.Load()) == state && c.headerCost >= read
	})
}

func (s *testNode) setMaxWaiting(n int) {
	g := s.guard
	g.mu.Lock()
	defer g.mu.Unlock()
	g.maxWaiting = n
}

func TestLongHeadersShareOneAllowance(t *testing.T) {
	for name, filler := range map[string]string{
		"one long line":    "Padding: " + strings.Repeat("x", 400_000) + "\r\n",
		"many short lines": strings.Repeat("a:"+strings.Repeat("x", 950)+"\r\n", 380), // net/http takes 500
	} {
		t.Run(name, func(t *testing.T) {
			s := startNode(t, edge.Config{Limits: edge.Limits{NoRateLimit: true}}, Config{})
			long := strings.Replace(healthCheck, "\r\n", "\r\n"+filler, 1)
			var stalledConns []net.Conn
			for headers := s.guard.headers; publicHeaders-headers.Used() > 420_000; {
				before := headers.Used()
				// Headers stay in memory while the body is awaited, too.
				stalledConns = append(stalledConns, s.sendRaw(strings.Replace(unfinishedPost, "\r\n", "\r\n"+filler, 1)))
				fixture.WaitUntil(t, "the headers are counted", func() bool { return headers.Used() > before+390_000 })
			}
			if status := s.readStatus(s.sendRaw(strings.Replace(long, filler, filler+filler[:len(filler)/16*4]+"x:\r\n", 1))); status != 0 && status != http.StatusServiceUnavailable {
				t.Errorf("long headers got %d with the budget exhausted", status)
			}
			if status := s.readStatus(s.sendRaw(healthCheck)); status != http.StatusOK {
				t.Errorf("short headers got %d", status)
			}

			for _, conn := range stalledConns {
				conn.Close()
			}
			whole := func() bool { return s.guard.headers.Used() == 0 }
			fixture.WaitUntil(t, "closed connections hold nothing", whole)
			if status := s.readStatus(s.sendRaw(long)); status != http.StatusOK {
				t.Errorf("long headers got %d with the budget unused", status)
			}
			fixture.WaitUntil(t, "an idle connection holds nothing", whole)
		})
	}
}

func TestTheLongestSilentConnectionMakesRoomAndStreamsStay(t *testing.T) {
	s := startNode(t, edge.Config{}, Config{})
	socket, _ := s.dialConn("/")
	stream := s.HTTP.Open(http.MethodGet, "/v1/stream?kinds=1", nil)
	defer stream.Body.Close()
	s.waitForCounts(1, 0)
	s.setMaxWaiting(1)

	const unfinishedHeaders = "GET / HTTP/1.1\r\nHo"
	for _, row := range []struct {
		beginning string
		state     http.ConnState
		read      int
	}{
		{"", http.StateNew, 0},
		{unfinishedHeaders, http.StateNew, len(unfinishedHeaders)},
		{unfinishedPost, http.StateActive, len(unfinishedPost)},
		{healthCheck, http.StateIdle, 0},
	} {
		silent := s.sendRaw(row.beginning)
		s.waitForIdleConnection(row.state, row.read)
		s.waitForCounts(2, 1)
		newConn := s.sendRaw("")
		if _, err := io.Copy(io.Discard, silent); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("after %q the connection was kept", row.beginning)
		}
		newConn.Close()
		s.waitForCounts(1, 0)
	}

	s.expectRelay(socket)
	e := fixture.Event(fixture.Key(1), 1, 1_700_000_000, "still here")
	s.HTTP.Post("/v1/events", e.JSON)
	for lines := bufio.NewScanner(stream.Body); !strings.Contains(lines.Text(), e.JSON); {
		if !lines.Scan() {
			t.Fatalf("the stream ended: %v", lines.Err())
		}
	}
}

func TestAnAddressHasABoundOnItsConnectionsUnlessExempt(t *testing.T) {
	const bound = 2 + spareConnections
	for name, c := range map[string]struct {
		noRateLimit bool
		trusted     []netip.Prefix
		expected    int
	}{
		"a client":           {expected: 0},
		"a trusted proxy":    {trusted: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}, expected: http.StatusOK},
		"with no rate limit": {noRateLimit: true, expected: http.StatusOK},
	} {
		t.Run(name, func(t *testing.T) {
			limits := edge.Limits{ConnectionsPerAddress: 1, NoRateLimit: c.noRateLimit}
			s := startNode(t, edge.Config{Limits: limits}, Config{TrustedProxies: c.trusted})
			for range bound {
				s.sendRaw("")
			}
			s.waitForCounts(bound, bound)
			if status := s.readStatus(s.sendRaw(healthCheck)); status != c.expected {
				t.Errorf("one more connection got %d, expected %d", status, c.expected)
			}
		})
	}
}

func TestAPrivatePortHasABoundOnItsConnections(t *testing.T) {
	private := &testNode{Embedded: harness.StartEmbedded(t, edge.Config{}), t: t}
	private.Server.Config, private.Server.Listener = NewServer(nil), GuardPrivate(private.Server.Listener, private.Node)
	private.guard = private.Server.Listener.(*guard)
	private.Serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	for i := range privateConnections {
		private.sendRaw(healthCheck)
		private.waitForCounts(i+1, 0)
	}
	if status := private.readStatus(private.sendRaw(healthCheck)); status != 0 {
		t.Errorf("one more connection got %d", status)
	}
}
