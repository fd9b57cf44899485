package cache

import (
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// makeLargeDeletion names target and 5,000 ids that do not exist.
func makeLargeDeletion(target *nostr.Event, extraTags ...string) *nostr.Event {
	tags := append([]string{"e", target.ID.String()}, extraTags...)
	for i := range 5000 {
		tags = append(tags, "e", fmt.Sprintf("%.56s%08x", target.ID.String(), i))
	}
	return makeEvent(alice, nostr.KindDeletion, 2, "", tags...)
}

func TestAFullArchiveAppliesLargeDeletionsWithinItsBudget(t *testing.T) {
	const budget = 1 << 20
	r := openTestStore(t, RoleArchive, budget)
	var notes []*nostr.Event
	for i := range 4000 {
		notes = append(notes, makeEvent(alice, 1, 1, strconv.Itoa(i)))
	}
	for slices.Contains(fixture.Must(r.Commit(notes)), Stored) { // one commit overestimates its cost
	}
	r.expectOutcome(Full, notes[len(notes)-1])
	for _, target := range notes[:30] {
		r.insert(makeLargeDeletion(target))
	}
	if used := r.Stats().Bytes; used > budget {
		t.Errorf("the archive takes %d bytes, over its budget of %d", used, budget)
	}
	r.expectOutcome(Stored, makeEvent(alice, nostr.KindDeletion, 2, "", "e", notes[30].ID.String()))
	r.reopen()
	r.expectOutcome(Deleted, notes[:31]...)
}

func TestExpiredDeletionsAreBoundedInMemoryAndOnDisk(t *testing.T) {
	const budget = 8 << 20
	r := openTestStore(t, RoleArchive, budget)
	var notes []*nostr.Event
	for i := range 40 {
		notes = append(notes, makeEvent(alice, 1, 1, strconv.Itoa(i)))
		r.expectOutcome(Stored, notes[i], makeLargeDeletion(notes[i], "expiration", fmt.Sprint(r.clock.Load()+1)))
		r.clock.Add(1)
	}
	r.expectOutcome(Deleted, notes...)
	r.reopen()
	r.expectOutcome(Deleted, notes...)
	if used, recordCount := r.Stats().Bytes, len(slices.Collect(r.db.Records())); used > budget/5 || recordCount > 1 {
		t.Errorf("expired deletions take %d of %d bytes and %d records", used, budget, recordCount)
	}
}

func TestAVersionStaysSupersededAfterItsSuccessorIsRemoved(t *testing.T) {
	r := openTestStore(t, RoleArchive, 0)
	deleted, expired := makeEvent(alice, 0, 2, ""), makeEvent(alice, article, 2, "", "d", "a:b", "expiration", fmt.Sprint(startTime+1))
	r.expectOutcome(Stored, deleted, expired, makeEvent(alice, nostr.KindDeletion, 3, "", "e", deleted.ID.String()))
	r.clock.Add(1)
	for range 3 {
		r.expectOutcome(Superseded, makeEvent(alice, 0, 1, ""), makeEvent(alice, article, 1, "", "d", "a:b"))
		r.reopen()
	}
	r.expectOutcome(Stored, makeEvent(alice, 0, 3, ""), makeEvent(alice, article, 3, "", "d", "a:b"))
}
