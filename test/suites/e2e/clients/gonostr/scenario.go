package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nbd-wtf/go-nostr"
	"github.com/nbd-wtf/go-nostr/keyer"
	"github.com/nbd-wtf/go-nostr/nip17"
	"github.com/nbd-wtf/go-nostr/nip59"
)

const escapedContent = "\u0001\u2028<&😀\n\"\\"

// user is a key pair with a connection pool that authenticates on demand.
type user struct {
	signer keyer.KeySigner
	pubKey string
	url    string
	pool   *nostr.SimplePool
}

// reconnect returns the same user with a new, unauthenticated pool for url.
func (u user) reconnect(ctx context.Context, url string) user {
	u.url = url
	u.pool = nostr.NewSimplePool(ctx, nostr.WithAuthHandler(func(ctx context.Context, auth nostr.RelayEvent) error {
		return u.signer.SignEvent(ctx, auth.Event)
	}))
	return u
}

func newUser(ctx context.Context, secretHex string) (user, error) {
	signer, err := keyer.NewPlainKeySigner(secretHex)
	if err != nil {
		return user{}, err
	}
	pubKey, err := signer.GetPublicKey(ctx)
	return user{signer: signer, pubKey: pubKey}, err
}

// publishNoteAndMessage publishes content as a note and as a DM to recipient.
func (u user) publishNoteAndMessage(ctx context.Context, recipient user, content string) error {
	note := nostr.Event{Kind: nostr.KindTextNote, CreatedAt: nostr.Now(), Content: content}
	signErr := u.signer.SignEvent(ctx, &note)
	_, giftWrap, wrapErr := nip17.PrepareMessage(ctx, content, nil, u.signer, recipient.pubKey, nil)
	relay, dialErr := u.pool.EnsureRelay(u.url)
	if err := errors.Join(signErr, wrapErr, dialErr); err != nil {
		return err
	}
	for _, event := range []nostr.Event{note, giftWrap} {
		err := relay.Publish(ctx, event)
		if err != nil && strings.Contains(err.Error(), "auth-required:") {
			authErr := relay.Auth(ctx, func(auth *nostr.Event) error { return u.signer.SignEvent(ctx, auth) })
			err = errors.Join(authErr, relay.Publish(ctx, event))
		}
		if err != nil {
			return fmt.Errorf("publishing kind %d: %w", event.Kind, err)
		}
	}
	return nil
}

// readContent returns the content of a note, or of the DM in a gift wrap.
func (u user) readContent(ctx context.Context, event *nostr.Event) (string, error) {
	if event.Kind != nostr.KindGiftWrap {
		return event.Content, nil
	}
	rumor, err := nip59.GiftUnwrap(*event, func(pubKey, ciphertext string) (string, error) {
		return u.signer.Decrypt(ctx, ciphertext, pubKey)
	})
	return rumor.Content, err
}

// expectStored runs a query on a new connection and compares the contents with expected.
func (u user) expectStored(ctx context.Context, filter nostr.Filter, expected ...string) error {
	var contents []string
	for received := range u.reconnect(ctx, u.url).pool.SubManyEose(ctx, []string{u.url}, nostr.Filters{filter}) {
		content, err := u.readContent(ctx, received.Event)
		if err != nil {
			return err
		}
		contents = append(contents, content)
	}
	if ctx.Err() != nil || !slices.Equal(contents, expected) {
		return errors.Join(ctx.Err(), fmt.Errorf("query %s: got %q, expected %q", filter, contents, expected))
	}
	return nil
}

// expectNext compares the content of each subscription's next event with expected.
func (u user) expectNext(ctx context.Context, subscriptions []chan nostr.RelayEvent, expected string) error {
	for i, subscription := range subscriptions {
		received, open := <-subscription
		if !open {
			return fmt.Errorf("subscription %d ended before %q", i, expected)
		}
		if content, err := u.readContent(ctx, received.Event); err != nil || content != expected {
			return errors.Join(err, fmt.Errorf("subscription %d: got %q, expected %q", i, content, expected))
		}
	}
	return nil
}

// runScenario is the equivalent of ../scenario.js for one relay.
func runScenario(ctx context.Context, sender, recipient user) error {
	noteFilter := nostr.Filter{Kinds: []int{nostr.KindTextNote}, Authors: []string{sender.pubKey}, Limit: 50}
	inboxFilter := nostr.Filter{Kinds: []int{nostr.KindGiftWrap}, Tags: nostr.TagMap{"p": {recipient.pubKey}}}
	if err := sender.publishNoteAndMessage(ctx, recipient, escapedContent); err != nil {
		return err
	}
	var subscriptions []chan nostr.RelayEvent
	for _, filter := range []nostr.Filter{noteFilter, inboxFilter} {
		if err := recipient.expectStored(ctx, filter, escapedContent); err != nil {
			return err
		}
		subscription := recipient.pool.SubMany(ctx, []string{recipient.url}, nostr.Filters{filter})
		if err := recipient.expectNext(ctx, []chan nostr.RelayEvent{subscription}, escapedContent); err != nil {
			return err
		}
		subscriptions = append(subscriptions, subscription)
	}
	if err := sender.publishNoteAndMessage(ctx, recipient, "live"); err != nil {
		return err
	}
	return errors.Join(recipient.expectNext(ctx, subscriptions, "live"), sender.expectStored(ctx, inboxFilter))
}

func runScenarios(ctx context.Context, senderHex, recipientHex string, urls []string) error {
	sender, senderErr := newUser(ctx, senderHex)
	recipient, recipientErr := newUser(ctx, recipientHex)
	if err := errors.Join(senderErr, recipientErr); err != nil {
		return err
	}
	for _, url := range urls {
		if err := runScenario(ctx, sender.reconnect(ctx, url), recipient.reconnect(ctx, url)); err != nil {
			return fmt.Errorf("failed %s: %w", url, err)
		}
		fmt.Println("passed", url)
	}
	return nil
}
