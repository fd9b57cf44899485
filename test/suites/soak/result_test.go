package soak_test

import (
	"fmt"
	"slices"

	"github.com/perch/perch/nostr"
)

func containsEvent(events []*nostr.Event, e *nostr.Event) bool {
	return slices.ContainsFunc(events, func(other *nostr.Event) bool { return other.ID == e.ID })
}

// checkMatchingAndUnique checks what holds even of an incomplete answer: each event matches, and comes once.
func checkMatchingAndUnique(f *nostr.Filter, events []*nostr.Event) error {
	seen := make(map[nostr.ID]bool, len(events))
	for _, e := range events {
		switch {
		case seen[e.ID]:
			return fmt.Errorf("event %.8s came twice", e.ID)
		case !f.Match(e):
			return fmt.Errorf("event %.8s does not match", e.ID)
		}
		seen[e.ID] = true
	}
	return nil
}
