package authproxy

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// A cache that is filled under the archive key is for members only. The archive's OK to
// an AUTH proves only a signature. A client is admitted when the archive serves it a
// probe: an event that it hides from an anonymous connection.

const (
	// sampleSize is how many of the archive's newest events are tried as probes.
	sampleSize    = 50
	probesPerTest = 3
	// maxSampleAge is short, because an event that has since been made public would admit anyone.
	maxSampleAge = 5 * time.Second
)

// IsAdmitted reports whether the client may read a cache that is filled under the archive key.
func (p *Proxy) IsAdmitted() bool {
	env := p.Pool.env
	return time.Duration(p.admittedUntil.Load()) > env.Now().Sub(env.Started)
}

// WaitForLapse renews the admission until it finds that it has lapsed. It returns false once the proxy is closed.
func (p *Proxy) WaitForLapse() bool {
	// Two tests fit in one admission, so that one may go unanswered.
	for timing := p.Pool.env.Settings.Load().Timing; wait.For(p.ctx, timing.MaxAge*2/5); {
		wasEverAdmitted, wasAdmitted := p.admittedUntil.Load() != 0, p.IsAdmitted()
		ctx, cancel := context.WithTimeout(p.ctx, timing.GetFetchTimeout())
		p.testAdmission(ctx)
		cancel()
		if wasEverAdmitted && (!wasAdmitted || !p.IsAdmitted()) {
			return true
		}
	}
	return false
}

func (p *Proxy) testAdmission(ctx context.Context) {
	env, a := p.Pool.env, p.Pool.archives[0]
	began, keys := env.Now(), p.listOfferedKeys()
	probes, err := p.Pool.selectProbes(ctx, keys)
	if err != nil {
		return
	}
	conn, err := p.Connect(ctx, a)
	if err != nil {
		return
	}
	hidden, _, err := listHidden(ctx, a, conn, probes)
	switch {
	case len(p.listOfferedKeys()) > len(keys): // a probe may be the new key's own event, and its AUTH tests again
	case len(hidden) < len(probes) && err == nil:
		p.admittedUntil.Store(int64(began.Sub(env.Started) + env.Settings.Load().MaxAge))
	case err == nil:
		p.admittedUntil.Store(0)
	}
}

// accessProbes is a sample of the events that the archive serves under the key and hides from anonymous readers.
type accessProbes struct {
	mu        sync.Mutex
	sampledAt time.Time
	events    []*nostr.Event
	// refusesUnknownKeys says that the archive refused a request from a newly generated key.
	refusesUnknownKeys bool
}

// selectProbes returns probes for a client with those keys. An archive may show anyone what
// they wrote or received, so such events count only as a last resort, and only at an
// archive that refuses unknown keys.
func (p *Pool) selectProbes(ctx context.Context, keys []nostr.PubKey) ([]*nostr.Event, error) {
	probes, now := &p.probes, p.env.Now()
	probes.mu.Lock()
	defer probes.mu.Unlock()
	if len(probes.events) == 0 || now.Sub(probes.sampledAt) >= min(maxSampleAge, p.env.Settings.Load().MaxAge/4) {
		if err := probes.sample(ctx, p.archives[0], now); err != nil {
			return nil, err
		}
	}
	selected := slices.DeleteFunc(slices.Clone(probes.events), func(e *nostr.Event) bool { return e.Involves(keys) })
	if len(selected) == 0 && probes.refusesUnknownKeys {
		selected = probes.events
	}
	return selected[:min(len(selected), probesPerTest)], nil
}

func (probes *accessProbes) sample(ctx context.Context, a Archive, now time.Time) error {
	newest := nostr.All()
	newest.Limit = sampleSize
	events, err := a.ReadEvents(ctx, nil, &newest)
	if err != nil && len(events) == 0 {
		return err
	}
	var challenge atomic.Pointer[string]
	anonymousConn, err := a.Dial(ctx, nil, func(c string) { challenge.Store(&c) })
	if err != nil {
		return err
	}
	defer anonymousConn.Close()
	if events, _, err = listHidden(ctx, a, anonymousConn, events); err != nil {
		return err
	}
	// An event that the archive shows to any key at all is a weaker probe.
	wasRefused := false
	if c := challenge.Load(); c != nil {
		if err := signInWithRandomKey(ctx, anonymousConn, nostr.AuthDraft(a.AuthURL(), *c, now.Unix())); err != nil {
			return err
		}
		var forMembers []*nostr.Event
		if forMembers, wasRefused, err = listHidden(ctx, a, anonymousConn, events); err != nil {
			return err
		}
		if len(forMembers) > 0 {
			events = forMembers
		}
	}
	probes.events, probes.refusesUnknownKeys, probes.sampledAt = events, wasRefused, now
	return nil
}

// listHidden returns the events that the archive does not serve on a connection, and whether it refused the request.
func listHidden(ctx context.Context, a Archive, conn *archiveclient.Conn, events []*nostr.Event) (hidden []*nostr.Event, wasRefused bool, err error) {
	var ids []nostr.ID
	for _, e := range events {
		ids = append(ids, e.ID)
	}
	byIDs := nostr.ByIDs(ids...)
	byIDs.Limit = sampleSize
	served, err := a.ReadEvents(ctx, conn, &byIDs)
	if err != nil && !archiveclient.IsAuthError(err) {
		return nil, false, err
	}
	return slices.DeleteFunc(slices.Clone(events), func(e *nostr.Event) bool {
		return slices.ContainsFunc(served, func(other *nostr.Event) bool { return other.ID == e.ID })
	}), err != nil, nil
}

// signInWithRandomKey sends an AUTH. The archive's refusal of the key is an answer, and no error.
func signInWithRandomKey(ctx context.Context, conn *archiveclient.Conn, draft nostr.Draft) error {
	auth, err := nostr.GenerateSecretKey().Sign(draft)
	if err != nil {
		return err
	}
	verdict, err := conn.Authenticate(ctx, auth)
	if prefix := verdict.Prefix(); !verdict.Accepted && (prefix == nostr.PrefixError || prefix == nostr.PrefixRateLimited) {
		return nostr.ParseRefusal(verdict.Message)
	}
	return err
}
