package soak_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const (
	writers, authorsPerWriter = 4, 8
	writeInterval             = 100 * time.Millisecond
	soakTopics                = 12
	// lifetime is when notes and deletions expire. Addresses are few, so the
	// archive reaches a steady size after that long.
	lifetime = 40 * time.Second
	// writeTimeout is when a writer gives up on a node and tries another.
	writeTimeout = 3 * time.Second

	kindProfile, kindNote, kindArticle, kindBeacon nostr.Kind = 0, 1, 30023, 29999
)

// writer writes as a few authors, one event at a time, and repeats each until
// it is acknowledged. So the order of an author's writes is known.
type writer struct {
	*soak
	rng     *rand.Rand
	authors []*nostr.SecretKey
	clients []*reconnectingClient

	written  int
	notes    []*write                 // the latest, which may yet be deleted
	versions map[nostr.Address]*write // the latest write to each address: a version, or its deletion
}

func (s *soak) runWriter(ctx context.Context, rng *rand.Rand, authors []*nostr.SecretKey, nodes []*node) {
	w := &writer{soak: s, rng: rng, authors: authors, versions: map[nostr.Address]*write{}}
	for _, n := range nodes {
		l := &reconnectingClient{node: n}
		defer l.close()
		w.clients = append(w.clients, l)
	}
	for s.pause(ctx, writeInterval) {
		next := w.composeWrite()
		for !w.deliver(ctx, next) && !next.expiredBy(time.Now()) && s.pause(ctx, writeInterval) {
			s.incrementCounter("writes repeated")
		}
	}
}

func (w *writer) deliver(ctx context.Context, next *write) bool {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	l := pickRandom(w.rng, w.clients)
	var err error
	if w.rng.IntN(4) == 0 && !l.node.down.Load() {
		err = l.node.api.Publish(ctx, next.event)
	} else {
		err = l.publish(ctx, next.event)
	}
	refusal, refused := errors.AsType[nostr.Refusal](err)
	switch {
	case err == nil:
		w.model.acknowledge(next, time.Now())
		w.incrementCounter("writes acknowledged")
	case refused && refusal.Prefix != nostr.PrefixError && !next.expiredBy(time.Now()):
		w.fail("%s refused a valid write: %v", l.node.name, err)
	}
	return err == nil
}

// composeWrite enters the next write in the model.
func (w *writer) composeWrite() *write {
	author, now := pickRandom(w.rng, w.authors), time.Now()
	w.written++
	draft := nostr.Draft{CreatedAt: now.Unix(), Content: fmt.Sprint(w.written, newPadding(w.rng.IntN(2000)))}
	expiration := []string{"expiration", fmt.Sprint(now.Add(lifetime).Unix())}
	tag := []string{"t", fmt.Sprint(w.rng.IntN(soakTopics))}

	switch choice := w.rng.IntN(10); {
	case choice < 3:
		address := nostr.Address{Kind: kindProfile, PubKey: author.PubKey()}
		if draft.Kind = kindProfile; choice > 0 {
			address.Kind, address.D = kindArticle, fmt.Sprint(w.rng.IntN(3))
			draft.Kind, draft.Tags = kindArticle, [][]string{{"d", address.D}, tag}
		}
		superseded := w.versions[address]
		if superseded != nil {
			draft.CreatedAt = max(draft.CreatedAt, superseded.event.CreatedAt+1)
			if superseded.event.Kind == nostr.KindDeletion {
				superseded = nil
			}
		}
		if superseded != nil && address.Kind == kindArticle && w.rng.IntN(4) == 0 {
			coordinate := fmt.Sprintf("%d:%s:%s", address.Kind, address.PubKey, address.D)
			draft.Kind, draft.Tags = nostr.KindDeletion, [][]string{{"a", coordinate}, expiration}
		}
		w.versions[address] = w.model.recordWrite(fixture.Sign(author, draft), superseded, now)
		return w.versions[address]

	case choice < 4 && len(w.notes) > 0:
		i := w.rng.IntN(len(w.notes))
		superseded := w.notes[i]
		w.notes = slices.Delete(w.notes, i, i+1)
		author = w.authors[slices.IndexFunc(w.authors, func(k *nostr.SecretKey) bool { return k.PubKey() == superseded.event.PubKey })]
		draft.Kind, draft.Tags = nostr.KindDeletion, [][]string{{"e", superseded.event.ID.String()}, expiration}
		return w.model.recordWrite(fixture.Sign(author, draft), superseded, now)

	default:
		if draft.Kind, draft.Tags = kindNote, [][]string{tag, expiration}; choice == 9 {
			draft.CreatedAt -= w.rng.Int64N(3600)
		}
		note := w.model.recordWrite(fixture.Sign(author, draft), nil, now)
		w.notes = append(w.notes[max(0, len(w.notes)-100):], note)
		return note
	}
}

// sendBeacons sends the archive ephemeral events that hold the time of their sending.
func (s *soak) sendBeacons(ctx context.Context) {
	l := &reconnectingClient{node: s.archive}
	defer l.close()
	key := fixture.Key(0)
	for s.pause(ctx, beaconInterval) {
		now := time.Now()
		_ = l.publish(ctx, fixture.Event(key, kindBeacon, now.Unix(), now.Sub(s.startedAt).String())) // the next will do
	}
}
