package client

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/url"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/r3labs/sse/v2"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	maxMessageBytes = 16 << 20
	// idleTimeout is three heartbeat intervals of a node.
	idleTimeout = time.Minute
	// maxFailures is how many connections in a row may fail: about a minute of retries.
	maxFailures = 12
)

var (
	errIdleTimeout = errors.New("timeout waiting for the node's heartbeat")
	errUnreadable  = errors.New("the node sent a message that cannot be read")
)

// MessageType says what a Message is.
type MessageType string

// The types of message. Closed, Token and Auth come only on a channel.
const (
	Event  MessageType = "message"
	EOSE   MessageType = "eose"
	Closed MessageType = "closed"
	// Reset says that a connection could not be resumed. A stream then starts
	// over; a channel has lost its filters and its authentication.
	Reset MessageType = "reset"
	Token MessageType = "token"
	Auth  MessageType = "auth"

	unavailable MessageType = "unavailable"
)

// Message is one message of a stream or a channel.
type Message struct {
	Type     MessageType  `json:"-"`
	FilterID string       `json:"filter_id"` // on a channel: Event, EOSE, Closed
	Event    *nostr.Event `json:"event"`     // Event
	Complete bool         `json:"complete"`  // EOSE
	Hints    []string     `json:"hints"`     // EOSE
	Status   int          `json:"status"`    // Closed
	Refusal  string       `json:"message"`   // Closed

	Token     string `json:"token"`     // Token
	Challenge string `json:"challenge"` // Auth
	Relay     string `json:"relay"`     // Auth
	Archive   string `json:"archive"`   // Auth
}

// Stream yields the stored matches, EOSE, and then live matches. It resumes by
// itself after a dropped connection. An error is the last thing yielded: a
// permanent refusal, a node that stays unreachable, or the end of ctx.
func (c *Client) Stream(ctx context.Context, filters ...nostr.Filter) iter.Seq2[Message, error] {
	return c.follow(ctx, "/v1/stream?filter="+url.QueryEscape(string(encodeFilters(filters))), false)
}

func (c *Client) follow(ctx context.Context, path string, isChannel bool) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		f := follower{client: c, path: path, isChannel: isChannel, yield: yield}
		retryDelays := backoff.NewExponentialBackOff()
		retryDelays.InitialInterval, retryDelays.MaxInterval = 250*time.Millisecond, 15*time.Second
		var err error
		for failures := 0; err == nil; {
			cause := f.connect(ctx)
			if f.isStopped {
				return
			}
			if failures++; f.wasServed {
				failures = 0
				retryDelays.Reset()
			}
			switch p, refused := errors.AsType[*Problem](cause); {
			case refused && !p.Temporary(), errors.Is(cause, errUnreadable):
				err = cause
			case failures == maxFailures:
				err = fmt.Errorf("gave up after %d attempts to connect: %w", failures, cause)
			default:
				wait.For(ctx, retryDelays.NextBackOff())
				err = ctx.Err()
			}
		}
		yield(Message{}, err)
	}
}

// follower reads one stream or channel across its connections.
type follower struct {
	client    *Client
	path      string
	isChannel bool
	yield     func(Message, error) bool

	lastID    []byte
	wasServed bool // the latest connection was neither refused nor closed with a refusal
	isStopped bool // yield returned false
}

// connect reads one connection to its end, and returns why it ended.
func (f *follower) connect(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	idleTimer := time.AfterFunc(idleTimeout, func() { cancel(errIdleTimeout) })
	defer idleTimer.Stop()

	source := sse.NewClient(f.client.resolveURL(f.path), sse.ClientMaxBufferSize(maxMessageBytes))
	// follow reconnects instead of the library, which would resume after a truncated message.
	source.Connection, source.ReconnectStrategy = f.client.httpClient(), &backoff.StopBackOff{}
	if source.Headers, err = f.client.buildAuthHeaders(http.MethodGet, f.path, nil); err != nil {
		return err
	}
	if f.lastID != nil {
		source.LastEventID.Store(f.lastID)
	}
	f.wasServed = false
	source.ResponseValidator = func(_ *sse.Client, response *http.Response) error {
		if response.StatusCode != http.StatusOK {
			defer response.Body.Close()
			return readProblem(response)
		}
		f.wasServed = true
		response.Body = wait.IdleReader{ReadCloser: response.Body, Timer: idleTimer, Timeout: idleTimeout}
		return nil
	}
	err = source.SubscribeRawWithContext(ctx, func(e *sse.Event) {
		// The library also delivers heartbeats, and a last message that is truncated.
		if ctx.Err() != nil || !jsontext.Value(e.Data).IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) {
			return
		}
		if err := f.deliver(e); err != nil {
			f.wasServed = false
			cancel(err)
		}
	})
	if errors.Is(err, bufio.ErrTooLong) {
		return fmt.Errorf("%w: it has more than %d bytes", errUnreadable, maxMessageBytes)
	}
	return cmp.Or(context.Cause(ctx), err, io.EOF)
}

// deliver yields one message to the caller. An error ends the connection.
func (f *follower) deliver(e *sse.Event) error {
	m := Message{Type: cmp.Or(MessageType(e.Event), Event)}
	var p Problem
	var target any = &m
	if m.Type == unavailable {
		target = &p
	} else if m.Type == Event && !f.isChannel {
		target = &m.Event
	}
	if err := json.Unmarshal(e.Data, target); err != nil {
		return fmt.Errorf("%w: %w", errUnreadable, err)
	}
	if m.Type == unavailable {
		return &p
	}
	if m.Type == Closed && !f.isChannel {
		refusal := nostr.ParseRefusal(m.Refusal)
		return &Problem{Status: m.Status, Code: refusal.Prefix, Detail: refusal.Detail}
	}
	f.lastID = e.ID
	if f.isStopped = !f.yield(m, nil); f.isStopped {
		return context.Canceled
	}
	return nil
}
