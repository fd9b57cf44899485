package edge_test

import (
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestTheArchiveEvaluatesAnEmptyDBesideAuthorsOrIDs(t *testing.T) {
	missing := fixture.Event(alice, 30023, baseTime+2, "")
	empty := fixture.Event(bob, 30023, baseTime+1, "", []string{"d", ""})
	named := fixture.Event(alice, 30023, baseTime, "", []string{"d", "name"})
	byAuthors := nostr.All()
	byAuthors.Authors = []nostr.PubKey{alice.PubKey(), bob.PubKey()}
	for _, missingDIsEmpty := range []bool{false, true} {
		archive := mockrelay.Start(t, mockrelay.Options{MissingDIsEmpty: missingDIsEmpty})
		archive.Add(missing, empty, named)
		c := connect(t, startEdge(t, edge.Config{}, archive))
		for _, f := range []nostr.Filter{byAuthors, nostr.ByIDs(missing.ID, empty.ID, named.ID)} {
			f.Tags = []nostr.TagValues{{Name: "d", Values: []string{""}}}
			f.Normalize()
			c.expectQuery(f, edge.Bypass, archive.Matching(f)...)
		}
	}
}

func TestFinishIsOmittedWhenAnOlderMatchIsUncacheable(t *testing.T) {
	newest := makeNote(alice, baseTime+1, "")
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	archive.Add(newest, fixture.Event(alice, 41, baseTime, ""))
	c := connect(t, startEdge(t, edge.Config{}, archive))
	f := nostr.All()
	f.Authors, f.Limit = []nostr.PubKey{alice.PubKey()}, 10
	c.query(f)
	f.Limit = 1
	if answer := c.expectQuery(f, edge.Hit, newest); answer.Hints.Has(nostr.Finish) {
		t.Error("the hint is finish, but the archive has an older match of kind 41")
	}
}
