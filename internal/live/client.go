package live

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	// One client's open filters may take maxClientFilterBytes. Up to
	// guaranteedFilterBytes they are never refused for the sake of others'.
	maxClientFilterBytes  = 16 << 20
	guaranteedFilterBytes = 128 << 10
	// Estimated sizes in memory.
	subscriptionBytes = 512
	eventKeyBytes     = 8
)

// ErrClosed refuses a request on a connection that has ended.
var ErrClosed = nostr.Refuse(nostr.PrefixError, "the connection is closed")

// Sink is a client's transport. It is called from any goroutine. The calls for one
// subscription are ordered, and none comes after its Unsubscribe has returned. Only
// Stored may block.
type Sink interface {
	// Consumer's Backlog need not count the parts that Stored is still taking.
	budget.Consumer
	// Stored passes part of a stored answer, the last if end is not nil. Events
	// that come late, after a timeout or a gap, are parts too. The slice and
	// end are valid only during the call.
	Stored(sub string, events []*nostr.Event, end *End)
	// Live passes a new event. A client that falls Limits.MaxQueueBytes behind is to be disconnected.
	Live(sub string, e *nostr.Event)
	// Position passes a feed's cursor.
	Position(sub, cursor string)
	// Closed says that the node ended the subscription.
	Closed(sub string, why nostr.Refusal)
	// Challenge passes a NIP-42 challenge; on an edge, with the URL of the archive that set it.
	Challenge(challenge, archiveURL string)
	// Disconnect asks the transport to drop the client, and then to close its session from another goroutine.
	Disconnect(reason string)
}

// Access decides which published events a client receives.
type Access interface{ MayReceive(*nostr.Event) bool }

// Client is one client's open subscriptions.
type Client struct {
	hub          *Hub
	sink         Sink
	access       Access
	filterBytes  budget.Budget
	sendingBytes atomic.Int64 // of the stored parts that the sink is taking

	mu       sync.Mutex
	isClosed bool
	subs     map[string]*Subscription
}

// Init prepares an embedded Client. With a nil sink it cannot subscribe.
func (c *Client) Init(hub *Hub, sink Sink, access Access) {
	c.hub, c.sink, c.access = hub, sink, access
	c.filterBytes.Init(hub.filterBytes, maxClientFilterBytes, guaranteedFilterBytes)
}

// Subscribe opens a subscription, which queues its live events until Finish. It replaces one with the same id.
func (c *Client) Subscribe(id string, filters []nostr.Filter) (*Subscription, error) {
	sub := &Subscription{client: c, ID: id, Filters: filters, filterBytes: quota.EstimateBytes(filters...)}
	sub.queued.Init(c.hub.memory.Root(), (*nostr.Event).Size)
	sub.entry = Entry{Filters: filters, Subscriber: sub}
	// Only an archive can tell what a search matches.
	if isSearch := func(f nostr.Filter) bool { return f.Extra != "" }; slices.ContainsFunc(filters, isSearch) {
		sub.entry.Filters = slices.DeleteFunc(slices.Clone(filters), isSearch)
	}
	replaced, err := c.add(sub)
	if err != nil {
		return nil, err
	}
	if replaced != nil {
		replaced.close()
	}
	c.hub.index.Add(&sub.entry)
	return sub, nil
}

func (c *Client) add(sub *Subscription) (replaced *Subscription, err error) {
	hub := c.hub
	c.mu.Lock()
	defer c.mu.Unlock()
	replaced = c.subs[sub.ID]
	switch limit := hub.limits.Load().MaxSubscriptions; {
	case c.isClosed || c.sink == nil:
		return nil, ErrClosed
	case replaced == nil && len(c.subs) >= limit:
		return nil, hub.refusals.Refuse(refusal.MaxSubscriptions, nostr.PrefixRestricted,
			"this connection is at its limit of %d subscriptions (max-subscriptions)", limit)
	case !c.filterBytes.TryReserve(int64(sub.filterBytes)):
		return nil, hub.refusals.Refuse(refusal.FilterMemory, nostr.PrefixRateLimited, "the open filters take too much memory; close some, or make them smaller")
	case c.subs == nil:
		c.subs = map[string]*Subscription{}
		hub.mu.Lock()
		hub.clients[c] = struct{}{}
		hub.mu.Unlock()
	}
	c.subs[sub.ID] = sub
	hub.openCount.Inc()
	return replaced, nil
}

// Unsubscribe ends a subscription, if it is open.
func (c *Client) Unsubscribe(id string) {
	c.mu.Lock()
	sub := c.subs[id]
	delete(c.subs, id)
	c.mu.Unlock()
	if sub != nil {
		sub.close()
	}
}

// List returns the open subscriptions.
func (c *Client) List() []*Subscription {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.subs))
}

// Close ends all subscriptions, and allows no more.
func (c *Client) Close() {
	c.mu.Lock()
	subs := c.subs
	c.isClosed, c.subs = true, nil
	c.mu.Unlock()
	for _, sub := range subs {
		sub.close()
	}
	if subs != nil {
		c.hub.mu.Lock()
		defer c.hub.mu.Unlock()
		delete(c.hub.clients, c)
	}
}

// Backlog returns what is queued for a client with a sink.
func (c *Client) Backlog() budget.Backlog {
	backlog := c.sink.Backlog()
	backlog.Stored += int(c.sendingBytes.Load())
	return backlog
}

// EstimateBytes returns the memory that the subscriptions hold.
func (c *Client) EstimateBytes() (bytes int) {
	for _, sub := range c.List() {
		sub.mu.Lock()
		bytes += subscriptionBytes + sub.filterBytes + int(sub.queued.Bytes()) + sub.sent.len()*eventKeyBytes
		sub.mu.Unlock()
	}
	return bytes
}
