package testclient

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/coder/websocket"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// DialWebSocket opens a WebSocket without a read limit. status is 0 if there was no HTTP response.
func DialWebSocket(ctx context.Context, url string, options websocket.DialOptions) (conn *websocket.Conn, status int, err error) {
	conn, response, err := websocket.Dial(ctx, url, &options) //nolint:bodyclose // the library closes it
	if response != nil {
		status = response.StatusCode
	}
	if err == nil {
		conn.SetReadLimit(-1)
	}
	return conn, status, err
}

// Conn is a WebSocket that is read only on demand, for tests of backpressure,
// message order and exact bytes. It does not use perch's parser. All operations
// share one deadline, fixture.Timeout after the handshake.
type Conn struct {
	*websocket.Conn
	// Challenge is that of the last AUTH that ReadMessage skipped.
	Challenge string

	tb  fixture.TB
	ctx context.Context
}

// DialConn connects until the test ends. If the server refuses the upgrade, conn is nil.
func DialConn(tb fixture.TB, url string, options websocket.DialOptions) (conn *Conn, status int) {
	tb.Helper()
	ctx := fixture.NewContext(tb)
	socket, status, err := DialWebSocket(ctx, url, options)
	if status == 0 {
		tb.Fatalf("dialling %s: %v", url, err)
	}
	if err != nil {
		return nil, status
	}
	tb.Cleanup(func() { _ = socket.CloseNow() })
	return &Conn{Conn: socket, tb: tb, ctx: ctx}, status
}

// Sendf sends a formatted text message.
func (c *Conn) Sendf(format string, args ...any) {
	c.tb.Helper()
	fixture.Check(c.tb, c.Write(c.ctx, websocket.MessageText, fmt.Appendf(nil, format, args...)))
}

func (c *Conn) tryReadMessage() (string, error) {
	for {
		_, data, err := c.Read(c.ctx)
		if message := string(data); err != nil || !strings.HasPrefix(message, `["AUTH"`) {
			return message, err
		}
		c.Challenge = GetElement(c.tb, string(data), 1)
	}
}

// ReadMessage returns the next message other than AUTH.
func (c *Conn) ReadMessage() string {
	c.tb.Helper()
	message, err := c.tryReadMessage()
	fixture.Check(c.tb, err)
	return message
}

// ReadUntilClose returns the remaining messages other than AUTH, and the close code or -1.
func (c *Conn) ReadUntilClose() (messages []string, code websocket.StatusCode) {
	for {
		message, err := c.tryReadMessage()
		if err != nil {
			return messages, websocket.CloseStatus(err)
		}
		messages = append(messages, message)
	}
}

// ExpectPrefix reads a message that must start with the formatted prefix, and returns it.
func (c *Conn) ExpectPrefix(format string, args ...any) string {
	c.tb.Helper()
	message, prefix := c.ReadMessage(), fmt.Sprintf(format, args...)
	if !strings.HasPrefix(message, prefix) {
		c.tb.Fatalf("received %.300s, expected prefix %.300s", message, prefix)
	}
	return message
}

// ExpectEvents reads exactly those events, in order.
func (c *Conn) ExpectEvents(sub string, events ...*nostr.Event) {
	c.tb.Helper()
	for _, e := range events {
		c.ExpectPrefix(`["EVENT",%q,%s]`, sub, e.JSON)
	}
}

// ExpectQuery subscribes, expects exactly those stored events, and returns the EOSE.
func (c *Conn) ExpectQuery(sub, filters string, events ...*nostr.Event) (eose string) {
	c.tb.Helper()
	c.Sendf(`["REQ",%q,%s]`, sub, filters)
	c.ExpectEvents(sub, events...)
	return c.ExpectPrefix(`["EOSE",%q`, sub)
}

// ExpectIdle asserts that the relay answers a REQ, and has no other message pending.
func (c *Conn) ExpectIdle() {
	c.tb.Helper()
	c.ExpectQuery("idle", `{"kinds":[99999],"limit":0}`)
}

// MustPublish publishes events one at a time, and expects OK true for each.
func (c *Conn) MustPublish(events ...*nostr.Event) {
	c.tb.Helper()
	for _, e := range events {
		c.Sendf(`["EVENT",%s]`, e.JSON)
		c.ExpectPrefix(`["OK","%s",true,`, e.ID)
	}
}

// GetElement returns the string at index in a JSON array.
func GetElement(tb fixture.Failer, message string, index int) string {
	tb.Helper()
	var elements []any
	fixture.Check(tb, json.Unmarshal([]byte(message), &elements))
	return elements[index].(string)
}
