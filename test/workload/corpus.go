package workload

import (
	"cmp"
	"maps"
	"slices"

	"github.com/perch/perch/nostr"
)

// Corpus is a workload's events, and the values that queries about them draw on.
// It is safe for concurrent use.
type Corpus struct {
	Events []*nostr.Event

	// Busiest first.
	authors, profiled   []nostr.PubKey
	mentioned, hashtags []string // those that fill a page, if any do
	// Newest first.
	notes   []nostr.ID
	threads []string
}

// NewCorpus surveys the events of Generate, of which there must be a few hundred at least.
func NewCorpus(events []*nostr.Event) *Corpus {
	c := &Corpus{Events: events}
	written, profiled := map[nostr.PubKey]int{}, map[nostr.PubKey]bool{}
	mentions, topics, reacted := map[string]int{}, map[string]int{}, map[string]bool{}
	for _, e := range slices.Backward(events) {
		written[e.PubKey]++
		switch e.Kind {
		case KindProfile:
			profiled[e.PubKey] = true
		case KindNote:
			c.notes = append(c.notes, e.ID)
			if topic, found := e.Tag("t"); found {
				topics[topic]++
			}
		case KindReaction:
			if root, _ := e.Tag("e"); !reacted[root] {
				reacted[root] = true
				c.threads = append(c.threads, root)
			}
		}
		if slices.Contains(mentionKinds(), e.Kind) {
			if key, found := e.Tag("p"); found {
				mentions[key]++
			}
		}
	}
	c.authors = mostFirst(written, nostr.PubKey.Compare)
	c.profiled = slices.DeleteFunc(slices.Clone(c.authors), func(k nostr.PubKey) bool { return !profiled[k] })
	c.mentioned, c.hashtags = fillingAPage(mentions), fillingAPage(topics)
	return c
}

func mostFirst[K comparable](counts map[K]int, compare func(a, b K) int) []K {
	return slices.SortedFunc(maps.Keys(counts), func(a, b K) int { return cmp.Or(counts[b]-counts[a], compare(a, b)) })
}

// fillingAPage returns the values with a page of events, and in a small corpus the few with most.
func fillingAPage(counts map[string]int) []string {
	values := mostFirst(counts, cmp.Compare)
	for i, value := range values {
		if i >= 5 && counts[value] < page {
			return values[:i]
		}
	}
	return values
}

// Answer returns what a relay that holds the corpus must answer, by looking at every event.
func (c *Corpus) Answer(f *nostr.Filter) []*nostr.Event {
	var matches []*nostr.Event
	for _, e := range c.Events {
		if f.Match(e) {
			matches = append(matches, e)
		}
	}
	slices.SortFunc(matches, nostr.NewestFirst)
	if f.Limit != nostr.NoLimit {
		return matches[:min(f.Limit, len(matches))]
	}
	return matches
}
