package edge

import (
	"context"
	"errors"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/quota"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// What a request counts for against the rate limit, besides its filters.
const (
	scanCost   = 10 // COUNT and NEG-OPEN, which may scan the whole store
	followCost = 200
)

// The parts of an answer.
type (
	// Answer is a whole stored answer, newest first.
	Answer = live.Answer
	// End describes a stored answer.
	End = live.End
	// CacheStatus says what the cache did for an answer.
	CacheStatus = live.CacheStatus
)

// The values of CacheStatus.
const (
	Hit    = live.Hit
	Miss   = live.Miss
	Bypass = live.Bypass
	Stale  = live.Stale
)

// admitRead applies the limits and the backend's access rules to a read, after
// waiting for the client's earlier writes, which the read must see.
func (s *Session) admitRead(filters []nostr.Filter, extraCost int) error {
	env := s.node.env
	if err := s.node.Limits().Parsing().Check(filters); err != nil {
		return env.Refusals.Refuse(refusal.Malformed, nostr.PrefixInvalid, "%v", err)
	}
	if err := s.Charge(quota.EstimateRequests(filters) + extraCost); err != nil {
		return err
	}
	s.waitForWrites(0)
	if env.Memory.IsFull() {
		return env.Memory.Refuse()
	}
	return s.client.CheckRead(filters)
}

// applyLimits gives each filter the limit that it will be answered with.
func applyLimits(filters []nostr.Filter, limits *Limits) []nostr.Filter {
	for i := range filters {
		f := &filters[i]
		if f.Limit == nostr.NoLimit {
			f.Limit = max(limits.DefaultLimit, len(f.IDs)) // a client that lists ids expects them all
		}
		f.Limit = min(f.Limit, limits.MaxLimit)
	}
	return filters
}

// lookup appends to dst what the store has for the request. If that is complete, it is a hit.
func lookup(ctx context.Context, client backend.Client, dst []*nostr.Event, request backend.Request) Answer {
	answer := Answer{Events: dst, End: End{Hints: nostr.Finish, Private: client.IsPrivate()}}
	for i := range request.Filters {
		hints := nostr.Incomplete
		if i == 0 || !errors.Is(ctx.Err(), context.Canceled) {
			answer.Events, hints = client.Lookup(answer.Events, request, i)
		}
		answer.Hints = answer.Hints.Join(hints)
	}
	if len(request.Filters) > 1 {
		answer.Events = nostr.Union(answer.Events)
	}
	if !answer.Complete() {
		answer.Cache = Miss
	}
	return answer
}

// Query returns the stored events that match, asking the archives if need be.
func (s *Session) Query(ctx context.Context, filters []nostr.Filter) (Answer, error) {
	if err := s.admitRead(filters, 0); err != nil {
		return Answer{}, err
	}
	began, request := time.Now(), backend.Request{Filters: applyLimits(filters, s.node.Limits())}
	answer := lookup(ctx, s.client, nil, request)
	if !answer.Complete() {
		var err error
		if answer, err = s.fetch(ctx, request); err != nil {
			return Answer{}, err
		}
	}
	s.node.metrics.recordAnswer(answer.End, began)
	s.node.env.Hub.RecordServed(answer.Events)
	return answer, nil
}

// fetch answers a miss, and sends the start of a subscription's answer ahead of the rest.
func (s *Session) fetch(ctx context.Context, request backend.Request) (Answer, error) {
	for part, err := range s.client.Fetch(ctx, request) {
		if err != nil || part.IsFinal {
			return part.Answer, err
		}
		request.Subscription.SendEarly(part.Events)
	}
	return Answer{}, live.ErrClosed
}

// Peek returns what the node has for this client now. It never asks an archive.
func (s *Session) Peek(filters []nostr.Filter) (Answer, error) {
	if err := s.admitRead(filters, 0); err != nil {
		return Answer{}, err
	}
	return lookup(context.Background(), s.client, nil, backend.Request{Filters: applyLimits(filters, s.node.Limits())}), nil
}

// Count returns how many events match (NIP-45). A standalone node ignores the filters' limits, and an
// edge leaves them to its archive. An approximate count is a lower bound, or the archive's own estimate.
func (s *Session) Count(ctx context.Context, filters []nostr.Filter) (count int64, approximate bool, err error) {
	if err := s.admitRead(filters, scanCost); err != nil {
		return 0, false, err
	}
	return s.client.Count(ctx, filters)
}

// Subscribe sends the stored events that match, then the new ones, under that id. It
// replaces an open subscription with the same id. A hit is sent before it returns. A
// refusal is returned or, if an archive makes it, comes later as Sink.Closed.
func (s *Session) Subscribe(id string, filters []nostr.Filter) error {
	s.Unsubscribe(id)
	if err := s.admitRead(filters, 0); err != nil {
		return err
	}
	n, began := s.node, time.Now()
	sub, err := s.caller.Subscriptions.Subscribe(id, applyLimits(filters, n.Limits()))
	if err != nil {
		return err
	}
	buffer := n.buffers.Get().(*[]*nostr.Event)
	answer := lookup(context.Background(), s.client, *buffer, backend.Request{Filters: filters, Subscription: sub})
	if answer.Complete() {
		n.metrics.recordAnswer(answer.End, began)
		sub.Finish(answer)
	} else {
		n.env.Workers.Go(func() { s.finishMiss(sub, began) })
	}
	clear(answer.Events)
	*buffer = answer.Events[:0]
	n.buffers.Put(buffer)
	return nil
}

func (s *Session) finishMiss(sub *live.Subscription, began time.Time) {
	answer, err := s.fetch(sub.Context(), backend.Request{Filters: sub.Filters, Subscription: sub})
	switch {
	case err != nil:
		sub.CloseWith(nostr.AsRefusal(err))
	case s.hintsDisabled.Load() && isFailedLookup(sub.Filters, answer):
		sub.Send(answer.Events)
		sub.CloseWith(s.node.env.RefuseUnanswered(archiveclient.ErrUnavailable))
	default:
		s.node.metrics.recordAnswer(answer.End, began)
		sub.Finish(answer)
	}
}

// Follow opens perch's resumable feed: every new event that the client may read, with
// cursors. Given a cursor, the node first sends the events since then, if it can, and
// ends those with the hint Resumed.
func (s *Session) Follow(id, cursor string) error {
	s.Unsubscribe(id)
	filters := []nostr.Filter{nostr.All()}
	if err := s.admitRead(filters, followCost); err != nil {
		return err
	}
	sub, err := s.caller.Subscriptions.Subscribe(id, filters)
	if err != nil {
		return err
	}
	if err = s.client.Follow(sub, cursor); err != nil {
		s.Unsubscribe(id)
	}
	return err
}

// Unsubscribe ends a subscription, if it is open.
func (s *Session) Unsubscribe(id string) { s.caller.Subscriptions.Unsubscribe(id) }
