package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
	"github.com/perch/perch/test/workload"
)

// checkedDeployment is an archive, its edge, and the answers that any node must give for their events.
type checkedDeployment struct {
	t             *testing.T
	archive, edge *harness.Process
	checks        []func(where string, c *testclient.Client)
}

// addExpectation adds an answer, in its order, to those that checkNode asserts.
func (ch *checkedDeployment) addExpectation(description string, filters []nostr.Filter, expected ...*nostr.Event) {
	ch.checks = append(ch.checks, func(where string, c *testclient.Client) {
		for _, state := range []string{"cold", "warm"} {
			actual := c.Query(filters...)
			expectComplete(ch.t, fmt.Sprintf("%s, %s at %s", description, state, where), actual, expected...)
			if len(filters) == 1 && !slices.IsSortedFunc(actual.Events, nostr.NewestFirst) {
				ch.t.Errorf("%s, %s at %s: out of order", description, state, where)
			}
		}
	})
}

func (ch *checkedDeployment) checkNode(where string, node *harness.Process) {
	c := node.Dial()
	for _, check := range ch.checks {
		check(where, c)
	}
}

func TestProtocolEdgeCasesHoldOnEveryNodeAndAcrossRestarts(t *testing.T) {
	t.Parallel()
	ch := &checkedDeployment{t: t, archive: harness.StartProcess(t)}
	ch.edge = startEdge(t, ch.archive.URL)
	writer, authors := ch.edge.Dial(), 0
	// Each case has an author, whom the edge covers before the writes, so that its feed must keep it right.
	begin := func() (*nostr.SecretKey, func(conditions ...string) []nostr.Filter) {
		authors++
		author := fixture.Key(authors)
		expectComplete(t, "before any write", writer.Query(newAuthorFilter(author)))
		return author, func(conditions ...string) (filters []nostr.Filter) {
			for _, condition := range conditions {
				filters = append(filters, fixture.Filter(`{"authors":["%s"],%s}`, author.PubKey(), condition))
			}
			return filters
		}
	}
	publishInOrder := func(events ...*nostr.Event) {
		for _, e := range events {
			writer.Publish(e)
		}
	}
	const T = baseTime

	author, by := begin()
	atT := fixture.Event(author, 1, T, "")
	publishInOrder(fixture.Event(author, 1, T-1, ""), atT, fixture.Event(author, 1, T+1, ""))
	ch.addExpectation("since and until both T", by(fmt.Sprintf(`"since":%d,"until":%[1]d`, T)), atT)
	ch.addExpectation("an empty list beside an ordinary filter", []nostr.Filter{fixture.Filter(`{"authors":[]}`), nostr.ByIDs(atT.ID)}, atT)

	author, by = begin()
	var sameSecond []*nostr.Event
	for i := range 8 {
		sameSecond = append(sameSecond, fixture.Event(author, 1, T, fmt.Sprint(i)))
	}
	reaction := fixture.Event(author, 7, T-1, "+")
	writer.MustPublish(append(sameSecond, reaction)...)
	slices.SortFunc(sameSecond, func(a, b *nostr.Event) int { return a.ID.Compare(b.ID) })
	ch.addExpectation("one second cut by a limit", by(`"limit":3`), sameSecond[:3]...)
	ch.addExpectation("a limit for each filter", by(`"kinds":[1],"limit":1`, `"kinds":[7],"limit":1`), sameSecond[0], reaction)
	ch.addExpectation("a limit of nothing", by(`"limit":0`))

	for _, lowerFirst := range []bool{true, false} {
		author, by = begin()
		pair := []*nostr.Event{fixture.Event(author, 0, T, "a"), fixture.Event(author, 0, T, "b")}
		slices.SortFunc(pair, func(a, b *nostr.Event) int { return a.ID.Compare(b.ID) })
		ch.addExpectation("two profiles in one second", by(`"kinds":[0]`), pair[0])
		if !lowerFirst {
			slices.Reverse(pair)
		}
		publishInOrder(pair...)
	}

	author, by = begin()
	empty, named := fixture.Event(author, 30023, T+1, "", []string{"d", ""}, []string{"d", "x"}), fixture.Event(author, 30023, T, "", []string{"d", "x"})
	publishInOrder(fixture.Event(author, 30023, T, ""), named, empty)
	ch.addExpectation("no d tag is an empty one, and only the first counts", by(`"kinds":[30023]`), empty, named)

	author, by = begin()
	article := func(d string, at int64) *nostr.Event { return fixture.Event(author, 30023, at, "", []string{"d", d}) }
	address := func(d string) []string { return []string{"a", fmt.Sprintf("30023:%s:%s", author.PubKey(), d)} }
	unaffected, note := article("other", T-1), fixture.Event(author, 1, T-1, "")
	publishInOrder(unaffected, note, article("gone", T-2), fixture.Event(author, nostr.KindDeletion, T, "", address("back"), address("gone")),
		article("back", T-1), article("back", T+1), article("gone", T-1),
		fixture.Event(fixture.Key(0), nostr.KindDeletion, T+5, "", address("other"), []string{"e", note.ID.String()}))
	ch.addExpectation("an address deleted at T, and another author's deletion", by(`"kinds":[1,30023]`), article("back", T+1), unaffected, note)

	author, by = begin()
	if v := writer.Publish(fixture.Event(author, 1, T, "", []string{"-"})); v.Prefix() != nostr.PrefixAuthRequired {
		t.Errorf("a protected event from nobody in particular got %+v", v)
	}
	ch.addExpectation("a protected event", by(`"kinds":[1]`))

	follows := workload.Large(workload.Config{Seed: 1, Newest: T}, 1)[0]
	writer.MustPublish(follows)
	ch.addExpectation("a follow list of 450 kB", []nostr.Filter{fixture.Filter(`{"kinds":[3]}`)}, follows)
	ch.addExpectation("NDK's probe", []nostr.Filter{fixture.Filter(`{"kinds":[99999],"limit":0}`)})

	ch.checkNode("the archive", ch.archive)
	ch.checkNode("the edge that was written to", ch.edge)
	ch.checkNode("a new edge", startEdge(t, ch.archive.URL))
	ch.archive.Restart()
	ch.edge.Restart()
	ch.checkNode("the restarted archive", ch.archive)
	ch.checkNode("the restarted edge", ch.edge)
}

func TestAnEventIsNotServedFromAnyCacheOnceItHasExpired(t *testing.T) {
	t.Parallel()
	author, archive := fixture.Key(1), harness.StartProcess(t)
	v := openUserSession(t, startEdge(t, archive.URL), nil)
	var expiry time.Time
	var e *nostr.Event
	fixture.WaitUntil(t, "the edge has served an event before its expiry", func() bool {
		expiry = time.Now().Add(2 * time.Second).Truncate(time.Second)
		e = fixture.Event(author, 1, baseTime, "", []string{"expiration", fmt.Sprint(expiry.Unix())})
		return v.socket.Publish(e).Accepted && slices.Contains(fixture.IDs(v.readByREQ(newAuthorFilter(author)).Events), e.ID)
	})
	time.Sleep(time.Until(expiry))
	expectComplete(t, "the archive", archive.Dial().Query(newAuthorFilter(author)))
	for _, method := range listReadMethods("") {
		for _, f := range []nostr.Filter{nostr.ByIDs(e.ID), newAuthorFilter(author)} {
			if (f.IDs != nil || !method.onlyIDs) && method.read(v, f).countEvents() != 0 {
				t.Errorf("%s still shows it for %s", method.name, f.AppendJSON(nil))
			}
		}
	}
}
