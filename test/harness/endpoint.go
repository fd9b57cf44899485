package harness

import (
	"net"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

// Endpoint is the client port of a node.
type Endpoint struct {
	Addr string // host:port
	URL  string // the WebSocket URL
	HTTP *testclient.HTTP

	tb fixture.TB
}

func newEndpoint(tb fixture.TB, addr string) Endpoint {
	return Endpoint{Addr: addr, URL: "ws://" + addr, HTTP: testclient.NewHTTP(tb, "http://"+addr), tb: tb}
}

// Dial connects a WebSocket client until the test ends. Headers are name, value pairs.
func (e Endpoint) Dial(headers ...string) *testclient.Client {
	e.tb.Helper()
	return testclient.Dial(e.tb, e.URL, headers...)
}

// DialTCP opens a connection until the test ends, with a deadline of fixture.Timeout.
func (e Endpoint) DialTCP() *net.TCPConn {
	e.tb.Helper()
	conn, err := net.Dial("tcp", e.Addr)
	fixture.Check(e.tb, err)
	e.tb.Cleanup(func() { _ = conn.Close() })
	fixture.Check(e.tb, conn.SetDeadline(time.Now().Add(fixture.Timeout)))
	return conn.(*net.TCPConn)
}
