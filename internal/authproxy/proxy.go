package authproxy

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// Proxy is one client's dedicated connections.
type Proxy struct {
	Pool   *Pool
	Close  context.CancelFunc
	caller *backend.Caller
	ctx    context.Context // ends with Close

	challenger    atomic.Value // the Archive whose challenge the client holds
	isSignedIn    atomic.Bool  // that archive has accepted an AUTH
	admittedUntil atomic.Int64 // as time since the node started; 0 if not admitted

	mu       sync.Mutex
	dials    map[Archive]*dial
	offered  []nostr.PubKey // every key sent up, which the archive may have accepted without answering
	accepted []nostr.PubKey
}

// dial is one connection, from the moment that it is dialled.
type dial struct {
	done chan struct{} // closed once conn or err is set
	conn *archiveclient.Conn
	err  error
}

// NewProxy returns a proxy with no connections yet, which the caller must Close.
func (p *Pool) NewProxy(caller *backend.Caller) *Proxy {
	proxy := &Proxy{Pool: p, caller: caller, dials: map[Archive]*dial{}}
	proxy.ctx, proxy.Close = context.WithCancel(p.env.Workers.Context)
	return proxy
}

// IsSignedIn reports whether an archive has accepted an AUTH of the client's.
func (p *Proxy) IsSignedIn() bool { return p.isSignedIn.Load() }

// GetAuthArchive returns the archive that this client authenticates to, or nil.
func (p *Proxy) GetAuthArchive() Archive {
	if a, ok := p.challenger.Load().(Archive); ok {
		return a
	}
	return p.Pool.SelectAuthArchive()
}

// Connect returns the client's connection to the archive, dialling it if there is none.
func (p *Proxy) Connect(ctx context.Context, a Archive) (*archiveclient.Conn, error) {
	if p.ctx.Err() != nil {
		return nil, live.ErrClosed
	}
	p.mu.Lock()
	d := p.dials[a]
	if d == nil {
		d = &dial{done: make(chan struct{})}
		if !p.Pool.env.Workers.Go(func() { p.runConnection(a, d) }) {
			p.mu.Unlock()
			return nil, backend.ErrShuttingDown
		}
		p.dials[a] = d
	}
	p.mu.Unlock()
	select {
	case <-d.done:
		return d.conn, d.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// runConnection dials a connection, and closes it with the client, or the client with it.
func (p *Proxy) runConnection(a Archive, d *dial) {
	env := p.Pool.env
	slots := &env.DedicatedConnections
	switch d.err = env.Memory.AdmitLongLived(slots.Used()); {
	case d.err != nil:
	case slots.TryReserve(1):
		defer slots.Release(1)
		d.conn, d.err = p.dialArchive(a)
	default:
		d.err = env.Refusals.Refuse(refusal.MaxDedicatedConnections, nostr.PrefixRateLimited,
			"the node is at its limit of %d connections to archives for single clients (max-own-connections)", slots.Limit())
	}
	if d.err != nil { // the next request tries again
		p.mu.Lock()
		delete(p.dials, a)
		p.mu.Unlock()
	}
	if close(d.done); d.err != nil {
		return
	}
	defer d.conn.Close()
	select {
	case <-p.ctx.Done():
	case <-d.conn.Done():
		// The client's authentication and subscriptions there are gone, and only a new connection makes it renew them.
		p.admittedUntil.Store(0)
		if env.Refusals.Record(refusal.DedicatedConnectionLost); p.caller.Sink != nil {
			p.caller.Sink.Disconnect("the connection to the archive was lost")
		}
	}
}

func (p *Proxy) dialArchive(a Archive) (*archiveclient.Conn, error) {
	settings, header := p.Pool.env.Settings.Load(), http.Header{}
	if settings.ForwardClientIP != "" && p.caller.Addr.IsValid() {
		header.Set(settings.ForwardClientIP, p.caller.Addr.String())
	}
	ctx, cancel := context.WithTimeout(p.ctx, settings.GetFetchTimeout())
	defer cancel()
	return a.Dial(ctx, header, func(challenge string) {
		if auth := p.GetAuthArchive(); p.caller.Sink != nil && (auth == a || auth == nil) {
			p.challenger.Store(a)
			p.caller.Sink.Challenge(challenge, archiveclient.Redact(a.AuthURL()))
		}
	})
}

// RequestChallenge has the archive challenge the client. Some archives send a challenge
// on connection, and the others in reply to a request for private kinds.
func (p *Proxy) RequestChallenge(ctx context.Context, a Archive) {
	ctx, cancel := context.WithTimeout(ctx, p.Pool.env.Settings.Load().ArchiveTimeout)
	defer cancel()
	if conn, err := p.Connect(ctx, a); err == nil && p.caller.Sink != nil && p.challenger.Load() == nil {
		giftWraps := nostr.All()
		giftWraps.Kinds, giftWraps.Limit = []nostr.Kind{nostr.KindGiftWrap}, 1
		_, _ = conn.Fetch(ctx, giftWraps) // only the challenge matters
	}
}

// Authenticate passes an AUTH to the archive that challenged the client. acceptedCount
// is the number of accepted keys if this one is new among them, and else 0.
func (p *Proxy) Authenticate(ctx context.Context, e *nostr.Event) (verdict nostr.Verdict, acceptedCount int) {
	env, settings := p.Pool.env, p.Pool.env.Settings.Load()
	a, isChallenged := p.challenger.Load().(Archive)
	if !isChallenged {
		return settings.Rules.RefuseCredential("challenge: none was sent on this connection").Verdict(), 0
	}
	if err := settings.Rules.CheckKeyCount(p.listOfferedKeys(), e.PubKey); err != nil {
		return nostr.AsRefusal(err).Verdict(), 0
	}
	p.addKey(&p.offered, e.PubKey)
	ctx, cancel := context.WithTimeout(ctx, settings.ArchiveTimeout)
	defer cancel()
	conn, err := p.Connect(ctx, a)
	if err == nil {
		verdict, err = conn.Authenticate(ctx, e)
	}
	switch {
	case err != nil:
		return env.RefuseUnanswered(err).Verdict(), 0
	case !verdict.Accepted:
		env.Refusals.Record(refusal.BadCredential)
		return verdict, 0
	}
	p.caller.Identity.AddKey(e.PubKey)
	p.isSignedIn.Store(true)
	if acceptedCount = p.addKey(&p.accepted, e.PubKey); acceptedCount > 0 && p.Pool.isKeyed {
		p.testAdmission(ctx)
	}
	return verdict, acceptedCount
}

// addKey returns the new length of keys, or 0 if it had the key already.
func (p *Proxy) addKey(keys *[]nostr.PubKey, key nostr.PubKey) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.Contains(*keys, key) {
		return 0
	}
	*keys = append(*keys, key)
	return len(*keys)
}

func (p *Proxy) listOfferedKeys() []nostr.PubKey {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clip(p.offered)
}
