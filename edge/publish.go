package edge

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	// maxPendingWrites is how many writes one client may have unanswered before the node stops reading from it.
	maxPendingWrites = 512
	// maxVerifyBatch bounds a batch of signatures. A larger one saves little more, and delays queries.
	maxVerifyBatch = 128
	// The writes in progress may take a sixteenth of the cache size, within these bounds.
	minPipelineBytes, maxPipelineBytes = 8 << 20, 32 << 20
	// minWriteBytes is the memory that a write takes, however small its event.
	minWriteBytes = 4 << 10
)

// writePipeline holds writes from their admission until the backend releases them.
type writePipeline struct {
	budget     *budget.Budget
	unverified chan backend.Write // never full, since the budget bounds the writes
	isClosing  atomic.Bool
}

func newWritePipeline(parent *budget.Budget, cacheSize int64) *writePipeline {
	limit := min(max(cacheSize/16, minPipelineBytes), maxPipelineBytes)
	return &writePipeline{budget: budget.New(parent, limit), unverified: make(chan backend.Write, limit/minWriteBytes)}
}

// close waits until the writes in progress are released, and admits no more.
func (p *writePipeline) close() {
	p.isClosing.Store(true)
	_ = p.budget.Reserve(context.Background(), p.budget.Limit()) // fails only if its context ends
}

// Publish checks an event and stores it, or passes it to the archives. It
// blocks only to slow a client down. done is called once, from any goroutine,
// and must not block. Accepted means stored: by an archive, or after fsync here.
func (s *Session) Publish(e *nostr.Event, done func(nostr.Verdict)) {
	n := s.node
	bytes := min(int64(max(len(e.JSON), minWriteBytes)), n.writes.budget.Limit())
	if err := s.admitWrite(e, bytes); err != nil {
		done(nostr.AsRefusal(err).Verdict())
		return
	}
	s.addPendingWrites(1)
	n.writes.unverified <- backend.Write{
		Event: e, Client: s.client,
		Answer: func(verdict nostr.Verdict) {
			if done(verdict); verdict.Accepted {
				n.metrics.acceptedWrites.Inc()
			}
			s.addPendingWrites(-1)
		},
		Release: func() { n.writes.budget.Release(bytes) },
	}
}

// admitWrite applies what can be decided before the signature is checked, and reserves bytes in the pipeline.
func (s *Session) admitWrite(e *nostr.Event, bytes int64) error {
	env, pipeline := s.node.env, s.node.writes
	if err := s.caller.Quota.ChargeWrite(); err != nil {
		return err
	}
	if err := env.Settings.Load().Rules.CheckEvent(e); err != nil {
		return err
	}
	if err := s.client.CheckWrite(e); err != nil {
		return err
	}
	s.waitForWrites(maxPendingWrites - 1)
	switch {
	case pipeline.isClosing.Load():
		return backend.ErrShuttingDown
	case !env.Memory.IsFull():
		if pipeline.budget.Reserve(env.Workers.Context, bytes) != nil {
			return backend.ErrShuttingDown
		}
	case !pipeline.budget.TryReserve(bytes): // waiting would take memory that is not there
		return env.Memory.Refuse()
	}
	return nil
}

// startVerifiers starts the goroutines that check signatures in batches and pass valid writes to the backend.
func (n *Node) startVerifiers() {
	for range runtime.GOMAXPROCS(0) {
		n.env.Workers.Go(func() {
			for writes := range wait.Batches(n.env.Workers.Context, n.writes.unverified, maxVerifyBatch) {
				n.backend.Publish(n.verifyWrites(writes))
			}
		})
	}
}

// verifyWrites refuses the writes with an invalid signature, and returns the others in the same array.
func (n *Node) verifyWrites(writes []backend.Write) []backend.Write {
	events, valid := make([]*nostr.Event, len(writes)), writes[:0]
	for i := range writes {
		events[i] = writes[i].Event
	}
	for i, isValid := range n.env.Verifier.Batch(events) {
		if write := writes[i]; isValid {
			valid = append(valid, write)
		} else {
			write.Answer(n.env.Refusals.Refuse(refusal.BadSignature, nostr.PrefixInvalid, "sig: is not the author's signature").Verdict())
			write.Release()
		}
	}
	return valid
}

// waitForWrites waits until at most maxPending of the client's writes are unanswered.
func (s *Session) waitForWrites(maxPending int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.pendingWrites > maxPending && !s.isClosed {
		s.writesChanged.Wait()
	}
}

func (s *Session) addPendingWrites(delta int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pendingWrites += delta; s.pendingWrites == 0 || s.pendingWrites == maxPendingWrites/2 {
		s.writesChanged.Broadcast()
	}
}
