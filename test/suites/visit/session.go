package visit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

const requestTimeout = 10 * time.Second

// session is the state of one visit.
type session struct {
	cfg     *Config
	index   int
	profile profile
	user    int
	ctx     context.Context
	client  *testclient.Client

	// Concurrent steps must not write these.
	random   *rand.Rand
	follows  []nostr.PubKey
	unshown  []*nostr.Event // feed notes, newest first
	shown    []*nostr.Event
	until    int64 // the upper bound of the next feed page
	window   int64 // the seconds that the next feed window spans
	lastEOSE int64 // of the feed

	mu        sync.Mutex
	requested map[[32]byte]bool // authors and event ids that the client does not request again
	samples   []Sample
	err       error
}

func newSession(cfg *Config, index int) *session {
	random := rand.New(rand.NewPCG(cfg.Seed, 2<<32+uint64(index)))
	visitors := cfg.Population.Visitors
	return &session{
		cfg: cfg, index: index, random: random, profile: cfg.Mix.getProfile(cfg.Seed, index), user: visitors[random.IntN(len(visitors))],
		until: nostr.Forever, requested: map[[32]byte]bool{},
	}
}

// errorRecorder receives the errors of testclient's reader, which calls only Errorf.
type errorRecorder struct {
	fixture.TB
	session *session
}

func (r errorRecorder) Errorf(format string, args ...any) {
	r.session.recordError(fmt.Errorf(format, args...))
}

func (s *session) run(ctx context.Context, url, authURL string) {
	dialCtx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	client, err := testclient.TryDial(dialCtx, errorRecorder{session: s}, url)
	if err != nil {
		s.recordError(err)
		return
	}
	defer client.Close()
	client.AuthURL = authURL
	s.ctx, s.client = ctx, client
	s.browse()
}

func (s *session) recordError(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = cmp.Or(s.err, err)
}

// measureRequest runs request with a timeout, and records a sample for it.
func (s *session) measureRequest(shape string, request func(context.Context) (testclient.Result, error)) []*nostr.Event {
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	startedAt := time.Now()
	result, err := request(ctx)
	sample := Sample{shape, time.Since(startedAt), len(result.Events), err == nil && result.IsComplete()}
	if err != nil {
		s.recordError(fmt.Errorf("%s: %w", shape, err))
	}
	s.mu.Lock()
	s.samples = append(s.samples, sample)
	s.mu.Unlock()
	return nostr.Union(result.Events)
}

// sendRequest sends a REQ and waits for its stored events. It replaces an open subscription with that id.
func (s *session) sendRequest(ctx context.Context, id string, filters ...nostr.Filter) (testclient.Result, error) {
	s.client.TakeMessages(func(m nostr.RelayMessage) bool { return m.Sub == id })
	if err := s.client.TrySend(ctx, nostr.AppendRequest(nil, nostr.VerbReq, id, filters...)); err != nil {
		return testclient.Result{}, err
	}
	return (&testclient.Subscription{Client: s.client, ID: id}).WaitForResult(ctx)
}

// subscribe returns the stored events, newest first, and leaves the subscription open until the next one of that shape.
func (s *session) subscribe(shape string, filters ...nostr.Filter) []*nostr.Event {
	return s.measureRequest(shape, func(ctx context.Context) (testclient.Result, error) {
		return s.sendRequest(ctx, shape, filters...)
	})
}

// query is subscribe followed by CLOSE, unless the client profile replaces its subscriptions.
func (s *session) query(shape string, filters ...nostr.Filter) []*nostr.Event {
	if s.profile.replacesSubscriptions {
		return s.subscribe(shape, filters...)
	}
	subscription := testclient.Subscription{Client: s.client, ID: s.client.NewSubscriptionID()}
	defer subscription.Close(s.ctx)
	return s.measureRequest(shape, func(ctx context.Context) (testclient.Result, error) {
		return s.sendRequest(ctx, subscription.ID, filters...)
	})
}

// signIn sends a private filter anonymously, and authenticates if the relay then requires it.
func (s *session) signIn(private nostr.Filter) {
	s.measureRequest(shapeSignIn, func(ctx context.Context) (testclient.Result, error) {
		result, err := s.client.TryQuery(ctx, private)
		if refusal, ok := errors.AsType[nostr.Refusal](err); ok && refusal.Prefix == nostr.PrefixAuthRequired {
			return testclient.Result{}, s.client.TryLogin(ctx, s.signDraft)
		}
		return result, err
	})
}

func (s *session) publishDraft(draft nostr.Draft) {
	event := s.signDraft(draft)
	s.measureRequest(shapeWrite, func(ctx context.Context) (testclient.Result, error) {
		return testclient.Result{}, s.client.TryPublish(ctx, event)
	})
}

func (s *session) signDraft(draft nostr.Draft) *nostr.Event {
	return s.cfg.Population.Sign([]*nostr.Event{draft.Unsigned(s.getPubKey())})[0]
}

func (s *session) getPubKey() nostr.PubKey { return s.cfg.Population.PubKey(s.user) }

// claimUnrequested returns the keys that no earlier call of this session has returned.
func claimUnrequested[K ~[32]byte](s *session, keys []K) (claimed []K) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		if !s.requested[key] {
			s.requested[key] = true
			claimed = append(claimed, key)
		}
	}
	return claimed
}

func runConcurrently(steps ...func()) {
	var group sync.WaitGroup
	for _, step := range steps {
		group.Go(step)
	}
	group.Wait()
}
