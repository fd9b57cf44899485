package api_test

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/labstack/echo/v4"
	"go.uber.org/goleak"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

func TestMain(m *testing.M) {
	// BuntDB's goroutine notices Close only at its next tick.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/tidwall/buntdb.(*DB).backgroundManager"))
}

// testNode is a node that serves only the API.
type testNode struct {
	*harness.Embedded
	t       testing.TB
	api     *api.API
	handler http.Handler
	// HTTP shadows the node's client, so that a copy can have another.
	HTTP testclient.HTTP
}

type option func(*edge.Config, *api.Config)

func startNode(t testing.TB, options ...option) *testNode {
	t.Helper()
	nodeConfig := harness.NewConfig()
	config := api.Config{ClientAddr: func(r *http.Request) netip.Addr {
		addr, _ := netip.ParseAddr(r.Header.Get("Test-Client"))
		if !addr.IsValid() {
			return netip.MustParseAddrPort(r.RemoteAddr).Addr()
		}
		return addr
	}}
	for _, apply := range options {
		if apply != nil {
			apply(&nodeConfig, &config)
		}
	}
	node, router := harness.StartEmbedded(t, nodeConfig), echo.New()
	config.Metrics, config.Log = node.Registry, slog.New(slog.DiscardHandler)
	config.MessageBudget = cmp.Or(config.MessageBudget, inbound.NewForMessages(node.Node))
	s := &testNode{Embedded: node, t: t, api: api.New(node.Node, config), handler: router, HTTP: *node.HTTP}
	s.api.Mount(router)
	node.ShutdownHandler = s.api.Shutdown
	node.Serve(router)
	return s
}

// withBaseURL returns the same node, reached at another URL.
func (s *testNode) withBaseURL(url string) *testNode {
	other := *s
	other.HTTP.URL = url
	return &other
}

// withSmallWindow returns the same node, for a client with a small socket receive buffer.
func (s *testNode) withSmallWindow() *testNode {
	other := *s
	other.HTTP.Transport = &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			err = conn.(*net.TCPConn).SetReadBuffer(128 << 10)
		}
		return conn, err
	}}
	return &other
}

func (s *testNode) waitForStreams(state string, expected int) {
	s.t.Helper()
	s.WaitForMetric(expected, "perch_sse_streams", state)
}

func newNote(createdAt int64, content string, tags ...[]string) *nostr.Event {
	return fixture.Event(fixture.Key(1), 1, createdAt, content, tags...)
}

func newGiftWrap(to *nostr.SecretKey, createdAt int64) *nostr.Event {
	return fixture.Event(fixture.Key(9), nostr.KindGiftWrap, createdAt, "sealed", []string{"p", to.PubKey().String()})
}

// A payload has the members of every JSON object that the API sends, but an event.
type payload struct {
	Events    []*nostr.Event
	Event     *nostr.Event
	IDs       []nostr.ID
	FilterID  string `json:"filter_id"`
	Complete  bool
	Hints     []string
	ID        string
	Accepted  *bool
	Message   string
	Status    int
	Code      string
	Field     string
	Detail    string
	Token     string
	Challenge string
	Relay     string
	Archive   string
}

// jsonResponse is a response with its decoded body.
type jsonResponse struct {
	payload
	header http.Header
	body   string
}

// expectStatus sends a request that must be answered with status. Headers are name, value pairs.
func (s *testNode) expectStatus(status int, method, path, body string, headers ...string) jsonResponse {
	s.t.Helper()
	response := s.HTTP.Do(method, path, body, headers...).Expect(status)
	r := jsonResponse{header: response.Header, body: response.Body}
	if r.body != "" && r.header.Get("Content-Encoding") == "" {
		response.DecodeJSON(&r.payload)
	}
	return r
}

func (s *testNode) getJSON(path string, headers ...string) jsonResponse {
	s.t.Helper()
	return s.expectStatus(http.StatusOK, http.MethodGet, path, "", headers...)
}

func (s *testNode) postJSON(path, body string, headers ...string) jsonResponse {
	s.t.Helper()
	return s.expectStatus(http.StatusOK, http.MethodPost, path, body, headers...)
}

func (s *testNode) publishEvents(events ...*nostr.Event) {
	s.t.Helper()
	for _, e := range events {
		s.postJSON("/v1/events", e.JSON)
	}
}

func expectEqualEvents(t testing.TB, got []*nostr.Event, expected ...*nostr.Event) {
	t.Helper()
	if !slices.EqualFunc(got, expected, func(a, b *nostr.Event) bool { return a != nil && a.JSON == b.JSON }) {
		t.Fatalf("got events %.2000s\nexpected %.2000s", fixture.Must(json.Marshal(got)), fixture.Must(json.Marshal(expected)))
	}
}

func expectHeader(t testing.TB, header http.Header, name, expected string) {
	t.Helper()
	if got := strings.Join(header.Values(name), ", "); got != expected {
		t.Errorf("%s is %q, expected %q", name, got, expected)
	}
}
