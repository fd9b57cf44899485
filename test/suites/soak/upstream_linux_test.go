package soak_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

// storedPerTopic medium events of each topic are more than the default cache holds.
const storedPerTopic = 10

// These are the loads that come from behind an edge: its archives, its peers and its data directory.
func TestAnEdgeStaysWithin256MiBWhateverIsBehindIt(t *testing.T) {
	skipUnlessMeasuring(t)
	storedNotes := newTopicNotes(0, trafficTopics, storedPerTopic*trafficTopics, mediumSize)
	const coldTopics = 50
	big := newTopicNotes(trafficTopics, coldTopics, 200, bigSize)

	t.Run("eight archives", func(t *testing.T) {
		c, archives := startEdgeWithMockArchives(t, 8, mockrelay.Options{Hints: true}, storedNotes)
		c.queryTopics(1)
		c.measureFlood("8 feeds of 1 MiB events", func(c *loadGenerator) {
			c.runSubscribers(1, fixture.Filter(`{"#t":["last"]}`), archives, newTopicNotes(0, trafficTopics, 250, bigSize))
		})
		c.measureFlood("250 readers of 8 archives", func(c *loadGenerator) { c.queryTopics(250) })
	})

	t.Run("no feed", func(t *testing.T) {
		c, archives := startEdgeWithMockArchives(t, 1, mockrelay.Options{Hints: true, Feed: mockrelay.FeedRefused}, storedNotes)
		c.runClients(1, func(ctx context.Context, _ int, client *testclient.Client) (err error) {
			for i := 0; i < len(storedNotes) && err == nil; i += 50 { // without a feed, only lookups by id fill the cache
				_, err = client.TryQuery(ctx, nostr.ByIDs(fixture.IDs(storedNotes[i:i+50])...))
			}
			return err
		})
		c.measureFlood("300 listeners with no feed", func(c *loadGenerator) {
			c.runSubscribers(300, fixture.Filter(`{"kinds":[1],"limit":0}`), archives, big[:2])
		})
	})

	t.Run("slow archive", func(t *testing.T) {
		c, archives := startEdgeWithMockArchives(t, 1, mockrelay.Options{Hints: true}, storedNotes)
		c.queryTopics(1)
		flood := sync.OnceFunc(func() { archives[0].Add(big...) })
		archives[0].Set(func(o *mockrelay.Options) { o.ReplyDelay = 3 * time.Second })
		archives[0].OnRequest(func(mockrelay.Request) { flood() }, nil)
		c.measureFlood("a flood behind 50 misses", func(c *loadGenerator) {
			c.runClients(coldTopics, func(ctx context.Context, i int, client *testclient.Client) error {
				_, err := client.TryQuery(ctx, topic(trafficTopics+i).newFilter())
				return c.ignoreRefusal(err)
			})
		})
	})

	t.Run("eight peers", func(t *testing.T) {
		const pages, perPage = 32, 500
		archive := &loadGenerator{t: t, node: harness.StartProcess(t, "--cache-size", "2GiB")}
		archive.publishEvents(pages*perPage, 15_000, 32)
		flags := []string{"--archive", archive.node.URL, "--gossip-listen", "127.0.0.1:0", "--cluster-key", strings.Repeat("ab", 32)}
		edges := []*loadGenerator{startMemoryLimitedNode(t, flags...)}
		for range 7 {
			edges = append(edges, startMemoryLimitedNode(t, append(flags, "--join", edges[0].node.GossipAddr)...))
		}
		for _, c := range edges {
			fixture.WaitUntil(t, "the peers have met", func() bool { return c.node.GetMetric("perch_cluster_members") == 8 })
		}
		var paging sync.WaitGroup
		for n, c := range edges {
			paging.Go(func() {
				c.measureLoad(load{"pages of 7 MiB", func(c *loadGenerator) {
					c.runClients(2, func(ctx context.Context, i int, client *testclient.Client) (err error) {
						for round := 0; round < 8 && err == nil; round++ {
							page := (2*n + i + 12*round) % pages
							_, err = client.TryQuery(ctx, fixture.Filter(`{"kinds":[1],"limit":%d,"until":%d}`, perPage, baseTime+(page+1)*perPage))
							err = c.ignoreRefusal(err)
						}
						return err
					})
				}})
				if c.refused.Load()+c.dropped.Load() > 0 {
					t.Error("two readers on each peer were more than it could serve")
				}
			})
		}
		paging.Wait()
	})

	t.Run("large data directory", func(t *testing.T) {
		archive := harness.StartProcess(t, "--cache-size", "2GiB")
		c := &loadGenerator{t: t, node: harness.StartProcess(t, "--archive", archive.URL, "--cache-size", "2GiB")}
		c.publishEvents(400, bigSize, 4)
		c.node.Stop()
		c.node.Flags = []string{"--archive", archive.URL}
		t.Setenv("GOMEMLIMIT", "256MiB")
		c.measureFlood("a start on 400 MiB", func(c *loadGenerator) { c.node.Start() })
	})
}

// newTopicNotes returns notes of that size, on each of some topics in turn.
func newTopicNotes(first, topics topic, count, size int) (notes []*nostr.Event) {
	author := fixture.Key(0)
	for i := range count {
		notes = append(notes, (first+topic(i)%topics).newNote(author, baseTime+int64(i), getRandomText()[:size]))
	}
	return notes
}

// startEdgeWithMockArchives starts an edge in front of archives that all hold the stock.
func startEdgeWithMockArchives(t *testing.T, count int, options mockrelay.Options, storedNotes []*nostr.Event) (c *loadGenerator, archives []*mockrelay.Relay) {
	var flags []string
	for range count {
		archive := mockrelay.Start(t, options)
		archive.Add(storedNotes...)
		archives, flags = append(archives, archive), append(flags, "--archive", archive.URL())
	}
	c = startMemoryLimitedNode(t, flags...)
	c.perTopic = storedPerTopic
	return c, archives
}
