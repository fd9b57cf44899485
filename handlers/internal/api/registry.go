package api

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// maxDetachedPerAddress keeps a client that opens and abandons streams from
// using up its own connection limit, or all of Config.MaxDetached.
const maxDetachedPerAddress = 32

// replayBytesPerRequest is how many bytes sent a second time count as one request.
const replayBytesPerRequest = 64 << 10

// addActive makes Shutdown wait for a matching active.Done.
func (a *API) addActive() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ctx.Err() != nil {
		return nostr.Refuse(nostr.PrefixError, "this node is shutting down")
	}
	a.active.Add(1)
	return nil
}

// openMailbox makes a mailbox with a session, and returns its first reader. isReset says
// that the client failed to resume another. The caller must have called addActive.
func (a *API) openMailbox(t target, addr netip.Addr, isReset bool) (*reader, error) {
	m := &mailbox{
		target: t, token: newToken(a.config.Peers), addr: addr,
		node: a.node, log: a.config.Log, filters: map[string]*filter{},
	}
	m.windowOpen.L = &m.mu
	m.backlog.init(a.outputBudget)
	m.ctx, m.cancel = context.WithCancel(a.ctx)
	first := m.attach(0)
	// These are queued before there is a session, which may challenge at once.
	if isReset {
		m.send(newNamedFrame("reset", resetMessage{Reason: "the earlier connection cannot be resumed here"}))
	}
	if t.isChannel {
		m.send(newNamedFrame("token", tokenMessage{Token: m.token}))
	}
	session, err := a.node.Open(addr, m)
	if err != nil {
		m.close()
		return nil, err
	}
	m.session = session

	a.mu.Lock()
	defer a.mu.Unlock()
	a.byToken[m.token] = m
	a.active.Add(1)
	context.AfterFunc(m.ctx, func() { a.removeMailbox(m) })
	return first, nil
}

func (a *API) removeMailbox(m *mailbox) {
	defer a.active.Done()
	m.close()
	m.session.Close()
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.byToken, m.token)
	a.removeDetached(m)
}

// findChannel returns the open channel with that token, or nil.
func (a *API) findChannel(token string) *mailbox {
	a.mu.Lock()
	defer a.mu.Unlock()
	if m := a.byToken[token]; m != nil && m.isChannel && m.ctx.Err() == nil {
		return m
	}
	return nil
}

// resumeMailbox returns a reader for what follows the message with that id, or nil if
// it is not one of a mailbox for t, or something after it is gone. Over the
// rate limit it returns an error, and the mailbox stays as it was.
func (a *API) resumeMailbox(t target, lastID string) (*reader, error) {
	token, seen, ok := parseMessageID(lastID)
	a.mu.Lock()
	defer a.mu.Unlock()
	m := a.byToken[token]
	if !ok || m == nil || m.target != t {
		return nil, nil
	}
	if err := m.session.Charge(1 + int(m.getReplayBytes(seen)/replayBytesPerRequest)); err != nil {
		return nil, err
	}
	a.removeDetached(m)
	r := m.attach(seen)
	if r == nil {
		m.close() // its client is about to get a new one
	} else {
		a.metrics.resumes.WithLabelValues("resumed").Inc()
	}
	return r, nil
}

// detachReader starts the grace period of a mailbox whose connection has ended.
func (a *API) detachReader(r *reader) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !r.detach() {
		return
	}
	m := r.mailbox
	if victim := a.findEvictionVictim(m.addr); victim != nil {
		a.node.RecordRefusal(refusal.TooManyDetached)
		a.removeDetached(victim)
		victim.close()
	}
	m.graceTimer = time.AfterFunc(a.config.Grace, m.close)
	a.detached = append(a.detached, m)
	a.metrics.detached.Inc()
}

// findEvictionVictim returns the mailbox to close before another of addr's is detached, or nil.
func (a *API) findEvictionVictim(addr netip.Addr) *mailbox {
	same := 0
	for _, m := range slices.Backward(a.detached) {
		if m.addr == addr {
			if same++; same == maxDetachedPerAddress {
				return m
			}
		}
	}
	if len(a.detached) >= a.config.MaxDetached {
		return a.detached[0]
	}
	return nil
}

func (a *API) removeDetached(m *mailbox) {
	if i := slices.Index(a.detached, m); i >= 0 {
		m.graceTimer.Stop()
		a.detached = slices.Delete(a.detached, i, i+1)
		a.metrics.detached.Dec()
	}
}
