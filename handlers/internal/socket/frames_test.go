package socket

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/gobwas/ws"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
)

const (
	handshake = "GET / HTTP/1.1\r\nHost: relay.example\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n" +
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
	offerDeflate = "Sec-WebSocket-Extensions: permessage-deflate; client_max_window_bits\r\n"
	probe        = `["REQ","p",{"limit":0}]`
)

// rawClient sends and sees single frames, and answers nothing by itself.
type rawClient struct {
	tb     testing.TB
	conn   net.Conn
	in     *bufio.Reader
	status int
	header http.Header
}

func (r *testNode) dialRaw(headers string) *rawClient {
	r.tb.Helper()
	return r.request(handshake + headers + "\r\n")
}

func (r *testNode) request(text string) *rawClient {
	r.tb.Helper()
	conn := r.DialTCP()
	c := &rawClient{tb: r.tb, conn: conn, in: bufio.NewReader(conn)}
	c.write([]byte(text))
	response, err := http.ReadResponse(c.in, nil)
	fixture.Check(r.tb, err)
	fixture.Check(r.tb, response.Body.Close())
	c.status, c.header = response.StatusCode, response.Header
	return c
}

func frame(op ws.OpCode, fin bool, rsv byte, payload string) []byte {
	f := ws.NewFrame(op, fin, []byte(payload))
	f.Header.Rsv = rsv
	return ws.MustCompileFrame(ws.MaskFrameInPlaceWith(f, [4]byte{1, 2, 3, 4}))
}

func textFrame(payload string) []byte { return frame(ws.OpText, true, 0, payload) }

func (c *rawClient) write(frames ...[]byte) {
	c.tb.Helper()
	_, err := c.conn.Write(slices.Concat(frames...))
	fixture.Check(c.tb, err)
}

func (c *rawClient) readAnyFrame() (ws.Header, string) {
	c.tb.Helper()
	h, err := ws.ReadHeader(c.in)
	fixture.Check(c.tb, err)
	payload := make([]byte, h.Length)
	_, err = io.ReadFull(c.in, payload)
	fixture.Check(c.tb, err)
	return h, string(payload)
}

// read returns the next frame that is not a challenge.
func (c *rawClient) read() (ws.Header, string) {
	c.tb.Helper()
	for {
		if h, payload := c.readAnyFrame(); !strings.HasPrefix(payload, `["AUTH"`) {
			return h, payload
		}
	}
}

func (c *rawClient) expect(op ws.OpCode, prefix string) {
	c.tb.Helper()
	if h, payload := c.read(); h.OpCode != op || !strings.HasPrefix(payload, prefix) {
		c.tb.Fatalf("got frame %d %.200q, expected %d %.200q", h.OpCode, payload, op, prefix)
	}
}

// expectClose passes over other frames to the close frame and the hang-up.
func (c *rawClient) expectClose(expected ws.StatusCode) {
	c.tb.Helper()
	h, payload := c.read()
	for h.OpCode != ws.OpClose {
		h, payload = c.read()
	}
	if code, reason := ws.ParseCloseFrameData([]byte(payload)); code != expected {
		c.tb.Errorf("closed with %d %q, expected %d", code, reason, expected)
	}
	if rest, err := io.ReadAll(c.in); len(rest) > 0 || err != nil {
		c.tb.Errorf("after the close frame came %q, %v", rest, err)
	}
}

func TestFragmentsMaySplitACharacterAndSurroundAPing(t *testing.T) {
	c := startNode(t, nodeOptions{}).dialRaw("")
	c.write(frame(ws.OpText, false, 0, "[\"REQ\",\"\xc3"), frame(ws.OpPing, true, 0, "there?"))
	c.expect(ws.OpPong, "there?")
	c.write(frame(ws.OpContinuation, false, 0, ""), frame(ws.OpContinuation, true, 0, "\xa9\",{}]"))
	c.expect(ws.OpText, `["EOSE","é"`)
}

func TestBinaryMessageIsReadAsText(t *testing.T) {
	c := startNode(t, nodeOptions{}).dialRaw("")
	c.write(frame(ws.OpBinary, true, 0, "[\"REQ\",\"\xff\",{}]"), frame(ws.OpBinary, true, 0, probe))
	c.expect(ws.OpText, `["NOTICE","invalid: subscription id: not valid UTF-8`)
	c.expect(ws.OpText, `["EOSE","p"`)
}

func TestFramesSentWithTheHandshakeAreNotLost(t *testing.T) {
	c := startNode(t, nodeOptions{}).request(handshake + "\r\n" + string(textFrame(probe)))
	c.expect(ws.OpText, `["EOSE","p"`)
}

func TestPipelinedRequestsAreAnsweredInOrderBeforeTheClose(t *testing.T) {
	r := startNode(t, nodeOptions{})
	e := newNote(someTime, "")
	r.CommitEvents(e)
	const requests = 2000 // several reads' worth
	var frames [][]byte
	for i := range requests {
		frames = append(frames, textFrame(fmt.Sprintf(`["REQ","%d",{}]`, i)), textFrame(fmt.Sprintf(`["CLOSE","%d"]`, i)))
	}
	c := r.dialRaw("")
	c.write(append(frames, textFrame(probe))...)
	for i := range requests {
		c.expect(ws.OpText, fmt.Sprintf(`["EVENT","%d",%s]`, i, e.JSON))
		c.expect(ws.OpText, fmt.Sprintf(`["EOSE","%d"`, i))
	}
	c.expect(ws.OpText, `["EOSE","p"`)
	c.write(textFrame(probe), frame(ws.OpClose, true, 0, ""))
	c.expect(ws.OpText, `["EOSE","p"`)
	c.expectClose(1000)
}

func TestCloseCodes(t *testing.T) {
	r := startNode(t, withLongCloseTimeouts(nodeOptions{}))
	closing := func(code ws.StatusCode, reason string) []byte {
		return frame(ws.OpClose, true, 0, string(ws.NewCloseFrameBody(code, reason)))
	}
	breaches := 0
	for name, row := range map[string]struct {
		offer string
		input []byte
		code  ws.StatusCode
	}{
		"a close is echoed":           {"", closing(4000, "bye"), 4000},
		"a reserved close code":       {"", closing(1005, ""), 1002},
		"half a close code":           {"", frame(ws.OpClose, true, 0, "x"), 1002},
		"a close reason not in UTF-8": {"", closing(1000, "\xff"), 1002},
		"text not in UTF-8":           {"", textFrame("\xff"), 1007},
		"no mask":                     {"", ws.MustCompileFrame(ws.NewTextFrame([]byte(probe))), 1002},
		"a reserved opcode":           {"", frame(3, true, 0, ""), 1002},
		"a long ping":                 {"", frame(ws.OpPing, true, 0, strings.Repeat("x", 126)), 1002},
		"a fragmented ping":           {"", frame(ws.OpPing, false, 0, ""), 1002},
		"a stray continuation":        {"", frame(ws.OpContinuation, true, 0, ""), 1002},
		"a message inside a message":  {"", append(frame(ws.OpText, false, 0, "["), textFrame(probe)...), 1002},
		"a negative length":           {"", []byte("\x81\xff\x80\x00\x00\x00\x00\x00\x00\x00mask"), 1002},
		"compression not agreed":      {"", frame(ws.OpText, true, compressedBit, "\x00"), 1002},
		"another reserved bit":        {offerDeflate, frame(ws.OpText, true, 1, probe), 1002},
		"a compressed ping":           {offerDeflate, frame(ws.OpPing, true, compressedBit, ""), 1002},
		"damaged compression":         {offerDeflate, frame(ws.OpText, true, compressedBit, "\xff\xff\xff"), 1007},
	} {
		t.Run(name, func(t *testing.T) {
			c := r.dialRaw(row.offer)
			c.tb = t
			defer c.conn.Close()
			c.write(row.input)
			c.expectClose(row.code)
		})
		if row.code != 4000 {
			breaches++
		}
	}
	r.WaitForRefusals("websocket_protocol", breaches)
	r.waitForConnections(0)
}

func TestLongCloseReasonIsCutBetweenCharacters(t *testing.T) {
	body := closeCause{code: 1008, text: strings.Repeat("é", 100)}.encodeCloseBody()
	if err := ws.CheckCloseFrameData(ws.ParseCloseFrameData(body)); err != nil || len(body) != 124 {
		t.Errorf("%d bytes, %v", len(body), err)
	}
}

func TestConnectionPastTheLimitIsRefusedUntilOneLeaves(t *testing.T) {
	r := startNode(t, nodeOptions{limits: func(l *edge.Limits) { l.NoRateLimit, l.ConnectionsPerAddress = false, 1 }})
	if bad := r.request(strings.Replace(handshake, "Version: 13", "Version: 8", 1) + "\r\n"); bad.status != http.StatusUpgradeRequired {
		t.Fatalf("an old protocol version got status %d", bad.status)
	}
	var first *rawClient
	admitted := func() bool {
		first = r.dialRaw("")
		return first.status == http.StatusSwitchingProtocols
	}
	fixture.WaitUntil(t, "the failed handshake has given up its place", admitted)
	if second := r.dialRaw(""); second.status != http.StatusTooManyRequests || second.header.Get("Retry-After") == "" {
		t.Errorf("got status %d with %v", second.status, second.header)
	}
	fixture.Check(t, first.conn.Close())
	fixture.WaitUntil(t, "there is room again", admitted)
}

func TestUnfinishedMessagesShareOneAllowance(t *testing.T) {
	r := startNode(t, nodeOptions{})
	const room = 100_000
	reserved := r.server.config.MessageBudget.Limit() - room
	r.server.config.MessageBudget.ForceReserve(reserved)
	stalled := r.dialRaw("")
	stalled.write(frame(ws.OpText, false, 0, strings.Repeat(" ", room)), frame(ws.OpPing, true, 0, ""))
	stalled.expect(ws.OpPong, "")

	c, large := r.dial(), newNote(someTime, strings.Repeat("x", room/2))
	c.Sendf(`["EVENT",%s]`, large.JSON)
	c.ExpectPrefix(`["OK","%s",false,"rate-limited: `, large.ID)
	c.MustPublish(newNote(someTime, "small"))

	fixture.Check(t, stalled.conn.Close())
	r.waitForConnections(1)
	c.MustPublish(large)
	// The OK can overtake the reader, which gives the message's share back.
	fixture.WaitUntil(t, "the budget is released", func() bool { return r.server.config.MessageBudget.Used() == reserved })
}

func TestAHalfCloseThatArrivesWithARequestEndsTheConnection(t *testing.T) {
	r := startNode(t, nodeOptions{})
	for range 20 {
		c := r.dialRaw("")
		// The second request and the FIN arrive while the reader is busy with the first.
		c.write(textFrame(`["REQ","a",{}]`))
		c.write(textFrame(`["REQ","b",{}]`))
		fixture.Check(t, c.conn.(*net.TCPConn).CloseWrite())
		if _, err := io.Copy(io.Discard, c.in); err != nil {
			t.Fatalf("the server did not close the connection: %v", err)
		}
	}
}
