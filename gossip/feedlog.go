package gossip

import (
	"encoding/json"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
)

const (
	// entryOverhead is an entry's slot in the queue, with the array's spare capacity.
	entryOverhead = 48
	maxBatch      = 256
	// maxBackdating is how long before the log's creation an entry may be dated.
	maxBackdating = time.Hour
)

// generation identifies one log: it ends when the node stops or changes its group.
// Entries are numbered from 1 in each.
type generation struct {
	epoch uint64 // random, never 0
	group string
}

// position is a subscriber's progress in a source's log.
type position struct {
	Epoch    uint64
	Seq      uint64 // the last entry applied or skipped
	ResyncID uint64 // from the source, the pending one or 0; from the subscriber, the last completed
}

// subscriber is what a source stores for a peer.
type subscriber struct {
	// acked.ResyncID, unless 0, means that a catch-up is required. Each gap gets
	// a new random ID, so a catch-up that began before a gap does not clear it.
	acked position
	acks  ackTracker
}

// logReader is one open feed.
type logReader struct {
	*subscriber
	seq     uint64      // the last entry read; guarded by the log's lock
	changed wait.Signal // an entry was added, or the feed has ended
}

// feedLog holds what this node shared, encoded once for all peers, and guards each
// peer's position. Readers never hold its lock while they write.
type feedLog struct {
	config *Config
	origin time.Time
	memory budget.Budget

	mu         sync.Mutex
	generation generation
	entries    budget.Queue[[]byte] // a position is a sequence number; nil is an entry too large to share
	readers    map[*subscriber]*logReader
	progressed sync.Cond // an entry was acknowledged, or a feed has ended
}

func newFeedLog(cfg *Config) *feedLog {
	l := &feedLog{config: cfg, origin: time.Now().Add(-maxBackdating), readers: map[*subscriber]*logReader{}}
	l.progressed.L = &l.mu
	// All of LogBytes is guaranteed: if clients could shrink the log, they could force every peer to catch up.
	l.memory.Init(cfg.Memory, int64(cfg.LogBytes), int64(cfg.LogBytes))
	return l
}

// newRandomID never returns 0.
func newRandomID() uint64 { return rand.Uint64() | 1 }

func (l *feedLog) readClock() time.Duration { return time.Since(l.origin) }

// lock starts a new generation if the group has changed, so that nothing is ever
// written or read under a group other than the current one.
func (l *feedLog) lock() {
	l.mu.Lock()
	group := l.config.Replica.Group()
	if group == l.generation.group && l.generation.epoch != 0 {
		return
	}
	l.generation = generation{epoch: newRandomID(), group: group}
	l.entries.Clear()
	l.entries.Init(&l.memory, func(entry []byte) int64 { return int64(cap(entry) + entryOverhead) })
	for _, r := range l.readers {
		l.endFeed(r)
	}
}

func (l *feedLog) getGeneration() generation {
	l.lock()
	defer l.mu.Unlock()
	return l.generation
}

// add takes the result of encodeBody, or nil to leave a gap.
func (l *feedLog) add(body []byte, learnedAt time.Time) {
	l.lock()
	defer l.mu.Unlock()
	if body != nil {
		body = (&frame{kind: kindEntry, seq: l.entries.LastPushed() + 1, clock: max(0, learnedAt.Sub(l.origin))}).appendTrailer(body)
	}
	l.entries.PushEvicting(body)
	for _, r := range l.readers {
		r.changed.Raise()
	}
}

// clear returns the log's memory to the node's budget.
func (l *feedLog) clear() {
	l.lock()
	defer l.mu.Unlock()
	l.entries.Clear()
}

// openReader starts a feed for s, replacing any other, and returns its first frame. It follows
// a call to acknowledge. The reader is nil if expected is not the current generation.
func (l *feedLog) openReader(s *subscriber, expected generation, isWiped bool) (reader *logReader, first []byte) {
	l.lock()
	defer l.mu.Unlock()
	if expected != l.generation {
		return nil, nil
	}
	l.endFeed(l.readers[s])
	if isWiped || s.acked.Seq < l.entries.LastRemoved() {
		s.acked.ResyncID = newRandomID()
	}
	reader = &logReader{subscriber: s, seq: max(s.acked.Seq, l.entries.LastRemoved()), changed: wait.NewSignal()}
	l.readers[s] = reader
	return reader, l.encodeResume(reader)
}

func (l *feedLog) encodeResume(r *logReader) []byte {
	data, _ := json.Marshal(position{Epoch: r.acked.Epoch, Seq: r.seq, ResyncID: r.acked.ResyncID}) // integers always encode
	return (&frame{kind: kindResume, clock: l.readClock(), data: data}).appendTo(nil)
}

// read appends the next frames to dst, unless the feed has ended.
func (l *feedLog) read(dst [][]byte, r *logReader) (frames net.Buffers, isOpen bool) {
	l.lock()
	defer l.mu.Unlock()
	if !l.isOpen(r) {
		return nil, false
	}
	skipTo := func(seq uint64) []byte {
		r.seq, r.acked.ResyncID = seq, newRandomID()
		return l.encodeResume(r)
	}
	if r.seq < l.entries.LastRemoved() {
		dst = append(dst, skipTo(l.entries.LastRemoved()))
	}
	unread, _ := l.entries.ItemsAfter(r.seq)
	// A batch is small, since a stalled reader references it after the log has evicted it.
	for size := 0; len(unread) > 0 && len(dst) < maxBatch && size < writeSize; unread = unread[1:] {
		entry := unread[0]
		if r.seq++; entry == nil {
			entry = skipTo(r.seq)
		}
		dst = append(dst, entry)
		size += len(entry)
	}
	return dst, true
}

func (l *feedLog) isOpen(r *logReader) bool { return l.readers[r.subscriber] == r }

// endFeed does nothing if r is nil or has ended.
func (l *feedLog) endFeed(r *logReader) {
	if r != nil && l.isOpen(r) {
		delete(l.readers, r.subscriber)
		r.changed.Raise()
		l.progressed.Broadcast()
	}
}

func (l *feedLog) closeReader(r *logReader) {
	l.lock()
	defer l.mu.Unlock()
	l.endFeed(r)
}

// acknowledge records the position of s, which is zero if that node has just started.
func (l *feedLog) acknowledge(s *subscriber, reached position) {
	l.lock()
	defer l.mu.Unlock()
	if s.acked.Epoch != l.generation.epoch {
		*s = subscriber{acked: position{Epoch: l.generation.epoch, ResyncID: newRandomID()}}
	}
	if reached.Epoch != s.acked.Epoch || reached.Seq > l.entries.LastPushed() {
		return
	}
	s.acked.Seq = max(s.acked.Seq, reached.Seq)
	s.acks.recordAck(s.acked.Seq, &l.config.Timing)
	l.progressed.Broadcast()
	if reached.ResyncID == s.acked.ResyncID {
		s.acked.ResyncID = 0
	}
}

// disconnect ends the feed of s, which catches up if it subscribes again.
func (l *feedLog) disconnect(s *subscriber) {
	l.lock()
	defer l.mu.Unlock()
	s.acked.ResyncID = newRandomID()
	l.endFeed(l.readers[s])
}

// getStatus returns the state of the feed to s. lag counts its unacknowledged entries.
func (l *feedLog) getStatus(s *subscriber) (isOpen, needsResync bool, lag uint64) {
	l.lock()
	defer l.mu.Unlock()
	if s.acked.Epoch != l.generation.epoch {
		return false, false, l.entries.LastPushed()
	}
	return l.readers[s] != nil, s.acked.ResyncID != 0, l.entries.LastPushed() - s.acked.Seq
}
