package handlers

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/coder/websocket"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

func startOrigin(t *testing.T, handler http.HandlerFunc) *url.URL {
	t.Helper()
	origin := httptest.NewServer(handler)
	t.Cleanup(origin.Close)
	return &url.URL{Scheme: "http", Host: origin.Listener.Addr().String()}
}

func TestSiteGetsWhatIsNotTheRelays(t *testing.T) {
	origin := startOrigin(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusTeapot)
		fmt.Fprint(w, r.Method, " ", r.RequestURI, " ", r.Header.Get("Authorization"), " ", string(body))
	})
	s := startNode(t, edge.Config{PublicURL: "wss://relay.example/nostr"}, Config{ProxyHTTP: origin})
	for _, row := range [][3]string{
		{http.MethodGet, "/", ""},
		{http.MethodGet, "/.well-known/nostr.json?name=a%20b", ""},
		{http.MethodPut, "/a%2Fb", "upload"},
		{http.MethodPost, "/", `{"method":"supportedmethods"}`},
	} {
		got := s.HTTP.Do(row[0], row[1], row[2], "Authorization", "Nostr abc", "Content-Type", "application/nostr+json+rpc")
		if got.Status != http.StatusTeapot || got.Body != row[0]+" "+row[1]+" Nostr abc "+row[2] {
			t.Errorf("%v: got %+v", row, got)
		}
	}
	for _, path := range []string{"/", "/nostr", "/healthz", "/openapi.json"} {
		if got := s.HTTP.Get(path, "Accept", relayInfoType); got.Status != http.StatusOK {
			t.Errorf("%s: got %+v", path, got)
		}
	}
	for _, path := range []string{"/", "/nostr/"} {
		conn, _ := s.dialConn(path)
		s.expectRelay(conn)
	}
}

func TestSiteHearsNoAddressThatAClientMadeUp(t *testing.T) {
	names := []string{"X-Forwarded-For", "X-Real-IP", "X-Forwarded-Host", "X-Forwarded-Proto", "Forwarded", "CF-Connecting-IP"}
	origin := startOrigin(t, func(w http.ResponseWriter, r *http.Request) {
		for _, name := range names {
			fmt.Fprint(w, r.Header.Values(name))
		}
	})
	claims := []string{
		names[0], "198.51.100.1, 192.0.2.1", names[1], "198.51.100.2", names[2], "shop.example",
		names[3], "http", names[4], "for=198.51.100.3", names[5], "198.51.100.4",
	}
	node := edge.Config{PublicURL: "wss://relay.example"}

	direct := startNode(t, node, Config{ProxyHTTP: origin})
	expected := fmt.Sprintf("[127.0.0.1][127.0.0.1][%s][https][][]", direct.Addr)
	if got := direct.HTTP.Get("/pay", claims...); got.Body != expected {
		t.Errorf("from a client: got %s, expected %s", got.Body, expected)
	}
	behind := startNode(t, node, Config{ProxyHTTP: origin, TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}})
	expected = "[192.0.2.1][192.0.2.1][shop.example][http][][]"
	if got := behind.HTTP.Get("/pay", claims...); got.Body != expected {
		t.Errorf("from a trusted proxy: got %s, expected %s", got.Body, expected)
	}
}

func TestSiteThatFailsIsABadGateway(t *testing.T) {
	origin := startOrigin(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	got := startNode(t, edge.Config{}, Config{ProxyHTTP: origin}).HTTP.Get("/pay")
	if got.Status != http.StatusBadGateway || strings.Contains(got.Body, origin.Host) {
		t.Errorf("got %+v", got)
	}
}

func TestProxyingToItselfIsNamed(t *testing.T) {
	var s *testNode
	started := make(chan struct{})
	origin := startOrigin(t, func(w http.ResponseWriter, r *http.Request) {
		<-started
		s.handler.ServeHTTP(w, r)
	})
	s = startNode(t, edge.Config{}, Config{ProxyHTTP: origin})
	close(started)
	if got := s.HTTP.Get("/pay"); got.Status != http.StatusLoopDetected {
		t.Errorf("got %+v", got)
	}
}

func TestSitesStreamsFlowUntilShutdown(t *testing.T) {
	origin := startOrigin(t, func(w http.ResponseWriter, r *http.Request) {
		if !isWebSocketUpgrade(r) {
			fmt.Fprintln(w, "first")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		} else if conn, err := websocket.Accept(w, r, nil); err == nil {
			_ = conn.Write(r.Context(), websocket.MessageText, []byte("first"))
			<-conn.CloseRead(r.Context()).Done()
		}
	})
	s := startNode(t, edge.Config{}, Config{ProxyHTTP: origin})
	stream := s.HTTP.Open(http.MethodGet, "/invoice", nil)
	defer stream.Body.Close()
	lines := bufio.NewScanner(stream.Body)
	conn, _ := s.dialConn("/chat")
	ctx := fixture.NewContext(t)
	if _, got, err := conn.Read(ctx); string(got) != "first" || !lines.Scan() || lines.Text() != "first" {
		t.Fatalf("got %q, %v and %q", got, err, lines.Text())
	}
	s.Shutdown()
	if _, _, err := conn.Read(ctx); err == nil || lines.Scan() || ctx.Err() != nil {
		t.Errorf("a stream outlived the shutdown: %v, %v", err, ctx.Err())
	}
}

// The clock is synthetic: in real time, a machine stall during a write makes any client look slow.
func TestMemoryPressureDropsStalledDownloadAndKeepsIdleStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { synctest.Sleep(2 * time.Second) }) // BuntDB's goroutine exits at its next tick
		proceed := make(chan struct{})
		origin := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/download" {
				_, _ = io.CopyN(w, rand.Reader, 1<<20)
				return
			}
			fmt.Fprint(w, "first ")
			_ = http.NewResponseController(w).Flush()
			select {
			case <-proceed:
			case <-r.Context().Done():
			}
			fmt.Fprint(w, "last")
		}))
		memory := fixture.NewMemory(fixture.MemoryAmple)
		node := harness.StartEmbedded(t, edge.Config{Memory: memory.Read})
		handler := New(node.Node, Config{ProxyHTTP: &url.URL{Scheme: "http", Host: "origin.example"}})
		handler.proxy.reverse.Transport, node.ShutdownHandler = origin.Client().Transport, handler.Shutdown
		client := testclient.NewHTTP(t, "http://relay.example")
		transport := httptest.NewTestServer(t, handler).Client().Transport.(*http.Transport)
		client.Transport = transport

		download := fixture.Must(transport.DialContext(t.Context(), "tcp", "relay.example:80"))
		defer download.Close()
		// An in-memory connection's buffer is unbounded by default.
		download.(interface{ SetReadBufferSize(int) }).SetReadBufferSize(64 << 10)
		fixture.Must(io.WriteString(download, "GET /download HTTP/1.1\r\nHost: relay.example\r\n\r\n"))
		stream := client.Open(http.MethodGet, "/stream", nil)
		defer stream.Body.Close()
		fixture.Must(io.ReadFull(stream.Body, make([]byte, len("first "))))

		memory.Store(fixture.MemoryShort)
		fixture.WaitUntil(t, "the download has ended", func() bool {
			return node.CountRefusals("holding_memory") == 1 && handler.proxy.open.Load() == 1
		})
		memory.Store(fixture.MemoryFull)
		fixture.WaitUntil(t, "memory is measured as full", node.Memory().IsFull)
		client.Get("/download").Expect(http.StatusServiceUnavailable)
		synctest.Sleep(time.Second) // ten times the lag from which a consumer is slow
		close(proceed)
		if rest, err := io.ReadAll(stream.Body); string(rest) != "last" {
			t.Errorf("the stream ended with %q, %v", rest, err)
		}
	})
}
