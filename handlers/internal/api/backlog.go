package api

import (
	"slices"
	"time"

	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

const (
	// maxHistoryBytes is how much of what was written is retained for replay: as much
	// as a socket's send buffer can hold without the client receiving any of it.
	maxHistoryBytes = 4 << 20
	// maxSpareFrames saves an allocation for each live event.
	maxSpareFrames = 8
)

// A frame is one SSE message without its id. It points at its event, so that a
// queue costs a few words per message however many queues hold the event.
type frame struct {
	// text is the whole message, or, with an event, what precedes the event's JSON.
	text     string
	event    *nostr.Event
	storedAt *time.Time // when it was queued, if it is part of a stored answer, whose sender waits for the reader
}

func (f frame) getSize() int64 {
	if f.event == nil {
		return int64(len(f.text))
	}
	return int64(len(f.text) + len(f.event.JSON))
}

func (f frame) getLiveSize() int64 {
	if f.storedAt != nil {
		return 0
	}
	return f.getSize()
}

// A backlog numbers frames from 1, and holds those not yet sent together with
// the most recently sent. It is not safe for concurrent use.
type backlog struct {
	unsent, history budget.Queue[frame] // a frame's number is its position in both
	cursor          uint64              // the last number that the current reader took

	// An unsent frame is charged to storedBudget or to liveBudget.
	storedBudget, liveBudget, historyBudget budget.Budget

	// takenAt is when the reader last took frames, or found none and was then given some.
	takenAt time.Time
}

func (b *backlog) init(class *budget.Budget) {
	netconn.InitOutputBudget(&b.storedBudget, class, storedWindowBytes)
	netconn.InitOutputBudget(&b.liveBudget, class, 0)
	netconn.InitOutputBudget(&b.historyBudget, class, maxHistoryBytes)
	b.unsent.Init(&b.liveBudget, frame.getLiveSize)
	b.history.Init(&b.historyBudget, frame.getSize)
	b.unsent.MaxSpare = maxSpareFrames
}

// clear discards all frames, and releases their budgets.
func (b *backlog) clear() {
	b.unsent.Clear()
	b.history.Clear()
	b.storedBudget.Release(b.storedBudget.Used())
	b.takenAt = time.Time{}
}

// push queues a frame, unless it is live and the unsent live frames would exceed maxLiveBytes.
func (b *backlog) push(f frame, maxLiveBytes int64) bool {
	if b.takenAt.IsZero() {
		b.takenAt = time.Now()
	}
	if f.storedAt == nil {
		b.liveBudget.SetLimit(maxLiveBytes)
		return b.unsent.TryPush(f)
	}
	b.storedBudget.ForceReserve(f.getSize())
	b.unsent.ForcePush(f)
	return true
}

// isWindowFull reports whether the next part of a stored answer should wait.
func (b *backlog) isWindowFull() bool { return b.storedBudget.Used() > b.storedBudget.Limit() }

// getWaitStart returns when the oldest stored part was queued, or else since
// when the reader has been writing. It is zero if the reader is idle.
func (b *backlog) getWaitStart() time.Time {
	if b.storedBudget.Used() > 0 {
		unsent := b.unsent.Items()
		oldest := unsent[slices.IndexFunc(unsent, func(f frame) bool { return f.storedAt != nil })]
		if oldest.storedAt.Before(b.takenAt) {
			return *oldest.storedAt
		}
	}
	return b.takenAt
}

// isDrained reports whether the current reader has taken every frame.
func (b *backlog) isDrained() bool { return b.cursor == b.unsent.LastPushed() }

// take appends the reader's next frames to dst, about maxBytes of them, and
// returns the new cursor.
func (b *backlog) take(dst []frame, maxBytes int64) (frames []frame, last uint64) {
	if b.takenAt = (time.Time{}); !b.isDrained() {
		b.takenAt = time.Now()
	}
	for ; maxBytes > 0 && !b.isDrained(); b.cursor++ {
		if b.cursor == b.history.LastPushed() {
			f := b.unsent.Items()[0]
			b.unsent.RemoveThrough(b.cursor + 1)
			b.storedBudget.Release(f.getSize() - f.getLiveSize())
			b.history.PushEvicting(f)
		}
		next, _ := b.history.ItemsAfter(b.cursor)
		dst, maxBytes = append(dst, next[0]), maxBytes-next[0].getSize()
	}
	return dst, b.cursor
}

// rewind makes the frame after number seen the next one taken, if it is still retained.
func (b *backlog) rewind(seen uint64) bool {
	_, ok := b.history.ItemsAfter(seen)
	if ok {
		b.cursor = seen
	}
	return ok
}

// trimHistory drops the history up to and including that number.
func (b *backlog) trimHistory(through uint64) { b.history.RemoveThrough(min(through, b.cursor)) }
