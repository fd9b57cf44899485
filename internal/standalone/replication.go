package standalone

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	group = "standalone"
	// maxEphemeralAge is the age up to which a peer's ephemeral event is delivered.
	maxEphemeralAge = time.Minute
	// snapshotTimeout is how long a snapshot is kept after its last use.
	snapshotTimeout = time.Minute
	// A full node fetches the events that it refused once 1/refetchDivisor of its budget has been freed, or all of them fit.
	refetchDivisor = 32
)

// Group implements peer.Handler.
func (b *Backend) Group() string { return group }

// ReceiveMessage stores the events that were written to a peer.
func (b *Backend) ReceiveMessage(m *peer.Message, learnt time.Time) error {
	if m.Group != group || m.Type != peer.Learnt {
		return nil
	}
	if time.Since(learnt) > maxEphemeralAge {
		m.Events = slices.DeleteFunc(m.Events, func(e *nostr.Event) bool { return e.Kind.Ephemeral() })
	}
	return b.ingest(m.Events)
}

// ingest verifies and stores a peer's events. It fails only if the disk does.
func (b *Backend) ingest(events []*nostr.Event) error {
	events = slices.DeleteFunc(events, func(e *nostr.Event) bool {
		_, isStored := b.Store.Get(e.ID)
		return isStored || e.Kind == nostr.KindAuth
	})
	for batch := range slices.Chunk(events, maxCommitSize) {
		var storable []*nostr.Event
		for i, isValid := range b.Verifier.Batch(batch) {
			switch e := batch[i]; {
			case !isValid:
				b.Refusals.Record(refusal.BadSignature)
			case e.Kind.Ephemeral():
				b.Hub.Publish(e)
			default:
				storable = append(storable, e)
			}
		}
		outcomes, _, err := b.commit(storable)
		if err != nil {
			b.Refusals.Record(refusal.Disk)
			return err
		}
		for i, outcome := range outcomes {
			// Full is no error, which would block the deletions behind the event in the peer's feed.
			if b.getVerdict(outcome); outcome == cache.Full {
				b.overflow.record(cache.EstimateCost(storable[i]), b.Store.Stats())
			}
		}
	}
	return nil
}

// CatchUp is Reconcile, which gets all that a peer's feed has missed.
func (b *Backend) CatchUp(ctx context.Context, ask peer.Ask) error { return b.Reconcile(ctx, ask) }

// Reconcile reads the removal markers and events that a peer has gained, from whatever
// source, since the last round. The cursor also passes the events that this node refuses.
func (b *Backend) Reconcile(ctx context.Context, ask peer.Ask) error {
	round, err := b.antiEntropy.BeginRound(ctx, ask, b.overflow.updateGeneration(b.Store.Stats()), b.Store.MergeRemovalMarkers)
	if err != nil {
		return err
	}
	for round.Cursor.EventSeq < round.Head.EventSeq {
		ids, err := b.listNewIDs(ctx, ask, round)
		if err != nil {
			return err
		}
		for reply, err := range b.antiEntropy.FetchMissing(ctx, ask, ids) {
			if err == nil {
				err = b.ingest(reply.Events)
			}
			if err != nil {
				return err
			}
		}
	}
	round.Commit()
	return nil
}

// listNewIDs advances the round's cursor: by one page or, in a first round, by a NIP-77 comparison of all events.
func (b *Backend) listNewIDs(ctx context.Context, ask peer.Ask, round *peer.Round) ([]nostr.ID, error) {
	if !round.IsFirst {
		reply, err := round.RequestChanges(ctx, peer.EventChanges)
		if err != nil {
			return nil, err
		}
		return reply.IDs, nil
	}
	if err := b.compareSlot.Reserve(ctx, 1); err != nil {
		return nil, err
	}
	defer b.compareSlot.Release(1)
	round.Cursor.EventSeq = round.Head.EventSeq
	messageCount := int64(0)
	_, missing, err := b.listAllEvents().Reconcile(ctx, peer.MaxFrameBytes, math.MaxInt, func(ctx context.Context, payload []byte) ([]byte, error) {
		reply, err := peer.Request(ctx, ask, &peer.Message{Type: peer.Sync, Count: messageCount, Payload: payload})
		if messageCount++; err != nil {
			return nil, err
		}
		return reply.Payload, nil
	})
	return missing, err
}

func (b *Backend) listAllEvents() *negentropy.Set {
	return negentropy.CollectSet(b.Store.Each(new(nostr.All()), nil), b.Store.Stats().Events)
}

// AnswerMessage implements peer.Handler.
func (b *Backend) AnswerMessage(request *peer.Message) (*peer.Message, error) {
	if request.Type != peer.Sync {
		return b.antiEntropy.Answer(request, b.Store.RemovalMarkers())
	}
	payload, err := b.getSnapshot(request.Count == 0).Respond(request.Payload, peer.MaxFrameBytes)
	return &peer.Message{Type: peer.Sync, Payload: payload}, err
}

// snapshot is the set that peers reconcile against, kept between their messages.
type snapshot struct {
	mu     sync.Mutex
	set    *negentropy.Set
	expiry *time.Timer
}

// getSnapshot must refresh at the start of an exchange, which would otherwise miss recent events.
func (b *Backend) getSnapshot(refresh bool) *negentropy.Set {
	s := &b.snapshot
	s.mu.Lock()
	defer s.mu.Unlock()
	if refresh || s.set == nil {
		s.set = b.listAllEvents()
	}
	if s.expiry != nil {
		s.expiry.Stop()
	}
	s.expiry = time.AfterFunc(snapshotTimeout, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.set = nil
	})
	return s.set
}

// overflow counts the peers' events that did not fit in the store.
type overflow struct {
	mu                          sync.Mutex
	refusedBytes, freeAtRefusal int64
	generation                  int
}

func (o *overflow) record(cost int64, stats cache.Stats) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.refusedBytes, o.freeAtRefusal = o.refusedBytes+cost, stats.Budget-stats.Bytes
}

// updateGeneration invalidates the anti-entropy cursors if refused events are worth fetching again.
func (o *overflow) updateGeneration(stats cache.Stats) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.refusedBytes > 0 && stats.Budget-stats.Bytes >= min(o.refusedBytes, max(o.freeAtRefusal, 0)+stats.Budget/refetchDivisor) {
		o.refusedBytes = 0
		o.generation++
	}
	return o.generation
}
