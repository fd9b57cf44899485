package workload

import (
	"math/rand/v2"

	"github.com/perch/perch/nostr"
)

const page = 50

// Shape is one family of queries.
type Shape struct {
	Name  string // one word, for a command line
	Title string
	draw  func(q *Queries, f *nostr.Filter)
}

// Shapes returns the seven queries that clients ask most. Their answers have
// the sizes in their titles from about 20,000 events up.
func Shapes() []Shape {
	return []Shape{
		{"id", "one id", func(q *Queries, f *nostr.Filter) {
			f.IDs = []nostr.ID{one(q, q.corpus.notes)}
		}},
		{"profiles", "profiles of 50 authors", func(q *Queries, f *nostr.Filter) {
			f.Authors, f.Kinds = several(q, q.corpus.profiled, 50), []nostr.Kind{KindProfile}
		}},
		{"feed", "feed: 200 authors, 2 kinds, limit 100", func(q *Queries, f *nostr.Filter) {
			f.Authors, f.Kinds, f.Limit = several(q, q.corpus.authors, 200), feedKinds(), 100
		}},
		{"thread", "thread: `#e`, 3 kinds, about 20 events", func(q *Queries, f *nostr.Filter) {
			f.Tags, f.Kinds = tagged("e", one(q, q.corpus.threads)), []nostr.Kind{KindNote, KindRepost, KindReaction}
		}},
		{"mentions", "mentions: `#p`, 4 kinds, limit 50", func(q *Queries, f *nostr.Filter) {
			f.Tags, f.Kinds, f.Limit = tagged("p", one(q, q.corpus.mentioned)), mentionKinds(), page
		}},
		{"hashtag", "hashtag, limit 50", func(q *Queries, f *nostr.Filter) {
			f.Tags, f.Kinds, f.Limit = tagged("t", one(q, q.corpus.hashtags)), []nostr.Kind{KindNote}, page
		}},
		{"notes", "kind 1, limit 500", func(_ *Queries, f *nostr.Filter) {
			f.Kinds, f.Limit = []nostr.Kind{KindNote}, 500
		}},
	}
}

// AwkwardShapes returns queries that a store tuned only for Shapes answers slowly.
func AwkwardShapes() []Shape {
	return []Shape{
		{"authors", "5,000 authors, 2 kinds, limit 100", func(q *Queries, f *nostr.Filter) {
			f.Authors, f.Kinds, f.Limit = several(q, q.corpus.authors, Authors), feedKinds(), 100
			for len(f.Authors) < Authors { // a follow list also names people who wrote nothing
				var silent nostr.PubKey
				for i := range silent {
					silent[i] = byte(q.rand.Uint32())
				}
				f.Authors = append(f.Authors, silent)
			}
		}},
		{"until", "feed with `until` in the older half, limit 100", func(q *Queries, f *nostr.Filter) {
			events := q.corpus.Events
			f.Authors, f.Kinds, f.Limit = several(q, q.corpus.authors, 200), feedKinds(), 100
			f.Until = events[len(events)/10+q.rand.IntN(len(events)*4/10)].CreatedAt
		}},
		{"author-tag", "a busy author and a hashtag, limit 20", func(q *Queries, f *nostr.Filter) {
			f.Authors, f.Tags, f.Limit = q.busyAuthor(), tagged("t", one(q, q.corpus.hashtags)), 20
		}},
		{"rare-kind", "a kind that is rare for a busy author, limit 20", func(q *Queries, f *nostr.Filter) {
			f.Authors, f.Kinds, f.Limit = q.busyAuthor(), []nostr.Kind{KindRepost}, 20
		}},
	}
}

func feedKinds() []nostr.Kind    { return []nostr.Kind{KindNote, KindRepost} }
func mentionKinds() []nostr.Kind { return []nostr.Kind{KindNote, KindRepost, KindReaction, KindZap} }

func tagged(name, value string) []nostr.TagValues {
	return []nostr.TagValues{{Name: name, Values: []string{value}}}
}

// Queries is a seeded source of filters, for one goroutine.
type Queries struct {
	corpus *Corpus
	rand   *rand.Rand
	rank   func(r *rand.Rand, n int) int
}

// Uniform returns queries that favour no author, note or hashtag.
func (c *Corpus) Uniform(seed uint64) *Queries {
	return &Queries{corpus: c, rand: rand.New(rand.NewPCG(seed, 3)), rank: (*rand.Rand).IntN}
}

// Popular returns queries that ask most for recent notes and busy authors, by Zipf's law.
func (c *Corpus) Popular(seed uint64) *Queries {
	return &Queries{corpus: c, rand: rand.New(rand.NewPCG(seed, 4)), rank: zipf}
}

// Next draws a filter of that shape.
func (q *Queries) Next(shape Shape) nostr.Filter {
	f := nostr.All()
	shape.draw(q, &f)
	f.Normalize()
	return f
}

// Mix draws n filters, each of the seven Shapes with the same chance. Drawn
// from Popular, they are the load by which an edge's offload is measured.
func (q *Queries) Mix(n int) []nostr.Filter {
	shapes := Shapes()
	filters := make([]nostr.Filter, n)
	for i := range filters {
		filters[i] = q.Next(shapes[q.rand.IntN(len(shapes))])
	}
	return filters
}

func (q *Queries) busyAuthor() []nostr.PubKey {
	return []nostr.PubKey{one(q, q.corpus.authors[:busyAuthors/2])}
}

func one[T any](q *Queries, ranked []T) T { return ranked[q.rank(q.rand, len(ranked))] }

// several draws n different values, or takes all if there are no more.
func several[T any](q *Queries, ranked []T, n int) []T {
	values := make([]T, 0, n)
	if len(ranked) <= n {
		return append(values, ranked...)
	}
	for taken := make([]bool, len(ranked)); len(values) < n; {
		if i := q.rank(q.rand, len(ranked)); !taken[i] {
			taken[i] = true
			values = append(values, ranked[i])
		}
	}
	return values
}
