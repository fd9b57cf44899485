package handlers

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

func TestRelayInfoAllowsAnyOriginUnasked(t *testing.T) {
	s := startNode(t, edge.Config{Identity: nostr.RelayInfo{Name: "Roost"}}, Config{})
	document := s.HTTP.Get("/", "Accept", "text/html, Application/Nostr+JSON;q=0.9")
	var info nostr.RelayInfo
	fixture.Check(t, json.Unmarshal([]byte(document.Body), &info))
	if info.Name != "Roost" || !info.SupportedNIPs.Has(11) || info.Limitation.MaxMessageLength != 1<<20 ||
		document.Header.Get("Content-Type") != relayInfoType || document.Header.Get("Vary") != "Accept" {
		t.Errorf("got %+v", document)
	}
	for _, got := range []testclient.Response{document, s.HTTP.Do(http.MethodOptions, "/", "")} {
		if got.Status/100 != 2 || got.Header.Get("Access-Control-Allow-Origin") != "*" ||
			got.Header.Get("Access-Control-Allow-Headers") == "" || got.Header.Get("Access-Control-Allow-Methods") == "" {
			t.Errorf("got %+v", got)
		}
	}
}

func TestBrowserGetsAPlainPage(t *testing.T) {
	s := startNode(t, edge.Config{PublicURL: "wss://relay.example", Identity: nostr.RelayInfo{Name: "<script>"}}, Config{})
	got := s.HTTP.Get("/", "Accept", "text/html")
	if !strings.HasPrefix(got.Body, "<script>\n") || !strings.Contains(got.Body, "wss://relay.example") ||
		!strings.HasPrefix(got.Header.Get("Content-Type"), "text/plain") || got.Header.Get("X-Content-Type-Options") != "nosniff" {
		t.Errorf("got %+v", got)
	}
}

func TestRoutesWithNoSiteBehind(t *testing.T) {
	s := startNode(t, edge.Config{}, Config{})
	for _, row := range []struct {
		method, path string
		status       int
	}{
		{http.MethodHead, "/healthz", http.StatusOK},
		{http.MethodGet, "/openapi.json", http.StatusOK},
		{http.MethodGet, "/v1/query?kinds=1", http.StatusOK},
		{http.MethodPost, "/", http.StatusMethodNotAllowed},
		{http.MethodGet, "/metrics", http.StatusNotFound},
	} {
		if got := s.HTTP.Do(row.method, row.path, ""); got.Status != row.status {
			t.Errorf("%s %s: got %+v", row.method, row.path, got)
		}
	}
	conn, _ := s.dialConn("/inbox")
	s.expectRelay(conn)
}

func TestDrainingNodeIsHealthyButNotReady(t *testing.T) {
	s := startNode(t, edge.Config{}, Config{})
	if got := s.HTTP.Get("/readyz"); got.Status != http.StatusOK {
		t.Errorf("before: %+v", got)
	}
	s.Drain()
	if ready, healthy := s.HTTP.Get("/readyz"), s.HTTP.Get("/healthz"); ready.Status != http.StatusServiceUnavailable || healthy.Status != http.StatusOK {
		t.Errorf("after: %+v and %+v", ready, healthy)
	}
}

func TestShutdownEndsWebSocketsAndStreams(t *testing.T) {
	s := startNode(t, edge.Config{}, Config{})
	conn, _ := s.dialConn("/")
	s.expectRelay(conn)
	stream := s.HTTP.Open(http.MethodGet, "/v1/stream?kinds=1", nil)
	defer stream.Body.Close()
	s.Shutdown()
	if messages, code := conn.ReadUntilClose(); len(messages) > 0 || code != websocket.StatusGoingAway {
		t.Errorf("the WebSocket ended with %q and close code %d", messages, code)
	}
	if _, err := io.Copy(io.Discard, stream.Body); errors.Is(err, context.DeadlineExceeded) {
		t.Error("the stream did not end")
	}
}
