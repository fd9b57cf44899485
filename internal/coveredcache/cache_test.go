package coveredcache

import (
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const maxAge = time.Hour

var alice, bob = fixture.Key(1), fixture.Key(2)

type publicKinds struct{}

func (publicKinds) IsPublicKind(nostr.Kind) bool  { return true }
func (publicKinds) IsPrivateKind(nostr.Kind) bool { return false }

// testCache is a Cache of one archive whose feed is up. Its clock advances on every read.
type testCache struct {
	*Cache
	elapsed atomic.Int64
}

func newTestCache(t interface{ Cleanup(func()) }, maxBytes int64) *testCache {
	c, epoch := new(testCache), time.Unix(1_000_000, 0)
	store := fixture.Must(cache.Open(cache.Config{
		Role: cache.RoleCache, Archives: 1, Budget: maxBytes, Now: time.Now, Log: slog.New(slog.DiscardHandler),
	}))
	t.Cleanup(func() { _ = store.Close() }) // it has no directory
	c.Cache = New(Config{
		Store: store, Kinds: []coverage.KindAccess{publicKinds{}}, MaxBytes: maxBytes, MaxAge: maxAge, Epoch: epoch,
		Now: func() time.Time { return epoch.Add(time.Duration(c.elapsed.Add(1))) },
	})
	c.StartFeed(0, false)
	return c
}

func (c *testCache) advanceClock(d time.Duration) { c.elapsed.Add(int64(d)) }

// newPage returns a page that is requested now, and proves the filter.
func (c *testCache) newPage(filter nostr.Filter, events ...*nostr.Event) Page {
	filter.Limit = nostr.NoLimit
	return Page{Events: events, RequestedAt: c.Now(), Proof: &filter}
}

func newQuery(filter nostr.Filter) *Query {
	if filter.Limit < 0 {
		filter.Limit = 10_000
	}
	return &Query{Filter: filter, Portable: filter, IsCacheable: true, Archives: 1, Connected: 1}
}

func (c *testCache) requireHit(t *testing.T, filter nostr.Filter, expected ...*nostr.Event) {
	t.Helper()
	events, hints := c.Lookup(nil, newQuery(filter))
	if hints != nostr.Finish || !slices.Equal(fixture.IDs(events), fixture.IDs(expected)) {
		t.Fatalf("%v: hints %v and events\n%s\nexpected a hit with\n%s", filter, hints, fixture.Lines(events), fixture.Lines(expected))
	}
}

func (c *testCache) requireStatus(t *testing.T, filter nostr.Filter, expected Status) {
	t.Helper()
	q := newQuery(filter)
	if result, _ := c.Evaluate(q, new(c.Scan(q))); result.Status != expected {
		t.Fatalf("%v: status %d, expected %d", filter, result.Status, expected)
	}
}

func filterByAuthor(author *nostr.SecretKey) nostr.Filter {
	return fixture.Filter(`{"authors":[%q]}`, author.PubKey())
}

func newNote(author *nostr.SecretKey, createdAt int64) *nostr.Event {
	return nostr.Draft{Kind: 1, CreatedAt: createdAt, Content: strings.Repeat("x", 1000)}.Unsigned(author.PubKey())
}

func newNotes(author *nostr.SecretKey, count int) (events []*nostr.Event) {
	for i := range count {
		events = append(events, newNote(author, int64(count-i)))
	}
	return events
}

func TestCommitTurnsAMissIntoAHitUntilMaxAge(t *testing.T) {
	c, filter, note := newTestCache(t, 1<<20), filterByAuthor(alice), newNote(alice, 1)
	c.requireStatus(t, filter, Miss)
	c.Commit(0, c.newPage(filter, note))
	c.requireHit(t, filter, note)
	c.requireHit(t, nostr.ByIDs(note.ID), note)
	c.advanceClock(maxAge)
	c.requireStatus(t, filter, Miss)
	c.requireStatus(t, nostr.ByIDs(note.ID), Miss)
}

func TestEvaluateListsOnlyUncoveredKeys(t *testing.T) {
	c := newTestCache(t, 1<<20)
	c.Commit(0, c.newPage(filterByAuthor(alice)))
	q := newQuery(fixture.Filter(`{"authors":[%q,%q]}`, alice.PubKey(), bob.PubKey()))
	expected := []coverage.Gap{{Index: slices.Index(q.Filter.Authors, bob.PubKey()), Until: nostr.Forever}}
	if _, gaps := c.Evaluate(q, new(c.Scan(q))); !slices.Equal(gaps[0], expected) {
		t.Errorf("gaps %v, expected %v", gaps[0], expected)
	}
}

func TestAScanThatPrecedesAChangeIsStale(t *testing.T) {
	note, profile := newNote(alice, 1), fixture.Event(bob, 0, 2, "")
	for name, test := range map[string]struct {
		filter nostr.Filter
		change func(*testCache)
	}{
		"grant":                   {filterByAuthor(alice), func(c *testCache) { c.Commit(0, c.newPage(filterByAuthor(alice), note)) }},
		"fresh entry":             {nostr.ByIDs(note.ID), func(c *testCache) { c.ApplyFeed(0, []*nostr.Event{note}) }},
		"replacement by the feed": {filterByAuthor(bob), func(c *testCache) { c.ApplyFeed(0, []*nostr.Event{profile}) }},
		"replacement by a page":   {filterByAuthor(bob), func(c *testCache) { c.Commit(0, c.newPage(nostr.ByIDs(profile.ID), profile)) }},
	} {
		c, q := newTestCache(t, 1<<20), newQuery(test.filter)
		c.Commit(0, c.newPage(filterByAuthor(bob), fixture.Event(bob, 0, 1, "")))
		snapshot := c.Scan(q)
		test.change(c)
		if result, _ := c.Evaluate(q, &snapshot); result.Status != Stale {
			t.Errorf("%s: status %d, expected Stale", name, result.Status)
		}
		c.requireStatus(t, test.filter, Hit)
	}
}

func TestCoverageSurvivesOnlyAResumedFeed(t *testing.T) {
	c, filter := newTestCache(t, 1<<20), filterByAuthor(alice)
	c.Commit(0, c.newPage(filter))
	c.SuspendFeed(0)
	c.requireStatus(t, filter, Miss)
	if _, ok := c.ListSuspended(newQuery(filter)); !ok {
		t.Error("ListSuspended ignored suspended coverage")
	}
	c.StartFeed(0, true)
	c.requireHit(t, filter)
	page := c.newPage(filter)
	c.StartFeed(0, false)
	if c.Commit(0, page) {
		t.Error("a page from before the gap was granted")
	}
	c.requireStatus(t, filter, Miss)
}

func TestAnUncacheableEventBypassesTheCache(t *testing.T) {
	c, filter := newTestCache(t, 1<<20), filterByAuthor(alice)
	c.Commit(0, c.newPage(filter))
	c.ApplyFeed(0, []*nostr.Event{fixture.Event(alice, 20001, 1, "")})
	c.requireStatus(t, filter, Uncacheable)
	filter.Kinds = []nostr.Kind{1}
	c.requireHit(t, filter)
}

func TestPinsDelayEviction(t *testing.T) {
	c, filter, notes := newTestCache(t, 256<<10), filterByAuthor(alice), newNotes(alice, 500)
	pin := c.NewPin()
	pin.Add(notes)
	c.Commit(0, c.newPage(filter, notes...))
	if evictedBytes := c.Evict(); evictedBytes != 0 || c.GetExcessBytes() <= 0 {
		t.Fatalf("%d pinned bytes evicted, excess %d", evictedBytes, c.GetExcessBytes())
	}
	c.requireHit(t, filter, notes...)
	pin.Release()
	if evictedBytes := c.Evict(); evictedBytes <= evictionBatchBytes || c.GetExcessBytes() > 0 {
		t.Fatalf("%d bytes evicted, excess %d", evictedBytes, c.GetExcessBytes())
	}
	c.requireStatus(t, filter, Miss)
}

func TestShrinkStaysWithinMaxFraction(t *testing.T) {
	const maxBytes = 256 << 10
	c := newTestCache(t, maxBytes)
	c.Commit(0, c.newPage(filterByAuthor(alice), newNotes(alice, 500)...))
	if !c.Shrink(maxBytes, 0.25) || c.Shrink(1, 0.25) || c.GetShrunkBytes() != maxBytes/4 {
		t.Errorf("shrunk by %d, expected %d", c.GetShrunkBytes(), maxBytes/4)
	}
	if c.Evict(); c.store.Stats().Bytes > maxBytes*3/4 {
		t.Errorf("%d bytes in use after shrinking", c.store.Stats().Bytes)
	}
	if c.Shrink(-maxBytes, 1); c.GetShrunkBytes() != 0 {
		t.Errorf("still shrunk by %d", c.GetShrunkBytes())
	}
}

func TestNeitherAPageNorTheFeedUndoesAPurge(t *testing.T) {
	c, filter, notes := newTestCache(t, 1<<20), filterByAuthor(alice), newNotes(alice, 3)
	c.Commit(0, c.newPage(filter, notes...))
	page := c.newPage(filter, notes...)
	if count := c.Purge(&filter, 0); count != len(notes) {
		t.Errorf("%d events purged, expected %d", count, len(notes))
	}
	c.Commit(0, page)
	c.ApplyFeed(0, notes)
	if events, hints := c.Lookup(nil, newQuery(filter)); len(events) > 0 || hints != nostr.Incomplete {
		t.Errorf("%d events and hints %v after the purge", len(events), hints)
	}
	c.Commit(0, c.newPage(filter, notes...))
	c.requireHit(t, filter, notes...)
}

func TestAClosedCacheNeitherHitsNorWrites(t *testing.T) {
	c, filter, notes := newTestCache(t, 1<<20), filterByAuthor(alice), newNotes(alice, 2)
	c.Commit(0, c.newPage(filter, notes[0]))
	c.Close()
	if c.Commit(0, c.newPage(filter, notes...)) || c.ApplyFeed(0, notes) || c.Purge(&filter, 0) > 0 || c.store.Stats().Events != 1 {
		t.Error("the store changed after Close")
	}
	c.requireStatus(t, filter, Closed)
}

func TestEvaluatingAHitDoesNotAllocate(t *testing.T) {
	c, notes := newTestCache(t, 1<<20), newNotes(alice, 10)
	c.Commit(0, c.newPage(filterByAuthor(alice), notes...))
	for _, q := range []*Query{newQuery(filterByAuthor(alice)), newQuery(nostr.ByIDs(notes[0].ID))} {
		snapshot := c.Scan(q)
		if count := testing.AllocsPerRun(100, func() { c.evaluate(q, &snapshot, c.Now()) }); count != 0 {
			t.Errorf("%v: %v allocations, expected 0", q.Filter, count)
		}
	}
}

func TestAHitDoesNotWaitForAWriter(t *testing.T) {
	c, filter, note := newTestCache(t, 1<<20), filterByAuthor(alice), newNote(alice, 1)
	c.Commit(0, c.newPage(filter, note))
	c.write(func() {
		c.requireHit(t, filter, note)
		c.requireHit(t, nostr.ByIDs(note.ID), note)
	})
}

func TestHitsAreCompleteDuringCommitsEvictionsAndPurges(t *testing.T) {
	c, filter, notes := newTestCache(t, 256<<10), filterByAuthor(alice), newNotes(alice, 100)
	otherNotes := newNotes(bob, 300)
	var readers sync.WaitGroup
	var isDone atomic.Bool
	var hitCount atomic.Int64
	for _, q := range []*Query{newQuery(filter), newQuery(nostr.ByIDs(fixture.IDs(notes)...))} {
		readers.Go(func() {
			for !isDone.Load() {
				if events, hints := c.Lookup(nil, q); hints == nostr.Finish && hitCount.Add(1) > 0 && len(events) != len(notes) {
					t.Errorf("a hit has %d events, expected %d", len(events), len(notes))
					return
				}
			}
		})
	}
	for round := 0; (round < 200 || hitCount.Load() == 0) && !t.Failed(); round++ {
		c.Commit(0, c.newPage(filter, notes...))
		if round%2 == 0 {
			c.Purge(new(nostr.ByIDs(fixture.IDs(notes)...)), maxAge)
			continue
		}
		pin := c.NewPin()
		pin.Add(otherNotes)
		c.Commit(0, c.newPage(filterByAuthor(bob), otherNotes...))
		c.Evict()
		pin.Release()
	}
	isDone.Store(true)
	readers.Wait()
}
