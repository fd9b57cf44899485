package testclient

import (
	"context"
	"strings"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// TakeResult removes and returns the response to a REQ or FEED that has been sent.
func (c *Client) TakeResult(sub string) Result {
	c.tb.Helper()
	for result := (Result{Sub: sub}); ; {
		m := c.WaitForMessage("the result of "+sub, func(m nostr.RelayMessage) bool { return m.Sub == sub && m.Verb != nostr.VerbPosition })
		if m.Verb != nostr.VerbEvent {
			result.Hints, result.Refusal = m.Hints, m.Text
			return result
		}
		result.Events = append(result.Events, m.Event)
	}
}

// Subscribe returns the stored result, and leaves the subscription open.
func (c *Client) Subscribe(filters ...nostr.Filter) Result {
	c.tb.Helper()
	sub := c.NewSubscriptionID()
	c.Send(nostr.AppendRequest(nil, nostr.VerbReq, sub, filters...))
	return c.TakeResult(sub)
}

// Query returns the stored result, and closes the subscription.
func (c *Client) Query(filters ...nostr.Filter) Result {
	c.tb.Helper()
	result := c.Subscribe(filters...)
	c.Send(nostr.AppendMessage(nil, nostr.VerbClose, result.Sub))
	return result
}

// WaitForEvent waits for the next event of an open subscription.
func (c *Client) WaitForEvent(sub string) *nostr.Event {
	c.tb.Helper()
	return c.WaitForMessage("an event on "+sub, matchEvent(sub)).Event
}

// TakeEvents removes and returns the buffered events of a subscription.
func (c *Client) TakeEvents(sub string) (events []*nostr.Event) {
	for _, m := range c.TakeMessages(matchEvent(sub)) {
		events = append(events, m.Event)
	}
	return events
}

func matchEvent(sub string) Matcher {
	return func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbEvent && m.Sub == sub }
}

// Count returns the relay's COUNT, or its CLOSED.
func (c *Client) Count(filters ...nostr.Filter) nostr.RelayMessage {
	c.tb.Helper()
	sub := c.NewSubscriptionID()
	c.Send(nostr.AppendRequest(nil, nostr.VerbCount, sub, filters...))
	return c.WaitForMessage("a count", func(m nostr.RelayMessage) bool { return m.Sub == sub })
}

// WaitForOK waits for the OK of an event that has been sent.
func (c *Client) WaitForOK(id nostr.ID) nostr.Verdict {
	c.tb.Helper()
	return c.WaitForMessage("an OK", matchOK(id)).Verdict
}

// Publish sends an event and returns the verdict.
func (c *Client) Publish(e *nostr.Event) nostr.Verdict {
	c.tb.Helper()
	c.Send(nostr.AppendPublish(nil, nostr.VerbEvent, e))
	return c.WaitForOK(e.ID)
}

// TryPublish returns nil for OK true, and a nostr.Refusal for OK false.
func (c *Client) TryPublish(ctx context.Context, e *nostr.Event) error {
	return c.submitEvent(ctx, nostr.VerbEvent, e)
}

func (c *Client) submitEvent(ctx context.Context, verb nostr.Verb, e *nostr.Event) error {
	c.TakeMessages(matchOK(e.ID))                         // a late OK of an earlier attempt
	_ = c.TrySend(ctx, nostr.AppendPublish(nil, verb, e)) // takeFirst reports the disconnection
	ok, err := c.takeFirst(ctx, matchOK(e.ID))
	if err == nil && !ok.Verdict.Accepted {
		return nostr.ParseRefusal(ok.Verdict.Message)
	}
	return err
}

func matchOK(id nostr.ID) Matcher {
	return func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbOK && m.EventID == id }
}

// MustPublish publishes events, all in flight at once, that must be accepted.
func (c *Client) MustPublish(events ...*nostr.Event) {
	c.tb.Helper()
	for _, e := range events {
		c.Send(nostr.AppendPublish(nil, nostr.VerbEvent, e))
	}
	for _, e := range events {
		if verdict := c.WaitForOK(e.ID); !verdict.Accepted {
			c.tb.Fatalf("%.300s was refused: %s", e.JSON, verdict.Message)
		}
	}
}

// GetChallenge returns the relay's latest AUTH. Relays challenge only on demand,
// so it requests gift wraps if none has arrived.
func (c *Client) GetChallenge() nostr.RelayMessage {
	c.tb.Helper()
	latest := func() nostr.RelayMessage {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.challenge
	}
	if latest().Text == "" {
		result := c.Query(fixture.Filter(`{"kinds":[%d]}`, nostr.KindGiftWrap))
		if result.Refusal != "" && !strings.HasPrefix(result.Refusal, string(nostr.PrefixAuthRequired)) {
			c.tb.Fatalf("no challenge, but %s", result.Refusal)
		}
		c.WaitForMessage("a challenge", func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbAuth })
	}
	return latest()
}

// Authenticate answers the challenge with an event signed for that relay URL.
func (c *Client) Authenticate(key *nostr.SecretKey, url string) nostr.Verdict {
	c.tb.Helper()
	e := fixture.Event(key, nostr.KindAuth, time.Now().Unix(), "", []string{"relay", url}, []string{"challenge", c.GetChallenge().Text})
	c.Send(nostr.AppendPublish(nil, nostr.VerbAuth, e))
	return c.WaitForOK(e.ID)
}

// Login authenticates as a stock client does, which must work.
func (c *Client) Login(key *nostr.SecretKey) *Client {
	c.tb.Helper()
	if verdict := c.Authenticate(key, c.AuthURL); !verdict.Accepted {
		c.tb.Fatalf("AUTH for %s was refused: %s", c.AuthURL, verdict.Message)
	}
	return c
}

// TryLogin waits for a challenge and answers it for AuthURL with the event that sign returns.
// It returns a nostr.Refusal for OK false.
func (c *Client) TryLogin(ctx context.Context, sign func(nostr.Draft) *nostr.Event) error {
	var challenge string
	if err := c.waitUntil(ctx, func() bool { challenge = c.challenge.Text; return challenge != "" }); err != nil {
		return err
	}
	return c.submitEvent(ctx, nostr.VerbAuth, sign(nostr.AuthDraft(c.AuthURL, challenge, time.Now().Unix())))
}
