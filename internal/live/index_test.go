package live_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

type counter struct{ atomic.Int64 }

func (c *counter) Deliver(*nostr.Event) { c.Add(1) }

func subscribe(index *live.Index, filters ...nostr.Filter) (*live.Entry, *counter) {
	c := new(counter)
	entry := &live.Entry{Filters: filters, Subscriber: c}
	index.Add(entry)
	return entry, c
}

func TestEachMatchingSubscriberGetsAnEventOnce(t *testing.T) {
	author := nostr.PubKey{1}
	events := []*nostr.Event{
		nostr.Draft{Kind: 1, Tags: [][]string{{"t", "x"}, {"t", "y"}, {"t", "x"}}}.Unsigned(author),
		nostr.Draft{Kind: 7, Tags: [][]string{{"t", "y"}, {"title", "z"}}}.Unsigned(nostr.PubKey{2}),
		nostr.Draft{Kind: 0, CreatedAt: 9}.Unsigned(author),
	}
	filters := []nostr.Filter{nostr.ByIDs(events[1].ID), fixture.Filter(`{"authors":["%s"],"kinds":[1,7]}`, author)}
	for _, json := range []string{`{}`, `{"since":5}`, `{"kinds":[0,7]}`, `{"#t":["x","y"]}`, `{"#title":["z"]}`, `{"&t":["x","y"]}`, `{"&t":[]}`} {
		filters = append(filters, fixture.Filter("%s", json))
	}
	rapid.Check(t, func(t *rapid.T) {
		index, counters, open := live.NewIndex(), map[*live.Entry]*counter{}, map[*live.Entry]bool{}
		var entries []*live.Entry
		for range rapid.IntRange(40, 120).Draw(t, "steps") {
			entry, c := subscribe(index, rapid.SliceOfN(rapid.SampledFrom(filters), 1, 10).Draw(t, "filters")...)
			entries, counters[entry], open[entry] = append(entries, entry), c, true
			if rapid.IntRange(0, 2).Draw(t, "remove") == 0 {
				gone := entries[rapid.IntRange(0, len(entries)-1).Draw(t, "which")]
				index.Remove(gone)
				open[gone] = false
			}
			e := rapid.SampledFrom(events).Draw(t, "event")
			index.Publish(e)
			for entry, c := range counters {
				if got, expected := c.Swap(0), open[entry] && nostr.MatchAny(entry.Filters, e); got > 1 || (got == 1) != expected {
					t.Fatalf("%v got %s %d times", entry.Filters, e.JSON, got)
				}
			}
		}
	})
}

func TestASubscriberMissesNothingWhileOthersComeAndGo(t *testing.T) {
	index, e := live.NewIndex(), nostr.Draft{Kind: 1}.Unsigned(nostr.PubKey{})
	f := fixture.Filter(`{"kinds":[1]}`)
	_, steady := subscribe(index, f)
	var churn sync.WaitGroup
	for range 4 {
		churn.Go(func() {
			var entries []*live.Entry
			for i := range 2000 {
				entry, _ := subscribe(index, f)
				if entries = append(entries, entry); i >= 20 {
					index.Remove(entries[i-20])
				}
			}
		})
	}
	const published = 2000
	for range published {
		index.Publish(e)
	}
	churn.Wait()
	if got := steady.Load(); got != published {
		t.Errorf("got %d of %d", got, published)
	}
}

func BenchmarkPublish(b *testing.B) {
	for _, subscribers := range []int{1000, 100_000} {
		b.Run(fmt.Sprint(subscribers, " subscribers, 20 match"), func(b *testing.B) {
			index := live.NewIndex()
			for i := range subscribers {
				f := nostr.All()
				f.Authors = []nostr.PubKey{{byte(i / 20), byte(i / 20 >> 8)}}
				subscribe(index, f)
			}
			e := nostr.Draft{Kind: 1}.Unsigned(nostr.PubKey{})
			for b.Loop() {
				index.Publish(e)
			}
		})
	}
}
