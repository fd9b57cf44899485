package standalone

import (
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

var alice = fixture.Key(1)

func startBackend(t *testing.T) *Backend {
	env := &backend.Env{
		NodeID: t.Name(), Now: time.Now, Log: slog.New(slog.DiscardHandler),
		Verifier: verify.New(), Refusals: refusal.NewRecorder(nil), Workers: wait.NewGroup(),
		Store:  fixture.Must(cache.Open(cache.Config{Dir: t.TempDir(), Role: cache.RoleArchive, Budget: 1 << 30})),
		Memory: budget.NewMonitor(budget.Config{ReadMemory: budget.ReadRuntimeMemory}),
	}
	env.Hub = live.NewHub(env.Memory, 1<<20, env.Refusals, env.Workers, nil)
	env.Settings.Store(new(backend.Settings))
	t.Cleanup(func() {
		env.Workers.Stop()
		env.Workers.Wait()
		fixture.Check(t, env.Store.Close())
	})
	return New(env, 1)
}

// publish returns the verdict once the write has been released.
func publish(b *Backend, e *nostr.Event) (verdict nostr.Verdict) {
	released := make(chan struct{})
	b.Publish([]backend.Write{{Event: e, Answer: func(v nostr.Verdict) { verdict = v }, Release: func() { close(released) }}})
	<-released
	return verdict
}

func requireStored(t *testing.T, b *Backend, expected ...*nostr.Event) {
	t.Helper()
	events, hints := b.Connect(new(backend.Caller)).Lookup(nil, backend.Request{Filters: []nostr.Filter{fixture.Filter(`{"limit":10}`)}}, 0)
	if !slices.Equal(fixture.IDs(events), fixture.IDs(expected)) || hints != nostr.Finish {
		t.Fatalf("hints %v and events\n%s\nexpected\n%s", hints.Words(), fixture.Lines(events), fixture.Lines(expected))
	}
}

func TestEachWriteIsAnsweredWithItsOutcomeAndReleased(t *testing.T) {
	b, profile := startBackend(t), fixture.Event(alice, 0, 2, "{}")
	for i, step := range []struct {
		event      *nostr.Event
		isAccepted bool
		prefix     nostr.Prefix
	}{
		{profile, true, ""}, {profile, true, nostr.PrefixDuplicate},
		{fixture.Event(alice, 0, 1, "{}"), false, nostr.PrefixDuplicate}, {fixture.Event(alice, 20001, 1, ""), true, ""},
	} {
		if verdict := publish(b, step.event); verdict.Accepted != step.isAccepted || verdict.Prefix() != step.prefix {
			t.Errorf("write %d: verdict %+v", i, verdict)
		}
	}
	requireStored(t, b, profile)
}

func TestReconcileCopiesEventsInTheFirstRoundAndInLaterOnes(t *testing.T) {
	source, replica := startBackend(t), startBackend(t)
	note := fixture.Event(alice, 1, 1, "")
	for _, e := range []*nostr.Event{note, fixture.Event(alice, nostr.KindDeletion, 2, "", []string{"e", note.ID.String()})} {
		publish(source, e)
		fixture.Check(t, replica.Reconcile(t.Context(), peer.Replica{Handler: source}.Answer))
		requireStored(t, replica, e)
	}
}

func TestAPeersForgedOrMisaddressedEventIsNotStored(t *testing.T) {
	b, valid := startBackend(t), fixture.Event(alice, 1, 1, "")
	forged := nostr.Draft{Kind: 1, CreatedAt: 2}.Unsigned(alice.PubKey())
	fixture.Check(t, b.ReceiveMessage(&peer.Message{Type: peer.Learnt, Group: "edges", Events: []*nostr.Event{valid}}, time.Now()))
	requireStored(t, b)
	fixture.Check(t, b.ReceiveMessage(&peer.Message{Type: peer.Learnt, Group: b.Group(), Events: []*nostr.Event{forged, valid}}, time.Now()))
	requireStored(t, b, valid)
}
