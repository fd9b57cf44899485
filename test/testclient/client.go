package testclient

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/coder/websocket"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// ErrDisconnected means that the connection ended before the expected message.
var ErrDisconnected = errors.New("connection closed")

// Client is a WebSocket that is read in the background. It buffers every message
// until a test takes it. Methods that return an error are safe on any goroutine;
// the others fail the test when an expected message does not arrive.
type Client struct {
	// AuthURL is the relay URL that Login signs. It defaults to the dialled URL.
	AuthURL string

	tb   fixture.TB
	conn *websocket.Conn
	done chan struct{}

	mu                sync.Mutex
	inbox             map[string][]nostr.RelayMessage // by subscription id; "" for OK, AUTH and NOTICE
	changed           chan struct{}                   // closed and replaced on every message
	transcript        *strings.Builder                // nil after TryDial
	challenge         nostr.RelayMessage
	subscriptionCount int
}

// Dial connects to a relay until the test ends, and requests hints. Headers are name, value pairs.
func Dial(tb fixture.TB, url string, headers ...string) *Client {
	tb.Helper()
	c := DialVerbatim(tb, fixture.AddHintsParameter(url), headers...)
	c.AuthURL = url
	return c
}

// DialVerbatim is Dial without the hints parameter: it uses url unchanged, as a stock client does.
func DialVerbatim(tb fixture.TB, url string, headers ...string) *Client {
	tb.Helper()
	conn, _, err := DialWebSocket(fixture.NewContext(tb), url, websocket.DialOptions{HTTPHeader: NewHeader(headers...)})
	fixture.Check(tb, err)
	c := startClient(tb, url, conn, &strings.Builder{})
	tb.Cleanup(c.Close)
	return c
}

// TryDial is Dial for load tests: it records no transcript, and the caller must call Close.
func TryDial(ctx context.Context, tb fixture.TB, url string, headers ...string) (*Client, error) {
	conn, _, err := DialWebSocket(ctx, fixture.AddHintsParameter(url), websocket.DialOptions{HTTPHeader: NewHeader(headers...)})
	if err != nil {
		return nil, err
	}
	return startClient(tb, url, conn, nil), nil
}

func startClient(tb fixture.TB, url string, conn *websocket.Conn, transcript *strings.Builder) *Client {
	c := &Client{
		AuthURL: url, tb: tb, conn: conn, done: make(chan struct{}),
		inbox: map[string][]nostr.RelayMessage{}, changed: make(chan struct{}), transcript: transcript,
	}
	go c.readLoop()
	return c
}

func (c *Client) readLoop() {
	defer close(c.done)
	for {
		_, data, err := c.conn.Read(context.Background())
		if err != nil {
			return
		}
		m, err := nostr.ParseRelayMessage(data)
		if err != nil {
			c.tb.Errorf("malformed relay message %.200q: %v", data, err)
			continue
		}
		c.mu.Lock()
		c.inbox[m.Sub] = append(c.inbox[m.Sub], m)
		if c.transcript != nil {
			c.transcript.Write(append(data, '\n'))
		}
		if m.Verb == nostr.VerbAuth {
			c.challenge = m
		}
		close(c.changed)
		c.changed = make(chan struct{})
		c.mu.Unlock()
	}
}

// Close closes the connection without a close handshake.
func (c *Client) Close() {
	_ = c.conn.CloseNow() // fails if the relay closed first
	<-c.done
}

// Done is closed once the connection has ended and all its messages are buffered.
func (c *Client) Done() <-chan struct{} { return c.done }

// IsConnected reports whether Done is still open.
func (c *Client) IsConnected() bool {
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

// GetTranscript returns every message received, one per line.
func (c *Client) GetTranscript() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.transcript == nil {
		return ""
	}
	return c.transcript.String()
}

// TrySend sends a message. A failure closes the connection.
func (c *Client) TrySend(ctx context.Context, message []byte) error {
	err := c.conn.Write(ctx, websocket.MessageText, message)
	if err != nil {
		_ = c.conn.CloseNow()
	}
	return err
}

// Send is TrySend, and fails the test on an error.
func (c *Client) Send(message []byte) {
	c.tb.Helper()
	c.checkWithTimeout("sending a message", func(ctx context.Context) error { return c.TrySend(ctx, message) })
}

// checkWithTimeout fails the test if operation fails or exceeds fixture.Timeout.
func (c *Client) checkWithTimeout(description string, operation func(context.Context) error) {
	c.tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), fixture.Timeout)
	defer cancel()
	if err := operation(ctx); err != nil {
		transcript := c.GetTranscript()
		c.tb.Fatalf("%s: %v; last messages received:\n%s", description, err, transcript[max(len(transcript)-1500, 0):])
	}
}

// waitUntil evaluates condition under c.mu after every message.
func (c *Client) waitUntil(ctx context.Context, condition func() bool) error {
	for {
		wasConnected := c.IsConnected()
		c.mu.Lock()
		holds, changed := condition(), c.changed
		c.mu.Unlock()
		switch {
		case holds:
			return nil
		case !wasConnected:
			return ErrDisconnected
		}
		select {
		case <-changed:
		case <-c.done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Matcher selects messages.
type Matcher = func(nostr.RelayMessage) bool

// TakeMessages removes and returns the buffered messages that match. Those of one subscription keep their order.
func (c *Client) TakeMessages(match Matcher) (taken []nostr.RelayMessage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, messages := range c.inbox {
		c.inbox[id] = slices.DeleteFunc(messages, func(m nostr.RelayMessage) bool {
			matches := match(m)
			if matches {
				taken = append(taken, m)
			}
			return matches
		})
	}
	return taken
}

func (c *Client) takeFirst(ctx context.Context, match Matcher) (m nostr.RelayMessage, err error) {
	err = c.waitUntil(ctx, func() bool {
		for id, messages := range c.inbox {
			if i := slices.IndexFunc(messages, match); i >= 0 {
				m = messages[i]
				c.inbox[id] = slices.Delete(messages, i, i+1)
				return true
			}
		}
		return false
	})
	return m, err
}

// WaitForMessage removes and returns the first message that matches.
func (c *Client) WaitForMessage(description string, match Matcher) (m nostr.RelayMessage) {
	c.tb.Helper()
	c.checkWithTimeout("waiting for "+description, func(ctx context.Context) (err error) {
		m, err = c.takeFirst(ctx, match)
		return err
	})
	return m
}

// NewSubscriptionID returns an id that this connection has not used.
func (c *Client) NewSubscriptionID() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.subscriptionCount++
	return "s" + strconv.Itoa(c.subscriptionCount)
}
