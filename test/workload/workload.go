// Package workload generates a seeded body of Nostr events, and the queries
// that clients ask of it, for benchmarks, tests and the demo.
//
// Its keys are derived from the seed and its signatures reveal them, so they
// must never stand for anything.
package workload

import (
	"cmp"
	"iter"
	"slices"

	"github.com/perch/perch/nostr"
)

const (
	// Authors is how many keys write a workload's events.
	Authors = 5000
	// DefaultNewest is the latest created_at of a Config that names none.
	DefaultNewest = 1_790_000_000

	signedAtOnce = 8192
)

// The kinds in a workload.
const (
	KindProfile  nostr.Kind = 0
	KindNote     nostr.Kind = 1
	KindFollows  nostr.Kind = 3
	KindRepost   nostr.Kind = 6
	KindReaction nostr.Kind = 7
	KindZap      nostr.Kind = 9735
	KindArticle  nostr.Kind = 30023
)

// Config determines a workload: equal configurations give equal events, and
// different seeds share no author.
type Config struct {
	Seed   uint64
	Events int
	// Newest is the latest created_at. Relays that refuse old events need a recent one.
	Newest int64
	// Unsigned leaves every signature zero. Ids are the same either way.
	Unsigned bool
}

// Generate returns all of a workload's events, roughly oldest first.
func Generate(cfg Config) []*nostr.Event {
	return slices.AppendSeq(make([]*nostr.Event, 0, cfg.Events), Stream(cfg))
}

// Stream yields the events of Generate, holding only a few thousand at a time.
// None replaces another.
func Stream(cfg Config) iter.Seq[*nostr.Event] {
	cfg.Newest = cmp.Or(cfg.Newest, DefaultNewest)
	return func(yield func(*nostr.Event) bool) {
		keys := NewKeys(cfg.Seed, Authors)
		posts := newTimeline(cfg, keys)
		for left := cfg.Events; left > 0; left -= signedAtOnce {
			batch := make([]*nostr.Event, min(left, signedAtOnce))
			for i := range batch {
				batch[i] = posts.next()
			}
			if !cfg.Unsigned {
				batch = keys.Sign(batch)
			}
			for _, e := range batch {
				if !yield(e) {
					return
				}
			}
		}
	}
}

// Large returns n signed follow lists of about 450 kB and 6,000 tags each, by
// authors who write nothing in the workload of the same configuration.
func Large(cfg Config, n int) []*nostr.Event {
	keys := NewKeys(^cfg.Seed, n)
	words := newProse(cfg.Seed)
	events := make([]*nostr.Event, n)
	for i := range events {
		list := nostr.Draft{CreatedAt: cmp.Or(cfg.Newest, DefaultNewest), Kind: KindFollows}
		for range 6160 {
			list.Tags = append(list.Tags, []string{"p", words.hex(64)})
		}
		events[i] = list.Unsigned(keys.PubKey(i))
	}
	return keys.Sign(events)
}
