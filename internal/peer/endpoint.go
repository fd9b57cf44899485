package peer

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/perch/perch/internal/refusal"
)

// Cluster carries a node's messages to its peers.
type Cluster interface {
	// Share must not block.
	Share(payload []byte, learnt time.Time)
	// AwaitApplied waits until the connected, caught-up peers have applied all that was shared, or ctx ends.
	AwaitApplied(ctx context.Context)
}

// Sender shares messages with the cluster. Until SetCluster it drops them.
type Sender struct{ cluster atomic.Pointer[Cluster] }

// SetCluster connects the sender.
func (s *Sender) SetCluster(cluster Cluster) { s.cluster.Store(&cluster) }

// Share sends what the node learnt first-hand at that real time to the peers in group.
func (s *Sender) Share(group string, m *Message, learnt time.Time) {
	if cluster := s.cluster.Load(); cluster != nil {
		m.Group = group
		(*cluster).Share(m.Encode(), learnt)
	}
}

// AwaitApplied is Cluster.AwaitApplied.
func (s *Sender) AwaitApplied(ctx context.Context) {
	if cluster := s.cluster.Load(); cluster != nil {
		(*cluster).AwaitApplied(ctx)
	}
}

// Ask sends an encoded request to one peer, and returns its encoded reply.
type Ask = func(ctx context.Context, request []byte) ([]byte, error)

// Request sends m by ask.
func Request(ctx context.Context, ask Ask, m *Message) (*Message, error) {
	reply, err := ask(ctx, m.Encode())
	if err != nil {
		return nil, err
	}
	return Decode(reply)
}

// Handler is a backend's side of gossip.Replica, with messages decoded.
type Handler interface {
	Group() string
	ReceiveMessage(m *Message, learnt time.Time) error
	AnswerMessage(request *Message) (*Message, error)
	CatchUp(ctx context.Context, ask Ask) error
	Reconcile(ctx context.Context, ask Ask) error
}

// Replica implements gossip.Replica with a Handler.
type Replica struct {
	Handler
	Log      *slog.Logger
	Refusals *refusal.Recorder
}

// Receive applies what a peer learnt at that time. An error means that it should be offered again.
func (r Replica) Receive(_ context.Context, payload []byte, learnt time.Time) error {
	m, err := Decode(payload)
	if err != nil { // offering it again would not help
		r.Refusals.Record(refusal.MalformedPeerMessage)
		r.Log.Warn("a peer's message was dropped", "error", err)
		return nil
	}
	return r.ReceiveMessage(m, learnt)
}

// Answer answers a peer that is catching up or reconciling.
func (r Replica) Answer(_ context.Context, request []byte) ([]byte, error) {
	m, err := Decode(request)
	if err == nil {
		m, err = r.AnswerMessage(m)
	}
	if err != nil {
		return nil, err
	}
	return m.Encode(), nil
}
