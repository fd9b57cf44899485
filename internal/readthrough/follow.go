package readthrough

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// maxReplayLogBytes bounds a replayLog, as does a sixteenth of the cache size.
	maxReplayLogBytes = 8 << 20
	// feedPollInterval is how often a follower that waits to resume checks the feeds.
	feedPollInterval = 50 * time.Millisecond
)

// Follow serves a lower tier. During a break, a follower that has a cursor waits up to
// ArchiveTimeout: repeated refusals would make it conclude that this node has no feed.
func (c *client) Follow(sub *live.Subscription, cursor string) error {
	b, up := c.backend, c.backend.upstream.Load()
	if cursor == "" || up.isKeyed || up.holdsForAll((*archive).FeedUp) || slices.ContainsFunc(up.preferred, (*archive).isFeedless) {
		return b.startFeed(sub, cursor)
	}
	b.Workers.Go(func() {
		ctx, cancel := context.WithTimeout(sub.Context(), up.settings.ArchiveTimeout)
		defer cancel()
		for !up.holdsForAll((*archive).FeedUp) && wait.For(ctx, feedPollInterval) {
			continue
		}
		if err := b.startFeed(sub, cursor); err != nil {
			sub.CloseWith(nostr.AsRefusal(err))
		}
	})
	return nil
}

// startFeed replays the announcements after cursor, if there has been no gap since.
func (b *Backend) startFeed(sub *live.Subscription, cursor string) error {
	b.Hub.AddFeed(sub) // first, so that any later break or gap closes it
	up := b.upstream.Load()
	if !up.holdsForAll((*archive).FeedUp) || up.isKeyed {
		return b.Refusals.Refuse(refusal.NoFeed, nostr.PrefixError, "this node has no feed to pass on")
	}
	b.replayLog.budget.SetLimit(min(up.settings.CacheSize/16, maxReplayLogBytes))
	sub.DiscardQueued()
	position := b.replayLog.getCursor(b.NodeID)
	events, isResumed := b.replayLog.listAfter(b.NodeID, cursor)
	answer := live.Answer{Events: slices.DeleteFunc(events, func(e *nostr.Event) bool { return e.Kind.Ephemeral() || b.Store.IsObsolete(e) })}
	if isResumed {
		answer.Hints = nostr.Resumed
	}
	sub.Finish(answer)
	sub.SendPosition(position)
	return nil
}

func (b *Backend) sendFeedPositions() {
	for _, feed := range b.Hub.ListFeeds() {
		feed.SendPosition(b.replayLog.getCursor(b.NodeID))
	}
}

func (b *Backend) closeFeeds(reason string) {
	for _, feed := range b.Hub.ListFeeds() {
		feed.CloseWith(nostr.Refusal{Prefix: nostr.PrefixError, Detail: reason})
	}
}

// invalidateCursors closes the feeds after a gap, and prevents them from resuming across it.
func (b *Backend) invalidateCursors() {
	b.replayLog.mu.Lock() // so that no open feed gets a cursor of the new generation
	defer b.replayLog.mu.Unlock()
	b.replayLog.generation++
	b.closeFeeds("this node's own feed lost events")
}

// replayLog numbers an edge's announcements and retains the latest, so that a
// lower tier can resume its feed. It retains nothing until its budget has a limit.
type replayLog struct {
	budget budget.Budget

	mu           sync.Mutex
	generation   int64 // part of each cursor
	events       budget.Queue[*nostr.Event]
	publishedSeq uint64 // every event up to this position has been passed to the hub
	batchCount   int    // batches between beginBatch and endBatch
}

func (l *replayLog) init(parent *budget.Budget) {
	l.budget.Init(parent, 0, 0)
	l.events.Init(&l.budget, (*nostr.Event).Size)
}

// beginBatch appends events, which the caller then publishes before it calls endBatch.
func (l *replayLog) beginBatch(events []*nostr.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.batchCount++
	for i := 0; i < len(events) && l.budget.Limit() > 0; i++ {
		l.events.PushEvicting(events[i])
	}
}

func (l *replayLog) endBatch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.batchCount--; l.batchCount == 0 {
		l.publishedSeq = l.events.LastPushed()
	}
}

func (l *replayLog) getEpoch(nodeID string) string {
	return nodeID + "." + strconv.FormatInt(l.generation, 10)
}

func (l *replayLog) getCursor(nodeID string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return backend.FormatCursor(l.getEpoch(nodeID), l.publishedSeq)
}

// listAfter returns the events after cursor. ok is false if there has been a gap, or some are no longer retained.
func (l *replayLog) listAfter(nodeID, cursor string) (events []*nostr.Event, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if seq, isCurrent := backend.ParseCursor(cursor, l.getEpoch(nodeID)); isCurrent {
		events, ok = l.events.ItemsAfter(seq)
	}
	return slices.Clone(events), ok
}
