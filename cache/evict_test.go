package cache

import (
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func (r *testStore) queryByID(e *nostr.Event, times int) {
	f := nostr.ByIDs(e.ID)
	for range times {
		r.Query(nil, &f, nil)
	}
}

func getEvents(entries []Entry) (events []*nostr.Event) {
	for _, h := range entries {
		events = append(events, h.Event)
	}
	return events
}

func TestScansAndFeedEventsDoNotEvictFrequentlyReadEvents(t *testing.T) {
	const budget = 100_000
	r := openTestStore(t, RoleCache, budget)
	var hot []*nostr.Event
	for i := range int64(50) {
		hot = append(hot, makeEvent(alice, 1, i, ""))
		r.expectOutcome(Stored, hot[i])
		r.queryByID(hot[i], 3)
	}
	for i := range int64(2000) {
		e, scrolled := makeEvent(bob, 1, 100+i, ""), i%2 == 0
		if r.Put(e, Source{Archives: 1}, scrolled); scrolled {
			r.queryByID(e, 1)
		}
		if r.Evict(budget); r.Stats().Bytes > budget {
			t.Fatalf("over budget: %+v", r.Stats())
		}
	}
	r.expectResult(fixture.Filter(`{"authors":["%s"]}`, makePubKey(alice)), nil, hot...)
}

func TestEvictionGoesByDecayedCountThenAgeAndSurvivesARestart(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	decayed, popular, requested := makeEvent(alice, 1, 9, ""), makeEvent(alice, 1, 1, ""), makeEvent(alice, 1, 2, "")
	older, newer, pinned := makeEvent(alice, 1, 3, ""), makeEvent(alice, 1, 4, ""), makeEvent(alice, 1, 0, "")
	r.expectOutcome(Stored, decayed)
	r.queryByID(decayed, 100)
	r.clock.Add(20 * halfLife)
	r.queryByID(decayed, 1)
	r.expectOutcome(Stored, newer, older, popular, pinned)
	r.Put(requested, Source{}, true)
	r.queryByID(popular, 4)
	r.reopen()

	if h, _ := r.Get(decayed.ID); h.FirstSeen != startTime || h.LastAccessed != startTime+20*halfLife || h.Accesses != 101 {
		t.Fatalf("after a restart: %+v", h)
	}
	if actual := getEvents(r.ListHottest(int64(2 * len(popular.JSON)))); !slices.Equal(fixture.IDs(actual), []nostr.ID{popular.ID, decayed.ID}) {
		t.Fatalf("the hottest are %v", actual)
	}
	r.Pin(pinned.ID)
	actual := getEvents(r.Evict(0))
	if expected := []*nostr.Event{older, newer, requested, decayed, popular}; !slices.Equal(fixture.IDs(actual), fixture.IDs(expected)) {
		t.Fatalf("evicted %v, expected %v", actual, expected)
	}
	r.expectContents(pinned)
	r.Unpin(pinned.ID)
	r.Evict(0)
	r.expectContents()
}

func TestTombstonesOutliveTheirDeletionsUpToTheOrphanLimit(t *testing.T) {
	const kept = 10
	r := openTestStore(t, RoleCache, kept*tombstoneShare*tombstoneBytes)
	var notes []*nostr.Event
	for i := range int64(3 * kept) {
		notes = append(notes, makeEvent(alice, 1, i, ""))
		r.expectOutcome(Stored, makeEvent(alice, 5, i, "", "e", notes[i].ID.String()))
	}
	r.expectOutcome(Deleted, notes...)
	r.Evict(0)
	r.expectOutcome(Stored, notes[:2*kept]...)
	r.expectOutcome(Deleted, notes[2*kept:]...)
}

func TestADuplicateAddsItsArchivesAndTheLaterConfirmation(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	e := makeEvent(alice, 1, 1, "")
	for _, src := range []Source{{1, 1, 10}, {2, 2, 30}, {1, 3, 20}} {
		r.Put(e, src, false)
	}
	if h, _ := r.Get(e.ID); h.Source != (Source{3, 2, 30}) {
		t.Fatalf("the source is %+v", h.Source)
	}
}

func TestPinnedEventsLeaveTheEvictionQueueUntilTheLastUnpin(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	pinnedEarly, pinnedTwice, unpinned := makeEvent(alice, 1, 1, ""), makeEvent(alice, 1, 2, ""), makeEvent(alice, 1, 3, "")
	r.Pin(pinnedEarly.ID)
	fixture.Check(t, r.Reset("other", 3, nil))
	r.expectOutcome(Stored, pinnedEarly, pinnedTwice, unpinned)
	r.Pin(pinnedTwice.ID, pinnedTwice.ID)
	if queueLength := r.contents.evictionQueue.Len(); queueLength != 1 {
		t.Fatalf("the eviction queue has %d entries, expected 1", queueLength)
	}
	r.Evict(0)
	r.expectContents(pinnedEarly, pinnedTwice)
	r.Unpin(pinnedEarly.ID, pinnedTwice.ID)
	r.Evict(0)
	r.expectContents(pinnedTwice)
	r.Unpin(pinnedTwice.ID)
	r.Evict(0)
	r.expectContents()
}

func TestAPinnedEventCanBeReplaced(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	old, current := makeEvent(alice, 0, 1, ""), makeEvent(alice, 0, 2, "")
	r.Pin(old.ID)
	r.expectOutcome(Stored, old, current)
	r.expectContents(current)
	r.Unpin(old.ID)
	r.Evict(0)
	r.expectContents()
}
