package testclient

import (
	"context"
	"slices"

	"github.com/perch/perch/nostr"
)

// Result is what a relay sent for a subscription up to its EOSE or CLOSED.
type Result struct {
	Sub     string
	Events  []*nostr.Event
	Hints   nostr.Hints
	Refusal string // the reason in CLOSED
}

// IsComplete reports whether the result was neither refused nor marked incomplete.
func (r Result) IsComplete() bool { return r.Refusal == "" && !r.Hints.Has(nostr.Incomplete) }

// Subscription is a view of the buffered messages with one subscription id. It removes none before Close.
type Subscription struct {
	Client *Client
	ID     string
}

// OpenSubscription sends a REQ without waiting. WaitForResult reports a failure to send.
func (c *Client) OpenSubscription(ctx context.Context, filters ...nostr.Filter) *Subscription {
	s := &Subscription{c, c.NewSubscriptionID()}
	_ = c.TrySend(ctx, nostr.AppendRequest(nil, nostr.VerbReq, s.ID, filters...))
	return s
}

// TryQuery opens a subscription, waits for its result and closes it.
func (c *Client) TryQuery(ctx context.Context, f nostr.Filter) (Result, error) {
	s := c.OpenSubscription(ctx, f)
	defer s.Close(ctx)
	return s.WaitForResult(ctx)
}

// WaitForResult waits for EOSE or CLOSED. For CLOSED the error is a nostr.Refusal.
func (s *Subscription) WaitForResult(ctx context.Context) (result Result, err error) {
	var last nostr.RelayMessage
	err = s.Client.waitUntil(ctx, func() bool {
		messages := s.Client.inbox[s.ID]
		i := slices.IndexFunc(messages, func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbEOSE || m.Verb == nostr.VerbClosed })
		if i >= 0 {
			last = messages[i]
			result = Result{Sub: s.ID, Events: extractEvents(messages[:i]), Hints: last.Hints, Refusal: last.Text}
		}
		return i >= 0
	})
	if last.Verb == nostr.VerbClosed {
		err = nostr.ParseRefusal(last.Text)
	}
	return result, err
}

// GetEvents returns every event received so far, stored and live.
func (s *Subscription) GetEvents() []*nostr.Event {
	s.Client.mu.Lock()
	defer s.Client.mu.Unlock()
	return extractEvents(s.Client.inbox[s.ID])
}

// HasEvent reports whether e has been received.
func (s *Subscription) HasEvent(e *nostr.Event) bool {
	return s.hasMessage(func(m nostr.RelayMessage) bool { return m.Event != nil && m.Event.ID == e.ID })
}

// IsClosedByRelay reports whether CLOSED has been received.
func (s *Subscription) IsClosedByRelay() bool {
	return s.hasMessage(func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbClosed })
}

// WaitForClosed returns the reason in the relay's CLOSED, or an error if ctx or the connection ends first.
func (s *Subscription) WaitForClosed(ctx context.Context) (why nostr.Refusal, err error) {
	checkedCount := 0
	err = s.Client.waitUntil(ctx, func() bool {
		for messages := s.Client.inbox[s.ID]; checkedCount < len(messages); checkedCount++ {
			if m := messages[checkedCount]; m.Verb == nostr.VerbClosed {
				why = nostr.ParseRefusal(m.Text)
				return true
			}
		}
		return false
	})
	return why, err
}

func (s *Subscription) hasMessage(match Matcher) bool {
	s.Client.mu.Lock()
	defer s.Client.mu.Unlock()
	return slices.ContainsFunc(s.Client.inbox[s.ID], match)
}

// Close sends CLOSE and discards the subscription's messages.
func (s *Subscription) Close(ctx context.Context) {
	_ = s.Client.TrySend(ctx, nostr.AppendMessage(nil, nostr.VerbClose, s.ID))
	s.Client.mu.Lock()
	defer s.Client.mu.Unlock()
	delete(s.Client.inbox, s.ID)
}

func extractEvents(messages []nostr.RelayMessage) (events []*nostr.Event) {
	for _, m := range messages {
		if m.Verb == nostr.VerbEvent {
			events = append(events, m.Event)
		}
	}
	return events
}
