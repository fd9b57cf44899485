package archiveclient

import (
	"context"
	"slices"
	"sync"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	maxFeedItems = 8192
	maxFeedBytes = 8 << 20
	maxFeedBatch = 1024
)

// FeedListener receives an archive's feed. One goroutine makes the calls, in order.
// While one blocks, the feed queues up to a bound, and then the archive has to wait.
type FeedListener interface {
	// FeedUp says that every new event is carried from now on. With resumed, nothing was
	// missed since the last FeedDown: the events in between have gone to FeedEvents.
	FeedUp(resumed bool)
	// FeedEvents passes on what has queued. The listener may keep the slice.
	FeedEvents([]*nostr.Event)
	// FeedDown follows FeedUp when the feed breaks, or has had to skip an event.
	FeedDown()
}

type feedItemKind uint8

const (
	feedEvent feedItemKind = iota
	feedUp
	feedResumed
	feedDown
	feedReady
)

type feedItem struct {
	kind  feedItemKind
	event *nostr.Event
}

// feedQueue connects the feed's reader to its listener. It drops nothing.
type feedQueue struct {
	budget *budget.Budget
	filled wait.Signal

	mu    sync.Mutex
	items budget.Queue[feedItem]
}

func newFeedQueue(parent *budget.Budget, maxBytes int64) *feedQueue {
	q := &feedQueue{budget: budget.New(parent, maxBytes), filled: wait.NewSignal()}
	q.items.Init(q.budget, getFeedItemSize)
	return q
}

// getFeedItemSize has a minimum, which bounds a queue of maxFeedBytes to maxFeedItems.
func getFeedItemSize(item feedItem) int64 {
	if item.event == nil {
		return maxFeedBytes / maxFeedItems
	}
	return max(int64(len(item.event.JSON)), maxFeedBytes/maxFeedItems)
}

// push queues an item, and then waits while the queue is full and ctx lasts.
func (q *feedQueue) push(ctx context.Context, item feedItem) {
	q.mu.Lock()
	q.items.ForcePush(item)
	q.mu.Unlock()
	q.filled.Raise()
	waitForCapacity(ctx, q.budget)
}

// endsWithUp reports whether the newest undelivered item is feedUp.
func (q *feedQueue) endsWithUp() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.items.Len() > 0 && q.items.Items()[q.items.Len()-1].kind == feedUp
}

func (q *feedQueue) takeAll() []feedItem {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.items.TakeAll()
}

// deliver empties the queue into the listener until ctx ends.
func (f *feed) deliver(ctx context.Context, listener FeedListener) {
	markReady := sync.OnceFunc(func() { close(f.ready) })
	defer markReady()
	up := false
	for f.queue.filled.Await(ctx) {
		items := f.queue.takeAll()
		batch := make([]*nostr.Event, 0, len(items))
		for i := 0; i < len(items) && ctx.Err() == nil; i++ {
			switch kind := items[i].kind; kind {
			case feedEvent:
				batch = append(batch, items[i].event)
				if len(batch) == maxFeedBatch || i+1 == len(items) || items[i+1].kind != feedEvent {
					listener.FeedEvents(slices.Clip(batch))
					batch = batch[len(batch):]
				}
			case feedUp, feedResumed:
				up = true
				listener.FeedUp(kind == feedResumed)
			case feedDown:
				up = false
				listener.FeedDown()
			case feedReady:
				markReady()
			}
		}
	}
	if up {
		listener.FeedDown()
	}
}
