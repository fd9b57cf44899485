package cache

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestSinceAndUntilIncludeTheirSecond(t *testing.T) {
	runInBothRoles(t, func(_ *testing.T, r *testStore) {
		at := makeEvent(alice, 1, 100, "")
		r.expectOutcome(Stored, makeEvent(alice, 1, 99, ""), at, makeEvent(alice, 1, 101, ""))
		r.expectResult(fixture.Filter(`{"since":100,"until":100}`), nil, at)
		r.expectResult(fixture.Filter(`{"authors":[]}`), nil)
	})
}

func TestALimitWithinOneSecondKeepsTheLowestIDs(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	var all []*nostr.Event
	for i := range 3 * eachBatchLength {
		all = append(all, makeEvent(i%3, nostr.Kind(6+i%2), 100, strconv.Itoa(i)))
	}
	r.expectOutcome(Stored, all...)
	slices.SortFunc(all, nostr.NewestFirst)
	r.expectResult(fixture.Filter(`{"limit":10}`), nil, all[:10]...)
	r.expectContents(all...)
}

func TestManyAuthorsAreFoundHoweverFewOfTheLatestEventsAreTheirs(t *testing.T) {
	const followed, otherAuthor = 200, 1000
	r := openTestStore(t, RoleCache, 0)
	f := nostr.All()
	var followedEvents []*nostr.Event
	for by := range followed {
		f.Authors = append(f.Authors, makePubKey(by))
		followedEvents = append(followedEvents, makeEvent(by, 1, int64(by*by), ""))
	}
	r.expectOutcome(Stored, followedEvents...)
	slices.Reverse(followedEvents)
	f.Limit = 10
	for otherCount := range 300 {
		if actual, more := r.Query(nil, &f, nil); !more || !slices.Equal(fixture.IDs(actual), fixture.IDs(followedEvents[:f.Limit])) {
			t.Fatalf("among %d events of another author: %.3v, more=%v", otherCount, fixture.IDs(actual), more)
		}
		r.expectOutcome(Stored, makeEvent(otherAuthor, 1, followedEvents[otherCount%4+3].CreatedAt, strconv.Itoa(otherCount)))
	}
}

func TestPostingsOfAnyWidthAreReadBack(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	var all []*nostr.Event
	for width := range 53 {
		all = append(all, makeEvent(alice, 1, 1<<width, ""))
	}
	r.expectOutcome(Stored, all...)
	for i, e := range all {
		r.expectResult(fixture.Filter(`{"until":%d}`, e.CreatedAt), nil, all[:i+1]...)
	}
}

func TestOfTwoVersionsInOneSecondTheLowerIDStays(t *testing.T) {
	runInBothRoles(t, func(_ *testing.T, r *testStore) {
		versions := func(by int) []*nostr.Event {
			v := []*nostr.Event{makeEvent(by, article, 100, "no d"), makeEvent(by, article, 100, "", "d", "", "d", "second")}
			return slices.SortedFunc(slices.Values(v), nostr.NewestFirst)
		}
		a, b := versions(alice), versions(bob)
		r.expectOutcome(Stored, a[0], b[1], b[0])
		r.expectOutcome(Superseded, a[1], b[1])
		r.expectContents(a[0], b[0])
	})
}

func TestADeletedAddressAcceptsOnlyLaterVersions(t *testing.T) {
	runInBothRoles(t, func(_ *testing.T, r *testStore) {
		other, later := makeEvent(alice, article, 50, "", "d", "other"), makeEvent(alice, article, 101, "", "d", "x")
		deletion := makeEvent(alice, 5, 100, "", "a", formatAddress(article, alice, "x"))
		forged := makeEvent(bob, 5, 200, "", "a", formatAddress(article, alice, "x"), "e", other.ID.String())
		undo := makeEvent(alice, 5, 200, "", "e", deletion.ID.String())
		r.expectOutcome(Stored, other, deletion, forged, undo)
		r.reopen()
		r.expectOutcome(Deleted, makeEvent(alice, article, 99, "", "d", "x"), makeEvent(alice, article, 100, "", "d", "x"))
		r.expectOutcome(Stored, later)
		r.expectContents(other, later, deletion, forged, undo)
	})
}

func TestAVanishRequestRemovesEventsAndGiftWrapsButNotItself(t *testing.T) {
	runInBothRoles(t, func(_ *testing.T, r *testStore) {
		note, wrap := makeEvent(alice, 1, 100, ""), makeEvent(bob, 1059, 90, "", "p", makePubKey(alice).String())
		mention, later := makeEvent(bob, 1, 90, "", "p", makePubKey(alice).String()), makeEvent(alice, 1, 101, "")
		request := makeEvent(alice, 62, 100, "", "relay", "ALL_RELAYS")
		undo := makeEvent(alice, 5, 102, "", "e", request.ID.String())
		r.expectOutcome(Stored, note, wrap, mention, later, request, undo)
		r.expectContents(mention, later, request, undo)
		r.reopen()
		r.expectOutcome(Deleted, note, wrap)
	})
}

func TestARecipientDeletesAGiftWrapBeforeOrAfterItComes(t *testing.T) {
	runInBothRoles(t, func(_ *testing.T, r *testStore) {
		const sender, otherAuthor = 3, 4
		to := []string{"p", makePubKey(bob).String(), "p", makePubKey(alice).String()}
		early, late := makeEvent(sender, 1059, 200, "early", to...), makeEvent(sender, 1059, 200, "late", to...)
		kept, mention := makeEvent(sender, 1059, 200, "kept", to...), makeEvent(sender, 1, 100, "", to...)
		others := makeEvent(sender, 1059, 200, "", to[:2]...)
		deletion := makeEvent(alice, 5, 100, "", "e", early.ID.String(), "e", late.ID.String(),
			"e", mention.ID.String(), "e", others.ID.String())
		forged := makeEvent(otherAuthor, 5, 300, "", "e", kept.ID.String(), "p", makePubKey(alice).String())
		r.expectOutcome(Stored, early, kept, mention, others, deletion, forged)
		for range 2 {
			r.expectContents(kept, mention, others, deletion, forged)
			r.expectOutcome(Deleted, early, late)
			r.reopen()
		}
	})
}

func TestADeletedGiftWrapThatACrashLeftInTheDBStaysDeleted(t *testing.T) {
	runInBothRoles(t, func(t *testing.T, r *testStore) {
		wrap := makeEvent(bob, 1059, 100, "", "p", makePubKey(alice).String())
		deletion := makeEvent(alice, 5, 101, "", "e", wrap.ID.String())
		fixture.Check(t, r.db.Write([]disk.Record{{Seq: 1, JSON: wrap.JSON}, {Seq: 2, JSON: deletion.JSON}}, nil))
		r.reopen()
		r.expectContents(deletion)
	})
}

func TestAnExpiredDeletionStaysInForceOnAnArchive(t *testing.T) {
	r := openTestStore(t, RoleArchive, 0)
	note := makeEvent(alice, 1, 100, "")
	r.expectOutcome(Stored, note, makeEvent(alice, 5, 101, "", "e", note.ID.String(), "expiration", fmt.Sprint(startTime+1)))
	r.clock.Add(1)
	for range 3 {
		r.expectOutcome(Deleted, note)
		r.expectContents()
		r.reopen()
	}
}

func TestSupersedeAppliesAnEventWithoutStoringIt(t *testing.T) {
	r := openTestStore(t, RoleCache, 1<<20)
	old, current, note := makeEvent(alice, 0, 100, ""), makeEvent(alice, 0, 101, ""), makeEvent(alice, 1, 100, "")
	r.expectOutcome(Stored, note, old)
	r.Supersede(current)
	r.Supersede(makeEvent(alice, 5, 101, "", "e", note.ID.String()))
	r.expectContents()
	if !r.IsObsolete(old) || !r.IsObsolete(note) || r.IsObsolete(current) || r.ReplayableFrom() != 2 {
		t.Fatalf("obsolete: %v %v %v; replayable from %d", r.IsObsolete(old), r.IsObsolete(note), r.IsObsolete(current), r.ReplayableFrom())
	}
	r.expectOutcome(Stored, current)
}

func TestRealEventsAreFoundByEachOfTheirTags(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	r.clock.Store(1)
	for _, e := range fixture.RealEvents(t) {
		r.insert(e)
	}
	r.reopen()
	for _, h := range r.Scan(nil, 0, 500) {
		for name, value := range h.Event.Tags() {
			f := nostr.ByIDs(h.Event.ID)
			f.Tags = []nostr.TagValues{{Name: name, Values: []string{value}}}
			r.expectResult(f, nil, h.Event)
		}
	}
}

func TestReadersSeeEachStableEventOnceDuringWrites(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	const stableCount = 2*eachBatchLength + 100
	for i := range stableCount {
		r.expectOutcome(Stored, makeEvent(alice, 1, int64(i/5), strconv.Itoa(i), "t", "x"))
	}
	r.expectOutcome(Stored, makeEvent(bob, 0, 0, ""))
	var readers sync.WaitGroup
	for range 2 {
		readers.Go(func() {
			tagged, profile := fixture.Filter(`{"#t":["x"]}`), fixture.Filter(`{"kinds":[0]}`)
			for range 10 {
				actual := slices.DeleteFunc(slices.Collect(r.Each(&tagged, nil)), func(e *nostr.Event) bool { return e.Kind == 0 })
				versions, _ := r.Query(nil, &profile, nil)
				if len(actual) != stableCount || len(slices.Compact(actual)) != stableCount || len(versions) != 1 {
					t.Errorf("saw %d of %d notes and %d profiles", len(actual), stableCount, len(versions))
				}
			}
		})
	}
	for i := range int64(1000) {
		r.expectOutcome(Stored, makeEvent(bob, 0, 1+i, "", "t", "x"))
	}
	readers.Wait()
}

func TestReadersSeeOneWholeVersionWhileALongListIsReplaced(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	var follows []string
	for i := range 4 * maxWorkPerLock {
		follows = append(follows, "p", makePubKey(i).String())
	}
	r.expectOutcome(Stored, makeEvent(alice, 3, 0, "", follows...))
	var reader sync.WaitGroup
	var stop atomic.Bool
	defer reader.Wait()
	defer stop.Store(true)
	reader.Go(func() {
		for i := 0; !stop.Load(); i++ {
			followers := fixture.Filter(`{"#p":["%s"]}`, makePubKey(i%maxWorkPerLock))
			for _, f := range []nostr.Filter{followers, nostr.All(), fixture.Filter(`{"kinds":[3],"authors":["%s"]}`, makePubKey(alice))} {
				if versions, _ := r.Query(nil, &f, nil); len(versions) != 1 || r.count([]nostr.Filter{f}, nil) != 1 || r.Stats().Events != 1 {
					t.Errorf("%v: %d versions, or a wrong count", f, len(versions))
					return
				}
			}
		}
	})
	for i := range int64(50) {
		r.expectOutcome(Stored, makeEvent(alice, 3, 1+i, "", follows...))
	}
}

func TestIDsWhoseHashesCollideStayApart(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	a, b := *makeEvent(alice, 1, 1, ""), *makeEvent(alice, 1, 2, "")
	seen := map[uint32]nostr.ID{}
	for i, found := 0, false; !found; i++ {
		b.ID = nostr.ID{byte(i), byte(i >> 8), byte(i >> 16)}
		a.ID, found = seen[r.contents.hash.getIDKey(&b.ID)]
		seen[r.contents.hash.getIDKey(&b.ID)] = b.ID
	}
	for _, pair := range [][2]*nostr.Event{{&a, &b}, {&b, &a}} {
		r.expectOutcome(Stored, &a, &b)
		r.Remove(pair[0].ID)
		r.expectResult(nostr.ByIDs(a.ID, b.ID), nil, pair[1])
		r.Remove(pair[1].ID)
	}
}
