package soak_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

const trafficTopics = 500

var recipient = fixture.Key(1)

// getRandomText is content that compression only halves, so that it fills a socket too.
var getRandomText = sync.OnceValue(func() string {
	random := make([]byte, mebibyte/2)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	return hex.EncodeToString(random)
})

// loadGenerator is many clients of one node, each with an address of its own.
type loadGenerator struct {
	t       *testing.T
	node    *harness.Process
	authURL string
	closers []func()
	// perTopic is how many events of each topic were written first, and so must be in a complete answer.
	perTopic int

	clients, written atomic.Int64
	refused, dropped atomic.Int64
}

func (c *loadGenerator) allocateAddress() string {
	n := c.clients.Add(1)
	return fmt.Sprintf("10.0.%d.%d", n/256, n%256)
}

// closeConnections ends the connections of all but the idle clients.
func (c *loadGenerator) closeConnections() {
	for _, closer := range c.closers {
		closer()
	}
	c.closers = nil
}

func (c *loadGenerator) addCloser(closer func()) {
	c.closers = append(c.closers, closer)
	c.t.Cleanup(closer)
}

func (c *loadGenerator) openIdleClients(clients int) (idle []*testclient.Client) {
	for i := range clients {
		client := connectClient(c.t, c.node.URL, c.allocateAddress())
		for kind := range 3 {
			expectResult(c.t, client.OpenSubscription(c.t.Context(), fixture.Filter(`{"kinds":[%d],"#t":["idle %d"]}`, kind, i%100)))
		}
		idle = append(idle, client)
	}
	return idle
}

// openStalledReaders adds readers on every transport who ask for everything, stored or only live, and take none of it.
func (c *loadGenerator) openStalledReaders(readers int) {
	methods := []func(){
		func() { c.stallSocket(fixture.Filter(`{"kinds":[1],"limit":500}`)) },
		func() { c.stallSocket(fixture.Filter(`{"kinds":[1],"limit":0}`)) },
		func() { c.stallHTTP("/v1/query?kinds=1", "identity") },
		func() { c.stallHTTP("/v1/query?kinds=1", "gzip") },
		func() { c.stallHTTP("/v1/query?kinds=1", "zstd") },
		func() { c.stallHTTP("/v1/stream?kinds=1", "identity") },
		func() { c.stallHTTP("/v1/stream?kinds=1&limit=0", "identity") },
	}
	for i := range readers {
		methods[i%len(methods)]()
	}
}

// dialWebSocket opens a connection that nothing reads.
func (c *loadGenerator) dialWebSocket(mode websocket.CompressionMode) *websocket.Conn {
	options := websocket.DialOptions{CompressionMode: mode, HTTPHeader: testclient.NewHeader("X-Forwarded-For", c.allocateAddress())}
	conn, _, err := testclient.DialWebSocket(fixture.NewContext(c.t), fixture.AddHintsParameter(c.node.URL), options)
	fixture.Check(c.t, err)
	c.addCloser(func() { _ = conn.CloseNow() })
	return conn
}

func (c *loadGenerator) stallSocket(f nostr.Filter) {
	conn := c.dialWebSocket(websocket.CompressionDisabled)
	fixture.Check(c.t, conn.Write(fixture.NewContext(c.t), websocket.MessageText, nostr.AppendRequest(nil, nostr.VerbReq, "all", f)))
}

func (c *loadGenerator) stallHTTP(path, encoding string) {
	conn, err := net.Dial("tcp", c.node.Addr)
	fixture.Check(c.t, err)
	c.addCloser(func() { _ = conn.Close() })
	_, err = io.WriteString(conn, "GET "+path+" HTTP/1.1\r\nHost: perch\r\nX-Forwarded-For: "+c.allocateAddress()+"\r\nAccept-Encoding: "+encoding+"\r\n\r\n")
	fixture.Check(c.t, err)
}

// publishEvents has each client send its share of the events, one at a time.
func (c *loadGenerator) publishEvents(events, size, clients int) {
	c.runClients(clients, func(ctx context.Context, i int, client *testclient.Client) (err error) {
		author := fixture.Key(i)
		for sent := 0; sent < events/clients && err == nil; sent++ {
			n := c.written.Add(1)
			err = c.ignoreRefusal(client.TryPublish(ctx, topic(n%trafficTopics).newNote(author, baseTime+n, getRandomText()[:size])))
		}
		return err
	})
}

func (c *loadGenerator) queryTopics(clients int) {
	c.runClients(clients, func(ctx context.Context, i int, client *testclient.Client) (err error) {
		for tp := topic(i); tp < trafficTopics && err == nil; tp += topic(clients) {
			actual, refusal := client.TryQuery(ctx, tp.newFilter())
			switch {
			case refusal != nil:
				err = c.ignoreRefusal(refusal)
			case !actual.IsComplete():
				c.refused.Add(1)
			case len(actual.Events) < c.perTopic:
				err = fmt.Errorf("topic %d has only %d events", tp, len(actual.Events))
			}
		}
		return err
	})
}

// readCompressed has clients that offer compression ask for different events, all at once.
func (c *loadGenerator) readCompressed(clients int) {
	var reading sync.WaitGroup
	var ask []func()
	for i := range clients {
		conn := c.dialWebSocket(websocket.CompressionNoContextTakeover)
		ask = append(ask, func() { c.readResult(conn, topic(i%trafficTopics).newFilter()) })
	}
	for _, do := range ask {
		reading.Go(do)
	}
	reading.Wait()
}

func (c *loadGenerator) readResult(conn *websocket.Conn, f nostr.Filter) {
	ctx := fixture.NewContext(c.t)
	err := conn.Write(ctx, websocket.MessageText, nostr.AppendRequest(nil, nostr.VerbReq, "q", f))
	for message := []byte(`["EVENT"`); err == nil && bytes.HasPrefix(message, []byte(`["EVENT"`)); {
		if _, message, err = conn.Read(ctx); bytes.HasPrefix(message, []byte(`["CLOSED"`)) {
			c.refused.Add(1)
		}
	}
	if err != nil {
		c.dropped.Add(1)
	}
}

// publishDMs stores a megabyte of private messages, which an edge reads on each client's own connection.
func (c *loadGenerator) publishDMs() {
	var messages []*nostr.Event
	for i := range int64(500) {
		messages = append(messages, fixture.Event(recipient, 4, baseTime+i, getRandomText()[:2000], []string{"p", recipient.PubKey().String()}))
	}
	client := connectClient(c.t, c.node.URL, c.allocateAddress())
	defer client.Close()
	client.MustPublish(messages...)
}

func (c *loadGenerator) readDMs(clients int) {
	var authenticated []*testclient.Client
	for range clients {
		client := connectClient(c.t, c.node.URL, c.allocateAddress())
		c.addCloser(client.Close)
		client.AuthURL = c.authURL
		authenticated = append(authenticated, client.Login(recipient))
	}
	for _, client := range authenticated {
		client.Send([]byte(`["REQ","dms",{"kinds":[4]}]`))
	}
	for _, client := range authenticated {
		fixture.WaitUntil(c.t, "the client is answered or dropped", func() bool {
			ends := client.TakeMessages(func(m nostr.RelayMessage) bool { return m.Sub == "dms" && m.Verb != nostr.VerbEvent })
			switch {
			case len(ends) == 0 && !client.IsConnected():
				c.dropped.Add(1)
			case len(ends) == 0:
				return false
			case ends[0].Verb != nostr.VerbEOSE || ends[0].Hints.Has(nostr.Incomplete):
				c.refused.Add(1)
			}
			return true
		})
	}
}

// stallDownloads asks the site behind the node for files, and takes none of them.
func (c *loadGenerator) stallDownloads(clients int) {
	shed := func() float64 { return c.node.GetMetric("perch_refusals_total", `"holding_memory"`) }
	before := shed()
	for range clients {
		c.stallHTTP("/picture", "identity")
	}
	fixture.WaitUntil(c.t, "downloads are dropped", func() bool { return shed() > before })
}

// fillQueues sends each of some stalled readers events of its own, which no
// store holds, up to just under what may wait for one reader.
func (c *loadGenerator) fillQueues(readers int) {
	const firstKind, each = 20_000, 7
	for i := range readers {
		c.stallSocket(fixture.Filter(`{"kinds":[%d]}`, firstKind+i))
	}
	const writers = 4
	c.runClients(writers, func(ctx context.Context, i int, client *testclient.Client) (err error) {
		for n := i; n < readers*each && err == nil; n += writers {
			e := fixture.Event(fixture.Key(i), nostr.Kind(firstKind+n%readers), time.Now().Unix()-int64(n/readers), getRandomText()[:bigSize])
			err = c.ignoreRefusal(client.TryPublish(ctx, e))
		}
		return err
	})
}

func (c *loadGenerator) openSubscriptions(clients, each int) {
	c.runClients(clients, func(ctx context.Context, i int, client *testclient.Client) (err error) {
		for n := 0; n < each && err == nil; n++ {
			_, refusal := client.OpenSubscription(ctx, fixture.Filter(`{"#t":["%d of %d"],"limit":0}`, n, i)).WaitForResult(ctx)
			err = c.ignoreRefusal(refusal)
		}
		return err
	})
}

// runSubscribers subscribes clients, and has each archive send the events and then a note tagged "last".
// It waits until every client has those notes, or has lost its subscription or its connection.
func (c *loadGenerator) runSubscribers(clients int, f nostr.Filter, archives []*mockrelay.Relay, events []*nostr.Event) {
	var subs []*testclient.Subscription
	for range clients {
		client := connectClient(c.t, c.node.URL, c.allocateAddress())
		c.addCloser(client.Close)
		subs = append(subs, client.OpenSubscription(c.t.Context(), f))
		fixture.Must(subs[len(subs)-1].WaitForResult(fixture.NewContext(c.t)))
	}
	var lasts []*nostr.Event
	var sending sync.WaitGroup
	for i, archive := range archives {
		last := fixture.Event(fixture.Key(i), 1, time.Now().Unix(), "", []string{"t", "last"})
		lasts = append(lasts, last)
		sending.Go(func() { archive.Add(append(slices.Clip(events), last)...) })
	}
	sending.Wait()
	for _, sub := range subs {
		fixture.WaitUntil(c.t, "the listener is served or told", func() bool {
			switch {
			case sub.IsClosedByRelay():
				c.refused.Add(1)
			case !sub.Client.IsConnected():
				c.dropped.Add(1)
			default:
				return !slices.ContainsFunc(lasts, func(e *nostr.Event) bool { return !sub.HasEvent(e) })
			}
			return true
		})
	}
}

// waitForService waits until a new client gets a complete answer, while the load's clients are still connected.
func (c *loadGenerator) waitForService() {
	client := connectClient(c.t, c.node.URL, c.allocateAddress())
	defer client.Close()
	f := fixture.Filter(`{"kinds":[1],"#t":["%d"],"until":%d}`, c.clients.Load()%trafficTopics, baseTime+smallEvents)
	fixture.WaitUntil(c.t, "the node serves again", func() bool {
		actual, err := client.TryQuery(fixture.NewContext(c.t), f)
		return err == nil && actual.IsComplete() && len(actual.Events) >= c.perTopic
	})
}

// ignoreRefusal counts a refusal, to which a node that is full has a right.
func (c *loadGenerator) ignoreRefusal(err error) error {
	if _, refused := errors.AsType[nostr.Refusal](err); refused {
		c.refused.Add(1)
		return nil
	}
	return err
}

func (c *loadGenerator) runClients(clients int, do func(ctx context.Context, i int, client *testclient.Client) error) {
	ctx, cancel := context.WithTimeout(c.t.Context(), 5*time.Minute)
	defer cancel()
	var group errgroup.Group
	start := make(chan struct{})
	for i := range clients {
		client := connectClient(c.t, c.node.URL, c.allocateAddress())
		c.addCloser(client.Close)
		group.Go(func() error {
			<-start
			err := do(ctx, i, client)
			if errors.Is(err, testclient.ErrDisconnected) {
				c.dropped.Add(1)
				return nil
			}
			return err
		})
	}
	close(start)
	fixture.Check(c.t, group.Wait())
}
