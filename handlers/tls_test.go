package handlers

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

func TestTheHandlerServesWithOrWithoutTLSAndAGuard(t *testing.T) {
	for _, c := range []struct{ hasTLS, hasHTTP2, hasGuard bool }{
		{}, {hasTLS: true}, {hasGuard: true}, {hasTLS: true, hasGuard: true}, {hasTLS: true, hasHTTP2: true, hasGuard: true},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), fixture.Timeout)
			defer cancel()
			node := fixture.Must(edge.Start(edge.Config{Limits: edge.Limits{ConnectionsPerAddress: 2}}))
			defer node.Close()
			handler := New(node, Config{})
			defer func() { fixture.Check(t, handler.Shutdown(ctx)) }()
			server := httptest.NewUnstartedServer(handler)
			defer server.Close()
			if server.EnableHTTP2 = c.hasHTTP2; c.hasGuard {
				server.Config, server.Listener = NewServer(handler), handler.Guard(server.Listener)
			}
			if c.hasTLS {
				server.StartTLS()
			} else {
				server.Start()
			}

			// More consecutive connections than one address may have at once.
			for i := range 3 * spareConnections {
				request := fixture.Must(http.NewRequestWithContext(ctx, http.MethodGet, server.URL+"/healthz", nil))
				request.Close = true
				response, err := server.Client().Do(request)
				if err != nil {
					t.Fatalf("connection %d: %v", i+1, err)
				}
				response.Body.Close()
			}

			e := fixture.Event(fixture.Key(1), 1, 1_700_000_000, strings.Repeat("x", 20_000))
			request := fixture.Must(http.NewRequestWithContext(ctx, http.MethodPost, server.URL+"/v1/events", strings.NewReader(e.JSON)))
			fixture.Must(server.Client().Do(request)).Body.Close() //nolint:bodyclose // it is closed here
			//nolint:bodyclose // the library closes it
			conn, _, err := websocket.Dial(ctx, server.URL, &websocket.DialOptions{HTTPClient: server.Client()})
			fixture.Check(t, err)
			defer func() { _ = conn.CloseNow() }()
			fixture.Check(t, conn.Write(ctx, websocket.MessageText, []byte(`["REQ","s",{}]`)))
			for message := []byte(nil); !strings.Contains(string(message), e.JSON); {
				_, message, err = conn.Read(ctx)
				fixture.Check(t, err)
			}
		})
	}
}

func TestOnlyIdleConnectionsAreEvictedUnderTLS(t *testing.T) {
	for name, hasHTTP2 := range map[string]bool{"HTTP1": false, "HTTP2": true} {
		t.Run(name, func(t *testing.T) {
			s := &testNode{Embedded: harness.StartEmbedded(t, edge.Config{}), t: t}
			handler := New(s.Node, Config{})
			s.guard = handler.Guard(s.Server.Listener).(*guard)
			s.Server.Config, s.Server.Listener, s.Server.EnableHTTP2 = NewServer(handler), s.guard, hasHTTP2
			s.ServeTLS(handler)
			s.setMaxWaiting(1)
			client := s.Server.Client()
			stream, err := client.Get(s.Server.URL + "/v1/stream?kinds=1")
			fixture.Check(t, err)
			defer stream.Body.Close()
			s.waitForCounts(1, 0)

			idleConn := s.sendRaw("")
			s.waitForCounts(2, 1)
			e := fixture.Event(fixture.Key(1), 1, 1_700_000_000, "live")
			s.CommitEvents(e)
			for lines := bufio.NewScanner(stream.Body); !strings.Contains(lines.Text(), e.JSON); {
				if !lines.Scan() {
					t.Fatalf("the stream ended: %v", lines.Err())
				}
			}
			idleConn.Close()
			s.waitForCounts(1, 0)

			stream.Body.Close()
			if hasHTTP2 { // the connection outlives its stream
				s.waitForCounts(1, 1)
			}
		})
	}
}
