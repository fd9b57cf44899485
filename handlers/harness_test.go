package handlers

import (
	"net/http"
	"testing"

	"github.com/coder/websocket"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// testNode is a node behind a Handler, served as cmd/perch serves it.
type testNode struct {
	*harness.Embedded
	t       *testing.T
	handler *Handler
	guard   *guard
}

func startNode(t *testing.T, nodeConfig edge.Config, config Config, adjustments ...func(*http.Server)) *testNode {
	t.Helper()
	node := harness.StartEmbedded(t, nodeConfig)
	handler := New(node.Node, config)
	node.Server.Config, node.Server.Listener = NewServer(handler), handler.Guard(node.Server.Listener)
	for _, adjust := range adjustments {
		adjust(node.Server.Config)
	}
	return &testNode{node.Serve(handler), t, handler, node.Server.Listener.(*guard)}
}

// dialConn returns nil and the status code if the upgrade is refused.
func (n *testNode) dialConn(path string, headers ...string) (*testclient.Conn, int) {
	n.t.Helper()
	return testclient.DialConn(n.t, n.URL+path, websocket.DialOptions{HTTPHeader: testclient.NewHeader(headers...)})
}

// expectRelay asserts that the other end of conn answers a REQ.
func (n *testNode) expectRelay(conn *testclient.Conn) {
	n.t.Helper()
	if conn == nil {
		n.t.Fatal("the WebSocket handshake failed")
	}
	conn.ExpectQuery("s", `{"limit":0}`)
}
