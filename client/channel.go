package client

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/perch/perch/nostr"
)

// Channel is one connection that carries any number of filters. Next and Close
// belong to one goroutine; the other methods may be called from any.
type Channel struct {
	base   Client
	bearer atomic.Pointer[Client]
	next   func() (Message, error, bool)
	stop   func()
}

// OpenChannel opens a channel that lasts until ctx ends or Close is called.
func (c *Client) OpenChannel(ctx context.Context) (*Channel, error) {
	ch := &Channel{base: *c}
	ch.next, ch.stop = iter.Pull2(c.follow(ctx, "/v1/channel", true))
	if err := ch.readToken(); err != nil {
		ch.Close()
		return nil, err
	}
	return ch, nil
}

func (ch *Channel) read() (Message, error) {
	m, err, ok := ch.next()
	if !ok {
		return Message{}, errors.New("the channel is closed")
	}
	return m, err
}

func (ch *Channel) readToken() error {
	m, err := ch.read()
	for err == nil && m.Type == Reset { // the connection dropped again in between
		m, err = ch.read()
	}
	if err != nil {
		return err
	}
	if m.Type != Token {
		return fmt.Errorf("the channel began with %q, not its token", m.Type)
	}
	bearer := ch.base
	bearer.token = m.Token
	ch.bearer.Store(&bearer)
	return nil
}

// Next waits for the next message, reconnecting as Stream does. After a Reset
// the channel is ready again, and the caller repeats its queries.
func (ch *Channel) Next() (Message, error) {
	m, err := ch.read()
	if err == nil && m.Type == Reset {
		err = ch.readToken()
	}
	return m, err
}

// Query returns what the node's cache holds now. The rest, EOSE and live
// matches follow on the channel under the answer's FilterID.
func (ch *Channel) Query(ctx context.Context, filters ...nostr.Filter) (answer Answer, err error) {
	err = ch.Client().call(ctx, http.MethodPost, "/v1/channel/query?full=1", encodeFilters(filters), &answer)
	return answer, err
}

// End ends a filter. Messages that were already queued for it still arrive.
func (ch *Channel) End(ctx context.Context, filterID string) error {
	return ch.Client().call(ctx, http.MethodDelete, "/v1/channel/filters/"+url.PathEscape(filterID), nil, nil)
}

// Authenticate answers an Auth message. It signs for the URL that the client
// was given, never for one that the node names.
func (ch *Channel) Authenticate(ctx context.Context, key *nostr.SecretKey, challenge string) error {
	relay := "ws" + strings.TrimPrefix(ch.base.resolveURL(""), "http")
	e, err := key.Sign(nostr.AuthDraft(relay, challenge, time.Now().Unix()))
	if err != nil {
		return err
	}
	return ch.Client().call(ctx, http.MethodPost, "/v1/channel/auth", []byte(e.JSON), nil)
}

// Client returns a client whose Query, Event and Publish act as whoever has
// authenticated on the channel. It is valid until the next Reset.
func (ch *Channel) Client() *Client { return ch.bearer.Load() }

// Close drops the connection.
func (ch *Channel) Close() { ch.stop() }
