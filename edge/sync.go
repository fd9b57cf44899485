package edge

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	// syncIdleTimeout is how long a reconciliation may wait for its client's next message.
	syncIdleTimeout = time.Minute
	syncsPerSession = 8
	// syncFrameBytes keeps a reply, once in hex, within what stock clients read.
	syncFrameBytes = 60_000
)

// reconciliation is an open NIP-77 exchange: over a snapshot of ids and times, or passed through to an archive.
type reconciliation struct {
	releaseSlot  func()
	snapshot     *negentropy.Set
	source       backend.SyncSource // if there is no snapshot
	exchangeMu   sync.Mutex         // one exchange with the source at a time
	mayReadStore bool               // when it was opened
	lastUsed     time.Time          // guarded by Session.mu
}

// OpenSync begins a reconciliation (NIP-77) and answers its first message. It
// replaces an open one with the same id.
func (s *Session) OpenSync(ctx context.Context, id string, f nostr.Filter, message []byte) ([]byte, error) {
	s.CloseSync(id)
	if err := s.admitRead([]nostr.Filter{f}, scanCost); err != nil {
		return nil, err
	}
	releaseSlot, err := s.caller.Quota.AcquireSyncSlot()
	if err != nil {
		return nil, err
	}
	r := &reconciliation{releaseSlot: releaseSlot, mayReadStore: s.client.MayReadStore(), lastUsed: s.node.env.Now()}
	if err = s.openSource(ctx, r, f); err == nil {
		err = s.addSync(id, r)
	}
	if err != nil {
		s.node.releaseSync(r)
		return nil, err
	}
	return s.ContinueSync(ctx, id, message)
}

func (s *Session) openSource(ctx context.Context, r *reconciliation, f nostr.Filter) error {
	source, err := s.client.OpenSync(ctx, f)
	items := &s.node.syncItems
	switch {
	case err != nil:
		return err
	case source.Remote != nil:
		r.source = source
	case !items.TryReserve(int64(source.Size)):
		return s.node.env.Refusals.Refuse(refusal.MaxSyncItems, nostr.PrefixBlocked,
			"%d events match, and all open reconciliations together may hold %d; narrow the filter (max-sync-items)", source.Size, items.Limit())
	default:
		r.snapshot = negentropy.CollectSet(source.Events, source.Size)
		items.ForceReserve(int64(r.snapshot.Len() - source.Size))
	}
	return nil
}

func (s *Session) addSync(id string, r *reconciliation) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.isClosed:
		return live.ErrClosed
	case len(s.syncs) >= syncsPerSession || s.syncs[id] != nil:
		return s.node.env.Refusals.Refuse(refusal.MaxSyncs, nostr.PrefixBlocked, "at most %d reconciliations may be open on one connection", syncsPerSession)
	case s.syncs == nil:
		s.syncs = map[string]*reconciliation{}
	}
	s.syncs[id] = r
	return nil
}

// ContinueSync answers a reconciliation's next message. An error ends it.
func (s *Session) ContinueSync(ctx context.Context, id string, message []byte) (reply []byte, err error) {
	env := s.node.env
	s.mu.Lock()
	r := s.syncs[id]
	if r != nil {
		r.lastUsed = env.Now()
	}
	s.mu.Unlock()
	if r == nil || (r.mayReadStore && !s.client.MayReadStore()) {
		err = env.Refusals.Refuse(refusal.UnknownSync, nostr.PrefixClosed, "no reconciliation is open under this id; one ends after %s without a message", syncIdleTimeout)
	} else if err = s.Charge(1); err == nil {
		reply, err = r.respond(ctx, env, message)
	}
	if err != nil {
		s.closeSyncs(func(_ string, other *reconciliation) bool { return other == r })
	}
	return reply, err
}

func (r *reconciliation) respond(ctx context.Context, env *backend.Env, message []byte) (reply []byte, err error) {
	if r.snapshot != nil {
		if reply, err = r.snapshot.Respond(message, syncFrameBytes); err != nil {
			return nil, env.Refusals.Refuse(refusal.Malformed, nostr.PrefixInvalid, "%v", err)
		}
		return reply, nil
	}
	ctx, cancel := context.WithTimeout(ctx, env.Settings.Load().ArchiveTimeout)
	defer cancel()
	r.exchangeMu.Lock()
	defer r.exchangeMu.Unlock()
	if reply, err = r.source.Remote.Exchange(ctx, message); err != nil {
		return nil, env.RefuseUnanswered(err)
	}
	return reply, nil
}

// CloseSync ends a reconciliation, if it is open.
func (s *Session) CloseSync(id string) {
	s.closeSyncs(func(other string, _ *reconciliation) bool { return other == id })
}

// closeSyncs ends the reconciliations for which shouldClose, which runs under mu, is true.
func (s *Session) closeSyncs(shouldClose func(id string, r *reconciliation) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.syncs, func(id string, r *reconciliation) bool {
		if !shouldClose(id, r) {
			return false
		}
		s.node.releaseSync(r)
		return true
	})
}

func (n *Node) releaseSync(r *reconciliation) {
	if r.releaseSlot(); r.snapshot != nil {
		n.syncItems.Release(int64(r.snapshot.Len()))
	}
	if r.source.Remote != nil {
		n.env.Workers.Go(func() { // an exchange may be in progress
			r.exchangeMu.Lock()
			defer r.exchangeMu.Unlock()
			r.source.Remote.Close()
		})
	}
}
