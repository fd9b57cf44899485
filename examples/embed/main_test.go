package main

import (
	"context"
	"net"
	"net/http"
	"testing"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

// The browser test of this program is in test/suites/browser.
func TestServesPageAndNodeUntilCancelled(t *testing.T) {
	listener := fixture.Must(net.Listen("tcp", "127.0.0.1:0"))
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() { result <- serve(ctx, listener, "") }()

	server, e := testclient.NewHTTP(t, "http://"+listener.Addr().String()), fixture.Event(fixture.Key(1), 1, 1, "hello")
	server.Get("/notes/").Expect(http.StatusOK, "EventSource")
	server.Post("/v1/events", e.JSON).Expect(http.StatusOK)
	server.Get("/v1/query?kinds=1").Expect(http.StatusOK, e.JSON)
	cancel()
	fixture.Check(t, <-result)
}
