// Command gonostr drives go-nostr's own relay client for the end-to-end tests.
// It is a process apart because that client races with itself whenever a
// connection closes, which would fail a test run under the race detector.
//
//	gonostr query URL   reads filters, and prints their stored matches
//	gonostr sync URL    reads events, syncs them by NIP-77, and prints all that it then has
//	gonostr scenario SENDER_SECRET_HEX RECIPIENT_SECRET_HEX URL...
//	                    publishes, queries, subscribes and reads DMs at each URL
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/nbd-wtf/go-nostr"
	"github.com/nbd-wtf/go-nostr/nip77"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	switch {
	case len(args) == 2 && args[0] == "query":
		return query(ctx, args[1])
	case len(args) == 2 && args[0] == "sync":
		return reconcile(ctx, args[1])
	case len(args) > 3 && args[0] == "scenario":
		return runScenarios(ctx, args[1], args[2], args[3:])
	}
	return errors.New("usage: gonostr query|sync URL, or gonostr scenario SENDER_SECRET_HEX RECIPIENT_SECRET_HEX URLS")
}

func readAll[T any]() (values []T, err error) {
	for in := json.NewDecoder(os.Stdin); err == nil && in.More(); {
		var value T
		err = in.Decode(&value)
		values = append(values, value)
	}
	return values, err
}

func printAll(events []*nostr.Event) {
	for _, e := range events {
		fmt.Println(e)
	}
}

// query prints only events whose signatures go-nostr has verified.
func query(ctx context.Context, url string) error {
	filters, err := readAll[nostr.Filter]()
	if err != nil {
		return err
	}
	relay, err := nostr.RelayConnect(ctx, url)
	if err != nil {
		return err
	}
	for _, f := range filters {
		events, err := relay.QuerySync(ctx, f)
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		printAll(events)
	}
	return nil
}

func reconcile(ctx context.Context, url string) error {
	events, err := readAll[*nostr.Event]()
	if err != nil {
		return err
	}
	local := &store{events: events}
	if err := nip77.NegentropySync(ctx, local, url, nostr.Filter{}); err != nil {
		return err
	}
	printAll(local.events)
	return nil
}

type store struct {
	mu     sync.Mutex
	events []*nostr.Event
}

func (s *store) Publish(_ context.Context, e nostr.Event) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, &e)
	return nil
}

func (s *store) QuerySync(_ context.Context, f nostr.Filter) ([]*nostr.Event, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.events), func(e *nostr.Event) bool { return !f.Matches(e) }), nil
}

func (s *store) QueryEvents(ctx context.Context, f nostr.Filter) (chan *nostr.Event, error) {
	events, err := s.QuerySync(ctx, f)
	out := make(chan *nostr.Event, len(events))
	for _, e := range events {
		out <- e
	}
	close(out)
	return out, err
}
