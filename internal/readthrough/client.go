package readthrough

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/authproxy"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/nostr"
)

// proxyBytes is the estimated memory of a client's dedicated connections.
const proxyBytes = 32 << 10

// client implements backend.Client.
type client struct {
	*backend.Caller
	backend *Backend
	proxy   atomic.Pointer[authproxy.Proxy] // nil until it needs a dedicated connection

	mu       sync.Mutex // orders the creation of proxy with Close and CheckReload
	isClosed bool
}

// Connect implements backend.Backend.
func (b *Backend) Connect(caller *backend.Caller) backend.Client {
	return &client{Caller: caller, backend: b}
}

func (c *client) Lookup(dst []*nostr.Event, request backend.Request, index int) ([]*nostr.Event, nostr.Hints) {
	up, f := c.backend.upstream.Load(), &request.Filters[index]
	var t *tracker
	if request.Subscription != nil {
		t = c.getTracker(request.Subscription)
	}
	if !c.mayReadCache(up) {
		return dst, nostr.Incomplete
	}
	events, hints := up.Lookup(dst, f)
	if t != nil {
		t.recordLookup(index, events[len(dst):])
	}
	if !c.isCacheSufficient(up, f, len(events)-len(dst)) {
		hints = nostr.Incomplete
	}
	return events, hints
}

func (c *client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed = true; c.proxy.Load() != nil {
		c.proxy.Load().Close()
	}
}

func (c *client) EstimateBytes() int {
	if c.proxy.Load() != nil {
		return proxyBytes
	}
	return 0
}

// getProxy returns the client's proxy for that upstream, or nil.
func (c *client) getProxy(up *upstream) *authproxy.Proxy {
	if p := c.proxy.Load(); p != nil && p.Pool == up.proxies {
		return p
	}
	return nil
}

// openProxy is getProxy, but creates the proxy unless the client is closed or has one, or a reload has replaced up.
func (c *client) openProxy(up *upstream) *authproxy.Proxy {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.proxy.Load() == nil && !c.isClosed && up == c.backend.upstream.Load() {
		c.proxy.Store(up.proxies.NewProxy(c.Caller))
	}
	return c.getProxy(up)
}

// connectDedicated returns the client's dedicated connection to the archive.
func (c *client) connectDedicated(ctx context.Context, up *upstream, a *archive) (*archiveclient.Conn, error) {
	if p := c.openProxy(up); p != nil {
		return p.Connect(ctx, a)
	}
	return nil, live.ErrClosed
}

func (c *client) requestChallenge(ctx context.Context, up *upstream, a *archive) {
	if p := c.openProxy(up); p != nil {
		p.RequestChallenge(ctx, a)
	}
}

// getAuthArchive returns the archive that this client authenticates to, or nil.
func (c *client) getAuthArchive(up *upstream) (a *archive) {
	if p := c.getProxy(up); p != nil {
		a, _ = p.GetAuthArchive().(*archive)
	} else {
		a, _ = up.proxies.SelectAuthArchive().(*archive)
	}
	return a
}

func (c *client) isSignedIn() bool {
	p := c.proxy.Load()
	return p != nil && p.IsSignedIn()
}

func (c *client) mayReadCache(up *upstream) bool {
	return !up.isKeyed || (c.getProxy(up) != nil && c.getProxy(up).IsAdmitted())
}

func (c *client) MayReadStore() bool           { return c.mayReadCache(c.backend.upstream.Load()) }
func (c *client) MayReceive(*nostr.Event) bool { return c.MayReadStore() } // the cache holds nothing private
func (c *client) IsPrivate() bool {
	return len(c.Identity.Keys()) > 0 || c.backend.upstream.Load().isKeyed
}

// The archives decide on reads and writes.
func (c *client) CheckRead([]nostr.Filter) error { return nil }
func (c *client) CheckWrite(*nostr.Event) error  { return nil }

func (c *client) CheckReload() error {
	c.mu.Lock()
	isObsolete := c.proxy.Load() != nil && c.getProxy(c.backend.upstream.Load()) == nil
	c.mu.Unlock()
	if isObsolete && c.Sink != nil {
		c.Sink.Disconnect("the node's archives changed")
	}
	return nil
}

func (c *client) Greet() {
	up, workers := c.backend.upstream.Load(), c.backend.Workers
	if a := c.getAuthArchive(up); a != nil && (up.isKeyed || a.Profile().Gated) {
		workers.Go(func() { c.requestChallenge(workers.Context, up, a) })
	}
}

func (c *client) Authenticate(ctx context.Context, e *nostr.Event) nostr.Verdict {
	b := c.backend
	up := b.upstream.Load()
	p := c.getProxy(up)
	if p == nil {
		return b.Settings.Load().Rules.RefuseCredential("challenge: none was sent on this connection").Verdict()
	}
	verdict, keyCount := p.Authenticate(ctx, e)
	if keyCount > 0 {
		c.catchUpAfterSignIn(up)
	}
	if keyCount == 1 && up.isKeyed {
		b.Workers.Go(func() {
			for p.WaitForLapse() {
				c.catchUpAfterLapse()
			}
		})
	}
	return verdict
}

// usesCacheAlone reports whether none of the filters needs a dedicated connection.
func (c *client) usesCacheAlone(up *upstream, filters []nostr.Filter) bool {
	return c.mayReadCache(up) && !slices.ContainsFunc(filters, func(f nostr.Filter) bool { return c.selectRoute(up, &f).archive != nil })
}
