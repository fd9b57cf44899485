package edge

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// connectionBytes is the estimated memory of an idle connection.
const connectionBytes = 12 << 10

// Sink is the transport's side of a session.
type Sink = live.Sink

// Session is one client: a WebSocket, a channel, a stream or a single request.
// It is safe for concurrent use. It keeps, and may change, the filters that it
// is given. Its errors are nostr.Refusals.
type Session struct {
	node          *Node
	caller        backend.Caller
	client        backend.Client
	hintsDisabled atomic.Bool

	mu            sync.Mutex
	isClosed      bool
	syncs         map[string]*reconciliation
	pendingWrites int       // published and not yet answered
	writesChanged sync.Cond // on mu
}

// Open begins a session for a client at that address. With a nil sink it can
// neither subscribe nor be challenged. The caller must Close it.
func (n *Node) Open(addr netip.Addr, sink Sink) (*Session, error) {
	s := &Session{node: n}
	s.writesChanged.L = &s.mu
	s.caller.Addr, s.caller.Sink, s.caller.Identity.Challenger = addr.Unmap().WithZone(""), sink, sink
	s.client = n.backend.Connect(&s.caller)
	s.caller.Subscriptions.Init(n.env.Hub, sink, s.client)
	if n.isClosed() {
		return nil, backend.ErrShuttingDown
	}
	if err := n.quotas.Open(&s.caller.Quota, s.caller.Addr); err != nil {
		return nil, err
	}
	if sink != nil {
		n.env.Memory.Register((*sessionConsumer)(s))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sessions[s] = struct{}{}
	return s, nil
}

// Close ends the session's subscriptions and its connections to archives.
// Writes in progress are still carried out.
func (s *Session) Close() {
	s.mu.Lock()
	wasClosed := s.isClosed
	s.isClosed = true
	s.writesChanged.Broadcast()
	s.mu.Unlock()
	if wasClosed {
		return
	}
	n := s.node
	s.caller.Subscriptions.Close()
	s.closeSyncs(func(string, *reconciliation) bool { return true })
	s.client.Close()
	if s.caller.Sink != nil {
		n.env.Memory.Unregister((*sessionConsumer)(s))
	}
	s.caller.Quota.Close()
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.sessions, s)
}

// DisableHints records that the transport does not send End.Hints to the client,
// which therefore cannot tell an incomplete answer from a complete one.
func (s *Session) DisableHints() { s.hintsDisabled.Store(true) }

// Charge counts work that a transport does for the client as that many requests.
func (s *Session) Charge(requests int) error { return s.caller.Quota.ChargeRequests(requests) }

// ChargeMalformed counts a message that did not parse. An error means that the client
// sends too many, and should be disconnected.
func (s *Session) ChargeMalformed() error {
	s.node.RecordRefusal(refusal.Malformed)
	return s.Charge(1)
}

// Greet challenges a client that has just connected, if nothing works here
// without AUTH. Some clients never repeat a write that was refused for lack of it.
func (s *Session) Greet() { s.client.Greet() }

// Authenticate takes the answer to a challenge (NIP-42): the node's own, or an archive's.
func (s *Session) Authenticate(ctx context.Context, e *nostr.Event) nostr.Verdict {
	identity, err := &s.caller.Identity, s.caller.Quota.ChargeWrite()
	if err == nil {
		err = s.node.env.Settings.Load().Rules.CheckAuth(identity, e)
	}
	switch {
	case err != nil:
		return nostr.AsRefusal(err).Verdict()
	case !identity.IsOwnChallenge(e):
		return s.client.Authenticate(ctx, e)
	}
	identity.AddKey(e.PubKey)
	return nostr.Verdict{Accepted: true}
}

// AuthenticateHTTP takes a request's NIP-98 credential. It proves the key to
// this node only: an archive behind an edge needs its own challenge answered.
func (s *Session) AuthenticateHTTP(e *nostr.Event, method, requestURI string, body []byte) error {
	err := s.caller.Quota.ChargeWrite()
	if err == nil {
		err = s.node.env.Settings.Load().Rules.CheckHTTPAuth(&s.caller.Identity, e, method, requestURI, body)
	}
	if err == nil {
		s.caller.Identity.AddKey(e.PubKey)
	}
	return err
}

// sessionConsumer is a session with a sink, as a budget.StatefulConsumer.
type sessionConsumer Session

func (s *sessionConsumer) Backlog() budget.Backlog { return s.caller.Subscriptions.Backlog() }
func (s *sessionConsumer) Abandon()                { s.caller.Sink.Abandon() }
func (s *sessionConsumer) EstimateStateBytes() int {
	return connectionBytes + s.client.EstimateBytes() + s.caller.Subscriptions.EstimateBytes()
}
