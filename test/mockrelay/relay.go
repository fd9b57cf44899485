// Package mockrelay is an in-memory NIP-01 relay on a loopback socket, with
// options for the ways in which real relays misbehave.
//
// It is naive on purpose and shares nothing with package cache, for it is also
// the model that an edge's answers are compared with.
package mockrelay

import (
	"encoding/json"
	"net"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
)

// Relay is a running relay. Its methods may be called from any goroutine, and from hooks.
type Relay struct {
	address string
	server  *http.Server
	workers sync.WaitGroup

	mu            sync.Mutex // guards all of the relay and of its clients
	options       Options
	store         store
	before, after func(Request)
	cut, closed   bool
	sockets       map[*socket]bool
	clients       map[*client]bool
	counters      Counters
	messageTimes  map[nostr.Verb][]time.Time // of the messages accepted within MessageWindow
}

// Request is a REQ, a FEED or, for FailQuery, a COUNT that the relay received.
type Request struct {
	Sub     string
	Filters []nostr.Filter
	// Feed marks FEED, and a REQ for nothing but {"limit":0}.
	Feed bool
	// Count marks COUNT.
	Count bool
	// Keys had authenticated on its connection.
	Keys []nostr.PubKey

	client *client
}

// Counters say what the relay has been asked since it started, or since ResetCounters.
type Counters struct {
	Feeds, Fetches []Request
	// Counts, Syncs, Writes and Auths are the COUNT, NEG-OPEN, EVENT and AUTH messages received.
	Counts, Syncs, Writes, Auths int
	// EventsSent is all EVENT messages, of which LiveSent came after their EOSE.
	EventsSent, LiveSent int
	// Crowded is the REQs turned away by MaxSubscriptions.
	Crowded int
	// FailedQueries is the requests failed by FailQuery or a list limit, RateLimited the
	// messages refused by MaxMessages, and LostMessages those discarded by LoseEarlyMessages.
	FailedQueries, RateLimited, LostMessages int
	// PeakSubscriptions is the most that one connection has had open.
	PeakSubscriptions int
	// InfoRequests is the requests for NIP-11, and Rejected the sockets turned away by Cut.
	InfoRequests, Rejected int
	// Headers are those of each WebSocket handshake.
	Headers []http.Header
	// Connections and Subscriptions are those open now.
	Connections, Subscriptions int
}

// Start runs a relay until the test ends.
func Start(tb testing.TB, options Options) *Relay {
	tb.Helper()
	r, err := New(options)
	if err != nil {
		tb.Fatalf("starting a mock relay: %v", err)
	}
	tb.Cleanup(r.Close)
	return r
}

// New runs a relay until Close.
func New(options Options) (*Relay, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r := &Relay{
		address: listener.Addr().String(), options: options,
		store:   store{places: map[nostr.ID]int{}, current: map[nostr.Address]*nostr.Event{}, metadata: map[nostr.ID]metadata{}},
		sockets: map[*socket]bool{}, clients: map[*client]bool{}, messageTimes: map[nostr.Verb][]time.Time{},
	}
	r.server = &http.Server{Handler: http.HandlerFunc(r.serve), ReadHeaderTimeout: time.Minute}
	r.workers.Go(func() { _ = r.server.Serve(cuttable{listener, r}) }) // fails only at Close
	return r, nil
}

// Close stops the relay, and waits for any hook that is running.
func (r *Relay) Close() {
	r.locked(func() { r.closed = true })
	r.Cut()
	_ = r.server.Close()
	r.workers.Wait()
}

func (r *Relay) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// URL returns the relay's ws:// address.
func (r *Relay) URL() string { return "ws://" + r.address }

// Addr returns its host and port.
func (r *Relay) Addr() string { return r.address }

// Set changes the options, for open connections too.
func (r *Relay) Set(change func(*Options)) { r.locked(func() { change(&r.options) }) }

// OnRequest sets the hooks, either of which may be nil. before is called before a
// request's answer is computed; after, between that and its sending. What is added
// in after follows the EOSE as a live event. A hook holds up only its own request.
func (r *Relay) OnRequest(before, after func(Request)) {
	r.locked(func() { r.before, r.after = before, after })
}

// Add stores events, signed or not, and sends them to subscribers. It works during a Cut.
func (r *Relay) Add(events ...*nostr.Event) {
	r.locked(func() {
		for _, e := range events {
			r.accept(e)
		}
	})
}

func (r *Relay) accept(e *nostr.Event) nostr.Verdict {
	verdict, news := r.store.add(e, &r.options)
	if news {
		r.broadcastEvent(e)
	}
	return verdict
}

func (r *Relay) broadcastEvent(e *nostr.Event) {
	if r.options.Feed != FeedDead {
		for c := range r.clients {
			c.offer(e)
		}
	}
}

// AddSilently stores events without broadcasting them.
func (r *Relay) AddSilently(events ...*nostr.Event) {
	r.locked(func() {
		for _, e := range events {
			r.store.add(e, &r.options)
		}
	})
}

// Drop forgets an event without telling anyone.
func (r *Relay) Drop(id nostr.ID) { r.locked(func() { r.store.remove(id) }) }

// Matching returns the true answer to a filter, in NIP-01's order, whatever caps and
// quirks the relay has. It leaves out what a reader with those keys is never shown, and
// the invalid events of AddRaw. It includes events that IndexDelay still withholds.
func (r *Relay) Matching(f nostr.Filter, keys ...nostr.PubKey) (events []*nostr.Event) {
	r.locked(func() {
		isInvalid := func(e *nostr.Event) bool { return r.store.metadata[e.ID].rawJSON != "" }
		valid := slices.DeleteFunc(r.store.matches(func(e *nostr.Event) bool { return r.options.matchFilter(&f, e) }, false), isInvalid)
		events, _ = first(r.visible(valid, keys), f.Limit)
	})
	return events
}

func (r *Relay) visible(events []*nostr.Event, keys []nostr.PubKey) []*nostr.Event {
	return slices.DeleteFunc(events, func(e *nostr.Event) bool { return r.store.isSoftDeleted(e) || !r.options.shows(e, keys) })
}

// SendRaw sends one text message, whatever it holds, on every connection.
func (r *Relay) SendRaw(message []byte) {
	r.locked(func() {
		for c := range r.clients {
			c.send(message)
		}
	})
}

// Reply sends one text message, whatever it holds, on the connection that a request came by.
func (r *Relay) Reply(to Request, message []byte) {
	r.locked(func() { to.client.send(message) })
}

// Counters returns a copy of the counters.
func (r *Relay) Counters() Counters {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := r.counters
	n.Feeds, n.Fetches, n.Headers = slices.Clip(n.Feeds), slices.Clip(n.Fetches), slices.Clip(n.Headers)
	n.Connections = len(r.clients)
	for c := range r.clients {
		n.Subscriptions += len(c.subs)
	}
	return n
}

// ResetCounters starts the counters again.
func (r *Relay) ResetCounters() { r.locked(func() { r.counters = Counters{} }) }

func (r *Relay) serve(w http.ResponseWriter, request *http.Request) {
	r.mu.Lock()
	if r.closed {
		r.mu.Unlock()
		return
	}
	r.workers.Add(1)
	defer r.workers.Done()
	if request.Header.Get("Upgrade") != "" {
		r.counters.Headers = append(r.counters.Headers, request.Header.Clone())
		r.mu.Unlock()
		r.serveClient(w, request)
		return
	}
	r.counters.InfoRequests++
	options := r.options
	r.mu.Unlock()
	if options.NoInfo || request.Header.Get("Accept") != "application/nostr+json" {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Type", "application/nostr+json")
	_ = json.NewEncoder(w).Encode(options.info()) // fails only if the client has gone
}
