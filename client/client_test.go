package client_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/perch/perch/client"
	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

func TestMain(m *testing.M) {
	// BuntDB's goroutine notices Close only at its next tick.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/tidwall/buntdb.(*DB).backgroundManager"))
}

// testNode is a node whose handler can be replaced, with a client of it.
type testNode struct {
	*client.Client
	node    *harness.Embedded
	handler atomic.Pointer[handlers.Handler]
}

func startNode(t *testing.T) *testNode {
	s := &testNode{node: harness.StartEmbedded(t, edge.Config{})}
	s.handler.Store(handlers.New(s.node.Node, handlers.Config{}))
	s.node.ShutdownHandler = func(ctx context.Context) error { return s.handler.Load().Shutdown(ctx) }
	s.node.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.handler.Load().ServeHTTP(w, r) }))
	// Without keep-alive, no request reuses a connection that a test has just closed.
	s.Client = &client.Client{URL: s.node.HTTP.URL, HTTP: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	return s
}

// replaceHandler ends every stream and channel, and keeps the events.
func (s *testNode) replaceHandler(t *testing.T) {
	fixture.Check(t, s.handler.Swap(handlers.New(s.node.Node, handlers.Config{})).Shutdown(fixture.NewContext(t)))
}

func note(createdAt int64, content string) *nostr.Event {
	return fixture.Event(fixture.Key(1), 1, createdAt, content)
}

func giftWrap(to *nostr.SecretKey) *nostr.Event {
	return fixture.Event(fixture.Key(9), nostr.KindGiftWrap, 1, "", []string{"p", to.PubKey().String()})
}

func expectStatus(t *testing.T, err error, status int) {
	t.Helper()
	if p, ok := errors.AsType[*client.Problem](err); !ok || p.Status != status {
		t.Fatalf("got %v, expected a problem with status %d", err, status)
	}
}

func pull(t *testing.T, messages iter.Seq2[client.Message, error]) func() (client.Message, error) {
	next, stop := iter.Pull2(messages)
	t.Cleanup(stop)
	return func() (client.Message, error) {
		m, err, ok := next()
		if !ok {
			t.Fatal("the stream ended without an error")
		}
		return m, err
	}
}

func expect(t *testing.T, next func() (client.Message, error), expected client.MessageType, e *nostr.Event) client.Message {
	t.Helper()
	m, err := next()
	fixture.Check(t, err)
	if m.Type != expected || (e != nil && m.Event.JSON != e.JSON) {
		t.Fatalf("got %+.200v, expected %s %.200v", m, expected, e)
	}
	return m
}

func TestAPublishedEventCanBeQueriedAndFetched(t *testing.T) {
	s, ctx, e := startNode(t), fixture.NewContext(t), note(1, "<\u2028&>")
	_, err := s.Event(ctx, e.ID)
	expectStatus(t, err, http.StatusNotFound)
	expectStatus(t, s.Publish(ctx, nostr.Draft{}.Unsigned(e.PubKey)), http.StatusBadRequest)
	fixture.Check(t, s.Publish(ctx, e))

	got, err := s.Event(ctx, e.ID)
	fixture.Check(t, err)
	answer, err := s.Query(ctx, fixture.Filter(`{"kinds":[7]}`), fixture.Filter(`{"kinds":[1]}`))
	fixture.Check(t, err)
	if !got.Verify() || !answer.Complete || len(answer.Events) != 1 || *answer.Events[0] != *e {
		t.Errorf("got %v and %+v", got, answer)
	}
}

func TestAKeySignsQueriesAndStreams(t *testing.T) {
	s, ctx, key := startNode(t), fixture.NewContext(t), fixture.Key(2)
	wrap, wraps := giftWrap(key), fixture.Filter(`{"kinds":[1059]}`)
	fixture.Check(t, s.Publish(ctx, wrap))
	_, err := pull(t, s.Stream(ctx, wraps))()
	expectStatus(t, err, http.StatusUnauthorized)

	s.Key = key
	expect(t, pull(t, s.Stream(ctx, wraps)), client.Event, wrap)
	if answer, err := s.Query(ctx, wraps); err != nil || len(answer.Events) != 1 {
		t.Errorf("got %+v, %v", answer, err)
	}
}

func TestAStreamResumesAfterADropAndStartsOverAfterARestart(t *testing.T) {
	s := startNode(t)
	ctx, cancel := context.WithCancel(fixture.NewContext(t))
	defer cancel()
	next := pull(t, s.Stream(ctx, nostr.All()))
	expect(t, next, client.EOSE, nil)

	s.node.Server.CloseClientConnections()
	large := note(1, fmt.Sprintf("%450000s", "far past the library's own limit"))
	fixture.Check(t, s.Publish(ctx, large))
	expect(t, next, client.Event, large)

	s.replaceHandler(t)
	expect(t, next, client.Reset, nil)
	expect(t, next, client.Event, large)
	expect(t, next, client.EOSE, nil)

	cancel()
	if _, err := next(); !errors.Is(err, context.Canceled) {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestAStreamAsksAgainForAMessageThatWasCutShort(t *testing.T) {
	e := note(1, "")
	var connections atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch n := connections.Add(1); {
		case n == 1:
			fmt.Fprintf(w, "id: 1\nevent: eose\ndata: {}\n\n: heartbeat\n\nid: 2\ndata: %s", e.JSON[:100])
		case n == 2:
			fmt.Fprint(w, "event: unavailable\ndata: {\"status\":429}\n\n")
		case r.Header.Get("Last-Event-ID") == "1":
			fmt.Fprintf(w, "id: 2\ndata: %s\n\nid: closed\nevent: closed\ndata: {\"status\":403,\"message\":\"restricted: no\"}\n\n", e.JSON)
		default:
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	t.Cleanup(server.Close)
	next := pull(t, (&client.Client{URL: server.URL, HTTP: server.Client()}).Stream(fixture.NewContext(t), nostr.All()))
	expect(t, next, client.EOSE, nil)
	expect(t, next, client.Event, e)
	_, err := next()
	expectStatus(t, err, http.StatusForbidden)
}

func TestAChannelAuthenticatesAndIsReadyAgainAfterAReset(t *testing.T) {
	s, ctx, key := startNode(t), fixture.NewContext(t), fixture.Key(2)
	wrap, wraps := giftWrap(key), fixture.Filter(`{"kinds":[1059]}`)
	channel, err := s.OpenChannel(ctx)
	fixture.Check(t, err)
	defer channel.Close()

	_, err = channel.Query(ctx, wraps)
	expectStatus(t, err, http.StatusUnauthorized)
	fixture.Check(t, channel.Authenticate(ctx, key, expect(t, channel.Next, client.Auth, nil).Challenge))
	answer, err := channel.Query(ctx, wraps)
	fixture.Check(t, err)
	expect(t, channel.Next, client.EOSE, nil)
	fixture.Check(t, s.Publish(ctx, wrap))
	if m := expect(t, channel.Next, client.Event, wrap); m.FilterID != answer.FilterID {
		t.Errorf("the event came under filter %q, expected %q", m.FilterID, answer.FilterID)
	}
	_, err = channel.Client().Event(ctx, wrap.ID)
	fixture.Check(t, err)
	fixture.Check(t, channel.End(ctx, answer.FilterID))

	s.replaceHandler(t)
	expect(t, channel.Next, client.Reset, nil)
	_, err = channel.Query(ctx, fixture.Filter(`{"kinds":[1]}`))
	fixture.Check(t, err)
}
