package readthrough

import (
	"context"
	"math"
	"time"

	"github.com/perch/perch/internal/peer"
)

// maxHotEvents bounds the events with which a new edge warms itself, as does half of its cache size.
const maxHotEvents = 200_000

// Group names the edges with the same archives, key and private kinds.
func (b *Backend) Group() string { return b.upstream.Load().settings.CacheIdentity }

// ReceiveMessage applies a peer's page, events or purge.
func (b *Backend) ReceiveMessage(m *peer.Message, learnt time.Time) error {
	switch up := b.upstream.Load(); {
	case m.Group != up.settings.CacheIdentity: // one side has just reloaded its archives
	case m.Type == peer.Purge:
		b.applyPurges(m.Entries)
	default:
		up.receive(m, learnt)
	}
	return nil
}

// Reconcile applies the purges that a peer has gained since the last round.
func (b *Backend) Reconcile(ctx context.Context, ask peer.Ask) error {
	round, err := b.antiEntropy.BeginRound(ctx, ask, 0, b.applyPurges)
	if err == nil {
		round.Commit()
	}
	return err
}

// CatchUp reconciles with a peer, and then copies its hot set.
func (b *Backend) CatchUp(ctx context.Context, ask peer.Ask) error {
	up := b.upstream.Load()
	err := b.Reconcile(ctx, ask)
	freeBytes := up.settings.CacheSize/2 - b.GetUsedBytes()
	if err != nil || freeBytes <= 0 {
		return err
	}
	// The peer applies this node's purges first, so that its hot set holds only the matches that it has fetched again since.
	if purges, _ := b.purges.load(b.Store).ListChanges(0, math.MaxInt64); len(purges) > 0 {
		if _, err := peer.Request(ctx, ask, &peer.Message{Type: peer.Purge, Entries: purges}); err != nil {
			return err
		}
	}
	hot, err := peer.Request(ctx, ask, &peer.Message{Type: peer.Hot, Count: freeBytes})
	if err != nil {
		return err
	}
	for reply, err := range b.antiEntropy.FetchMissing(ctx, ask, hot.IDs) {
		if err != nil {
			return err
		}
		up.storeHotSet(reply.Events, reply.Marks)
	}
	return nil
}

// AnswerMessage implements peer.Handler.
func (b *Backend) AnswerMessage(request *peer.Message) (*peer.Message, error) {
	reply := &peer.Message{Type: request.Type}
	switch request.Type {
	case peer.Purge:
		b.applyPurges(request.Entries)
	case peer.Hot:
		hottest := b.Store.ListHottest(request.Count)
		for _, entry := range hottest[:min(len(hottest), maxHotEvents)] {
			reply.IDs = append(reply.IDs, entry.Event.ID)
		}
	default:
		return b.antiEntropy.Answer(request, b.purges.load(b.Store))
	}
	return reply, nil
}
