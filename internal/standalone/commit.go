package standalone

import (
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// maxCommitSize is the most events that share one fsync.
const maxCommitSize = 1024

// Publish delivers ephemeral events at once, and queues the others for a group commit.
func (b *Backend) Publish(writes []backend.Write) {
	var ephemeral []*nostr.Event
	for _, write := range writes {
		if !write.Event.Kind.Ephemeral() {
			b.writes <- write
			continue
		}
		b.Hub.Publish(write.Event)
		ephemeral = append(ephemeral, write.Event)
		write.Answer(nostr.Verdict{Accepted: true})
		write.Release()
	}
	b.share(ephemeral)
}

func (b *Backend) runCommits() {
	for writes := range wait.Batches(b.Workers.Context, b.writes, maxCommitSize) {
		events := make([]*nostr.Event, len(writes))
		for i := range writes {
			events[i] = writes[i].Event
		}
		outcomes, stored, err := b.commit(events)
		b.share(stored)
		for i, write := range writes {
			if err != nil {
				write.Answer(b.Refusals.Refuse(refusal.Disk, nostr.PrefixError, "the event could not be written to disk").Verdict())
			} else {
				write.Answer(b.getVerdict(outcomes[i]))
			}
			write.Release()
		}
	}
}

// commit stores events with one fsync, and only then publishes those that are new, which it returns.
func (b *Backend) commit(events []*nostr.Event) (outcomes []cache.Outcome, stored []*nostr.Event, err error) {
	b.commitMu.Lock()
	defer b.commitMu.Unlock()
	if outcomes, err = b.Store.Commit(events); err != nil {
		b.Log.Error("events could not be stored", "events", len(events), "error", err)
		return nil, nil, err
	}
	for i, e := range events {
		if outcomes[i] == cache.Stored {
			b.Hub.Publish(e)
			stored = append(stored, e)
		}
	}
	b.publishedSeq.Store(b.Store.LastSeq())
	for _, feed := range b.Hub.ListFeeds() {
		feed.SendPosition(b.getCursor())
	}
	return outcomes, stored, nil
}

func (b *Backend) getCursor() string {
	return backend.FormatCursor(b.Store.ID(), b.publishedSeq.Load())
}

func (b *Backend) share(events []*nostr.Event) {
	for _, batch := range peer.Batches(events) {
		b.Peers.Share(group, &peer.Message{Type: peer.Learnt, Events: batch}, time.Now())
	}
}

func (b *Backend) getVerdict(outcome cache.Outcome) nostr.Verdict {
	switch outcome {
	case cache.Duplicate:
		return nostr.Verdict{Accepted: true, Message: "duplicate: already have this event"}
	case cache.Superseded:
		return b.Refusals.Refuse(refusal.Superseded, nostr.PrefixDuplicate, "a newer version of this event is stored").Verdict()
	case cache.Deleted:
		return b.Refusals.Refuse(refusal.Deleted, nostr.PrefixBlocked, "its author has deleted this event").Verdict()
	case cache.Expired:
		return b.Refusals.Refuse(refusal.Expired, nostr.PrefixInvalid, "the event has expired").Verdict()
	case cache.Full:
		return b.Refusals.Refuse(refusal.Full, nostr.PrefixError, "this relay's store is full (cache-size)").Verdict()
	default:
		return nostr.Verdict{Accepted: true}
	}
}
