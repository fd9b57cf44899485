package api_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/test/fixture"
)

// A member forwards as a cluster does, through a reverse proxy to each peer's own port.
type member struct {
	name  string
	ports map[string]*httptest.Server
}

func (m member) Name() string { return m.name }

func (m member) Forward(node string, w http.ResponseWriter, r *http.Request) bool {
	port := m.ports[node]
	if port == nil {
		return false
	}
	proxy := httputil.NewSingleHostReverseProxy(fixture.Must(url.Parse(port.URL)))
	proxy.Transport, proxy.ErrorLog = port.Client().Transport, log.New(io.Discard, "", 0)
	proxy.ServeHTTP(w, r)
	return true
}

func startPair(t *testing.T, also option) (home, away *testNode, ports map[string]*httptest.Server) {
	ports = map[string]*httptest.Server{}
	join := func(name string) *testNode {
		s := startNode(t, also, func(_ *edge.Config, c *api.Config) { c.Peers = member{name, ports} })
		ports[name] = httptest.NewServer(s.api.Forwarded(s.handler))
		t.Cleanup(ports[name].Close)
		return s
	}
	return join("home.1"), join("away"), ports
}

func TestAChannelsTokenWorksOnAnotherNode(t *testing.T) {
	home, away, _ := startPair(t, nil)
	channel := home.openChannel()
	id := away.openFilter(channel, `{"kinds":[1]}`)
	first, second := newNote(1, ""), newNote(2, "")
	r := away.postJSON("/v1/events", first.JSON, channel.bearer...)
	expectHeader(t, r.header, "Access-Control-Allow-Origin", "*")
	channel.expectEvents(id, first)

	resume := channel.disconnect()
	home.publishEvents(second)
	relayed := away.openSSE("/v1/channel", resume...)
	expectHeader(t, relayed.header, "Access-Control-Allow-Origin", "*")
	expectHeader(t, relayed.header, "X-Accel-Buffering", "no")
	relayed.expectEvents(id, second)

	away.Shutdown()
	relayed.waitForEnd()
	home.waitForStreams("detached", 1)
}

func TestAChannelWhoseNodeIsGoneStartsOverWhereItLands(t *testing.T) {
	home, away, ports := startPair(t, nil)
	channel := home.openChannel()
	resume := channel.disconnect()

	ports["home.1"].Close() // still a member, and unreachable
	r := away.expectStatus(http.StatusServiceUnavailable, http.MethodPost, "/v1/query", "{}", channel.bearer...)
	expectHeader(t, r.header, "Access-Control-Allow-Origin", "*")
	away.openSSE("/v1/channel", resume...).expectMessage("reset")

	outsider := startNode(t).openChannel() // no member
	away.openSSE("/v1/channel", outsider.disconnect()...).expectMessage("reset")
	away.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/query", "{}", outsider.bearer...)
}

func TestARequestIsForwardedOnlyOnce(t *testing.T) {
	home, away, ports := startPair(t, nil)
	away.withBaseURL(ports["away"].URL).expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/query", "{}", home.openChannel().bearer...)
}

func TestAForwardedRequestCountsAgainstItsClientAndNobodyElse(t *testing.T) {
	home, away, _ := startPair(t, slowRate)
	dead := home.openChannel().bearer[1] + "X"
	away.exhaustRateLimit("/v1/query", "Authorization", dead, "Test-Client", "192.0.2.1", "Perch-Client-Address", "192.0.2.2", "Connection", "Perch-Client-Address")

	home.expectStatus(http.StatusTooManyRequests, http.MethodGet, "/v1/query", "", "Test-Client", "192.0.2.1", "Perch-Client-Address", "192.0.2.3")
	home.getJSON("/v1/query", "Test-Client", "192.0.2.2")
	home.getJSON("/v1/query")
}
