package api_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/nginx"
	"github.com/perch/perch/test/testclient"
)

// startNginx proxies to upstream with nginx's defaults, except for readTimeout.
func startNginx(t *testing.T, listener nginx.Listener, upstream string, readTimeout time.Duration) {
	listener.Serve(t, fmt.Sprintf("server { listen %s; location / { proxy_pass %s; proxy_read_timeout %dms; } }",
		listener.Address, upstream, readTimeout.Milliseconds()))
}

func TestThroughNginxEventsArriveAtOnceAndSignaturesNameThePublicURL(t *testing.T) {
	t.Parallel()
	listener := nginx.Listen(t)
	// With no heartbeat to fill nginx's buffer, a buffered event would never arrive.
	direct := startNode(t, func(node *edge.Config, c *api.Config) {
		node.PublicURL, c.Heartbeat = "ws://"+listener.Address, time.Hour
	})
	startNginx(t, listener, direct.HTTP.URL, time.Minute)
	s := direct.withBaseURL("http://" + listener.Address)

	channel := s.openChannel("Accept-Encoding", "gzip")
	id := s.openFilter(channel, `{"kinds":[1]}`)
	e := newNote(1, "")
	s.publishEvents(e)
	channel.expectEvents(id, e)

	const wraps = "/v1/query?kinds=1059"
	s.getJSON(wraps, testclient.SignNIP98(fixture.Key(1), http.MethodGet, s.HTTP.URL+wraps)...)
	s.expectStatus(http.StatusUnauthorized, http.MethodGet, wraps, "", testclient.SignNIP98(fixture.Key(1), http.MethodGet, direct.HTTP.URL+wraps)...)
}

func TestHeartbeatsKeepAnIdleStreamOpenPastNginxsTimeout(t *testing.T) {
	t.Parallel()
	const heartbeat, readTimeout = 100 * time.Millisecond, 4 * time.Second
	listener := nginx.Listen(t)
	direct := startNode(t, func(_ *edge.Config, c *api.Config) { c.Heartbeat = heartbeat })
	startNginx(t, listener, direct.HTTP.URL, readTimeout)

	stream := direct.withBaseURL("http://" + listener.Address).openLiveStream(notes)
	for range readTimeout/heartbeat + 5 {
		stream.waitForHeartbeat()
	}
	e := newNote(1, "")
	direct.publishEvents(e)
	stream.expectEvents("", e)
}
