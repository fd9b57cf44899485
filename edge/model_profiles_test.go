package edge_test

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

const (
	kindDirectMessage   nostr.Kind = 4
	kindChannelMetadata nostr.Kind = 41
	kindSignerRequest   nostr.Kind = 24133
	kindBarrier         nostr.Kind = 29999 // published by waitForFeedBarrier

	// One query in queryErrorPeriod fails at each archive.
	queryErrorPeriod = 20
)

var relayProfiles = map[string]func() mockrelay.Options{
	"strfry": mockrelay.Strfry, "khatru": mockrelay.Khatru,
	"nostr-rs-relay": mockrelay.NostrRsRelay, "nostream": mockrelay.Nostream,
}

// profileSimulation is a simulation whose archives follow real relays and fail some queries, and whose
// writes and filters include the inputs on which relays differ. Its readers are anonymous.
type profileSimulation struct {
	*simulation
	profiles                       []mockrelay.Options
	completeCount, incompleteCount int
}

func TestNoCompleteAnswerIsWrongWithRealRelayProfiles(t *testing.T) {
	seedCount, writeCount, stepCount := uint64(1), 120, 60
	soak := os.Getenv("PERCH_SOAK") != ""
	if soak {
		seedCount, writeCount, stepCount = 4, modelEvents, 600
	}
	names := slices.Sorted(maps.Keys(relayProfiles))
	var setups [][]string
	for i, name := range names {
		setups = append(setups, []string{name})
		for _, other := range names[i:] {
			if other != name || soak {
				setups = append(setups, []string{name, other})
			}
		}
	}
	for index, setup := range setups {
		for seed := range seedCount {
			t.Run(fmt.Sprintf("%s, seed %d", strings.Join(setup, " and "), seed), func(t *testing.T) {
				t.Parallel()
				sim := newProfileSimulation(t, seed<<8+uint64(index), setup)
				sim.startEdges(1, writeCount)
				var previous nostr.Filter
				for i := range stepCount {
					sim.applyRandomStep()
					if i%3 != 2 { // every third query is a repeat, which can hit after the step's change
						previous = sim.filter()
					}
					sim.compare(previous)
				}
				failedCount := 0
				for _, a := range sim.archives {
					failedCount += a.Counters().FailedQueries
				}
				t.Logf("complete %d %v, incomplete or refused %d, failed at the archives %d", sim.completeCount, sim.statuses, sim.incompleteCount, failedCount)
				if sim.completeCount < 4*sim.incompleteCount {
					t.Error("fewer than 80% of the answers were complete")
				}
				if sim.statuses[edge.Hit] == 0 || sim.statuses[edge.Miss] == 0 || failedCount == 0 {
					t.Error("the run did not exercise hits, misses and query errors")
				}
			})
		}
	}
}

func newProfileSimulation(t *testing.T, seed uint64, names []string) *profileSimulation {
	sim := &profileSimulation{}
	for i, name := range names {
		options := relayProfiles[name]()
		// Scale the profile to a small, fast run. Operators exempt an edge from the rate limit.
		options.FeedDelay, options.MaxMessages = min(options.FeedDelay, time.Millisecond), 0
		if options.PageCap > 0 {
			options.PageCap = modelCap
			options.Info.Limitation.MaxLimit = min(options.Info.Limitation.MaxLimit, modelCap)
		}
		if !options.PrivateKinds.Empty() { // a restricted kind that the edge is not configured with
			options.PrivateKinds.Kinds = append(options.PrivateKinds.Kinds, kindWallet)
		}
		options.FailQuery = newErrorInjector(rand.New(rand.NewPCG(seed, uint64(2+i))))
		sim.profiles = append(sim.profiles, options)
	}
	sim.simulation = newSimulation(t, seed, sim.profiles)
	sim.write, sim.filter, sim.compare = sim.writeAnyEvent, sim.generateAnyFilter, sim.compareIfComplete
	return sim
}

func newErrorInjector(random *rand.Rand) func(mockrelay.Request) string {
	var mu sync.Mutex
	return func(mockrelay.Request) string {
		mu.Lock()
		defer mu.Unlock()
		if random.IntN(queryErrorPeriod) == 0 {
			return "database is locked"
		}
		return ""
	}
}

// writeAnyEvent makes one write in three an edge case.
func (sim *profileSimulation) writeAnyEvent() {
	author := sim.pickAuthor()
	d := nostr.Draft{Kind: 1, CreatedAt: sim.pickTimestamp(), Content: fmt.Sprint(len(sim.written))}
	d.Tags = [][]string{{"t", pick(sim.simulation, topics)}, {"p", sim.pickAuthor().String()}}
	switch sim.random.IntN(21) {
	case 0:
		d.Kind = kindSignerRequest
	case 1, 2:
		d.Kind = kindChannelMetadata
	case 3:
		d.Kind, d.Tags = 30023, append(d.Tags, pick(sim.simulation, [][]string{{"d", ""}, {"title", "no d tag"}}))
	case 4:
		d.Kind = pick(sim.simulation, []nostr.Kind{kindDirectMessage, kindWallet})
	case 5:
		d.CreatedAt = time.Now().Unix() + 120
	case 6:
		sim.addInvalidEvent(sim.signEvent(d, author))
		return
	default:
		sim.writeEvent()
		return
	}
	sim.addEvent(sim.signEvent(d, author))
}

// addInvalidEvent stores a corrupted copy of e at one archive.
func (sim *profileSimulation) addInvalidEvent(e *nostr.Event) {
	corruption := pick(sim.simulation, [][2]string{{`"]],"content"`, `",null]],"content"`}, {`"kind":1,`, `"kind":70000,`}})
	clear(sim.feedsApplied)
	pick(sim.simulation, sim.archives).AddRaw(strings.Replace(e.JSON, corruption[0], corruption[1], 1))
}

// generateAnyFilter makes half of the filters an edge case.
func (sim *profileSimulation) generateAnyFilter() nostr.Filter {
	f := sim.generateFilter()
	f.AllOf = nil // strfry and nostream refuse NIP-91
	// The wide lists are one value above khatru's limits.
	switch sim.random.IntN(16) {
	case 0:
		f.Kinds = []nostr.Kind{kindSignerRequest}
	case 1:
		f.Kinds = []nostr.Kind{kindChannelMetadata}
	case 2:
		f.Kinds = pick(sim.simulation, [][]nostr.Kind{{30023}, {0, 30023}})
		f.Tags = []nostr.TagValues{{Name: "d", Values: []string{""}}}
	case 3:
		f.Kinds = pick(sim.simulation, [][]nostr.Kind{{kindWallet}, {1, kindWallet}, {1, kindDirectMessage}})
	case 4:
		f.Kinds = []nostr.Kind{0, 1, 2, 3, 5, 6, 7, 8, 9, 16, 30023}
	case 5:
		for f.Authors = []nostr.PubKey{sim.pickAuthor()}; len(f.Authors) < 501; {
			f.Authors = append(f.Authors, hashIndex(len(f.Authors)))
		}
	case 6:
		values := []string{sim.pickAuthor().String()}
		for len(values) < 101 {
			values = append(values, hashIndex(len(values)).String())
		}
		f.Tags = []nostr.TagValues{{Name: "p", Values: values}}
	case 7:
		f.Since, f.Until = time.Now().Unix(), nostr.Forever
	}
	f.Normalize()
	return f
}

func hashIndex(index int) nostr.PubKey { return sha256.Sum256(fmt.Append(nil, index)) }

// compareIfComplete requires a complete answer to hold only events that an archive would serve,
// and to lack none up to its limit, except those that mayOmit allows.
func (sim *profileSimulation) compareIfComplete(f nostr.Filter) {
	c := connect(sim.t, sim.pickSyncedNode())
	defer c.Close()
	end, refusal := c.request("q", f)
	if refusal.Prefix == nostr.PrefixAuthRequired && slices.ContainsFunc(f.Kinds, sim.isRestrictedKind) {
		return
	}
	if refusal.Prefix != "" || !end.Complete() {
		sim.t.Logf("%.300v: incomplete %s", f, refusal.Prefix)
		sim.incompleteCount++
		return
	}
	sim.completeCount++
	sim.statuses[end.Cache]++

	// Barriers may arrive live. Those that an archive stores are older than every other event.
	isBarrier := func(e *nostr.Event) bool { return e.Kind == kindBarrier }
	received := c.getReceived("q")
	actual := slices.DeleteFunc(slices.Clone(received), isBarrier)
	actualIDs, permittedIDs := fixture.IDs(actual), fixture.IDs(sim.listPermitted(f))
	fail := func(format string, args ...any) {
		sim.t.Fatalf("%.300v, limit %d (%v): %s\nreceived %.8s", f, f.Limit, end.Cache, fmt.Sprintf(format, args...), actualIDs)
	}
	for _, e := range actual {
		if !slices.Contains(permittedIDs, e.ID) {
			fail("no archive serves %.8s (kind %d, created_at %d)", e.ID, e.Kind, e.CreatedAt)
		}
	}
	for len(actual) > f.Limit || !slices.Equal(actual, nostr.Union(slices.Clone(actual))) {
		// The edge fetches a private kind anonymously before it broadcasts it, so that can follow the barrier.
		if last := len(actual) - 1; !sim.isRestrictedKind(actual[last].Kind) || slices.Contains(actualIDs[:last], actualIDs[last]) {
			fail("the events exceed the limit, repeat or are out of order")
		}
		actual = actual[:len(actual)-1]
	}
	for _, e := range sim.listMatches(f) {
		if isBarrier(e) || slices.Contains(actualIDs, e.ID) || sim.mayOmit(f, e) {
			continue
		}
		if len(actual) < f.Limit || nostr.NewestFirst(e, actual[len(actual)-1]) < 0 || end.Hints.Has(nostr.Finish) {
			fail("%.8s (kind %d, created_at %d) is missing; hints %v", e.ID, e.Kind, e.CreatedAt, end.Hints.Words())
		}
	}
	if end.Hints.Has(nostr.More) && len(received) < f.Limit {
		fail("the hint is more, but the limit was not reached")
	}
}

// listPermitted returns the events that some archive sends for f. An archive that
// matches tag values as substrings applies no condition for an empty value.
func (sim *profileSimulation) listPermitted(f nostr.Filter) []*nostr.Event {
	if slices.ContainsFunc(sim.profiles, func(o mockrelay.Options) bool { return o.SubstringTagMatch }) {
		f.Tags = slices.DeleteFunc(slices.Clone(f.Tags), func(t nostr.TagValues) bool { return slices.Contains(t.Values, "") })
	}
	return sim.listMatches(f)
}

// mayOmit reports whether a complete answer to f may lack e, although an archive serves it.
func (sim *profileSimulation) mayOmit(f nostr.Filter, e *nostr.Event) bool {
	switch {
	case sim.isRestrictedKind(e.Kind): // an open archive does not make it public
		return true
	case e.Kind.Ephemeral(): // served only to a filter that names the kind or the id
		return f.Kinds == nil && f.IDs == nil
	}
	// Some archives ignore a deletion by address, which the edge applies.
	address, addressed := e.Address()
	return addressed && slices.ContainsFunc(sim.written, func(deletion *nostr.Event) bool {
		value, _ := deletion.Tag("a")
		target, ok := nostr.ParseAddress(value)
		return ok && deletion.Kind == nostr.KindDeletion && target == address && e.CreatedAt <= deletion.CreatedAt
	})
}

// isRestrictedKind reports whether the edge's defaults or an archive restrict kind.
func (sim *profileSimulation) isRestrictedKind(kind nostr.Kind) bool {
	return kind == kindDirectMessage || slices.ContainsFunc(sim.profiles, func(o mockrelay.Options) bool { return o.PrivateKinds.Has(kind) })
}
