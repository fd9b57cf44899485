package finder

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestEveryValueOfEveryTagIsMinedButNotTheContent(t *testing.T) {
	r := newTestFinder(t, "")
	r.putEvents(1, fixture.Event(fixture.Key(1), 7777, 1, "wss://content.org",
		[]string{}, []string{"x", `],"content":`, "https://web.org"}, []string{"e", "id", "", "\tWS://a.org"}))
	r.putEvents(1, fixture.Event(fixture.Key(2), 1, 1, "wss://content.org", []string{"t", "a:/b"}))
	r.expectCandidates("ws://a.org 1")
}

func TestRelaysAreRankedByDistinctAuthors(t *testing.T) {
	r := newTestFinder(t, "")
	start := r.getTime().UTC()
	for range 5 {
		r.storeNote(1, "wss://a.org", "wss://A.org/", "wss://b.org", "ws://localhost")
	}
	r.advanceClock(3 * time.Hour)
	r.storeNote(2, "wss://b.org:443")
	r.expectCandidates("wss://b.org 2", "wss://a.org 1")
	if c := r.Candidates()[0]; c.FirstSeen != start || c.LastSeen != start.Add(3*time.Hour) || !slices.Equal(c.Sources, []string{"local"}) {
		t.Errorf("got %+v", c)
	}
	r.expectCount("private URLs", r.metrics.dropped[dropPrivate], 5)
	fixture.Check(r.tb, testutil.GatherAndCompare(r.registry, strings.NewReader(`
# HELP service_counter The finder's totals: candidates added to the list, and requests to API sources.
# TYPE service_counter counter
service_counter{name="apis_queried"} 0
service_counter{name="candidates_found"} 2
`), "service_counter"))
	if n, _ := testutil.GatherAndCount(r.registry, "cycle_duration_seconds"); n != 1 {
		t.Error("cycle_duration_seconds is missing")
	}
}

func TestAFinderThatReplacesAnotherCarriesOnItsMetrics(t *testing.T) {
	r := newTestFinder(t, "")
	r.storeNote(1, "wss://a.org")
	r.runCycle()
	next, err := New(r.cfg, Options{Store: r.store, Metrics: r.registry})
	fixture.Check(r.tb, err)
	r.expectCount("found", next.metrics.found, 1)
}

func TestACandidateNamesTheArchivesThatServedIt(t *testing.T) {
	r := newTestFinder(t, "")
	r.archives = []Archive{{"one", 1}, {"two", 2}}
	r.putEvents(3, r.newEvent(1, 1, "wss://both.org"))
	r.putEvents(2, r.newEvent(1, 1, "wss://a.org"))
	r.expectCandidates("wss://both.org 1", "wss://a.org 1")
	if got := r.Candidates(); fmt.Sprint(got[0].Sources, got[1].Sources) != "[one two] [two]" {
		t.Errorf("got %+v", got)
	}
}

func TestMiningIsNoAccess(t *testing.T) {
	r := newTestFinder(t, "")
	e := r.newEvent(1, 1, "wss://a.org")
	r.putEvents(1, e)
	before, _ := r.store.Get(e.ID)
	r.advanceClock(time.Hour)
	r.expectCandidates("wss://a.org 1")
	if after, _ := r.store.Get(e.ID); after.Accesses != before.Accesses || after.LastAccessed != before.LastAccessed {
		t.Errorf("%+v became %+v", before, after)
	}
}

func TestOneAuthorCannotFloodTheList(t *testing.T) {
	r := newTestFinder(t, "")
	r.storeNote(1, newURLs("bulk", 500)...)
	r.runCycle()
	r.restart()
	for _, url := range newURLs("drip", 100) {
		r.storeNote(1, url)
	}
	r.storeNote(2, "wss://honest.org")
	if got := len(r.runCycle()); got != r.cfg.MaxPerAuthor+1 {
		t.Fatalf("%d candidates", got)
	}
	r.expectCount("over the quota", r.metrics.dropped[dropAuthorQuota], 100)

	r.storeNote(2, "wss://bulk0.example.org")
	r.storeNote(1, "wss://next.org", "wss://too-many.org")
	if got := len(r.runCycle()); got != r.cfg.MaxPerAuthor+2 {
		t.Fatalf("%d candidates after a second author freed one place", got)
	}
}

func TestAnAuthorCannotSecondTheirOwnRelaysInPrivate(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.MaxPerAuthor = 3
	r.restart()
	for _, url := range newURLs("r", 20) {
		r.putEvents(1, r.newEvent(1, 4, url), r.newEvent(1, 1, url))
	}
	if got := len(r.runCycle()); got != 3 {
		t.Fatalf("%d candidates", got)
	}
}

func TestPrivateEventsCountAsOneAuthorAndNobodyIsNamed(t *testing.T) {
	r := newTestFinder(t, "")
	for key := range 5 {
		r.putEvents(1, r.newEvent(key, nostr.KindGiftWrap, "wss://inbox.org"), r.newEvent(key, 4, "wss://inbox.org"))
	}
	r.storeNote(9, "wss://public.org")
	r.expectCandidates("wss://inbox.org 1", "wss://public.org 1")
	output, _ := json.Marshal(r.Candidates())
	for key := range 10 {
		if strings.Contains(fmt.Sprint(string(output), r.readState()), fixture.Key(key).PubKey().String()[:16]) {
			t.Errorf("key %d is named", key)
		}
	}
}

func TestAFullListLosesItsWeakestOnDiskToo(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.MaxCandidates = 20
	r.restart()
	r.storeNote(100, "wss://popular.org")
	r.storeNote(101, "wss://popular.org")
	for key := range 10 {
		r.storeNote(key, newURLs(fmt.Sprint("k", key, "-"), 10)...)
		if got := r.runCycle(); len(got) > 20 || got[0].URL != "wss://popular.org" || len(r.readState()) != len(got)+1 {
			t.Fatalf("%d candidates led by %s, in %d records", len(got), got[0].URL, len(r.readState()))
		}
	}
	r.cfg.MaxCandidates = 1
	r.restart()
	r.expectCandidates("wss://popular.org 2")
	if len(r.readState()) != 2 {
		t.Errorf("%d records", len(r.readState()))
	}
}

func TestASketchIsExactForFewAuthorsAndCloseForMany(t *testing.T) {
	for _, n := range []int{0, 1, sketchSize - 1, 1000, 100_000} {
		var s sketch
		for i := range 2 * n {
			var key nostr.PubKey
			copy(key[:], fmt.Sprint(i%n))
			s.add(hashAuthor(1, &key))
		}
		if off := math.Abs(float64(s.count() - n)); len(s) > sketchSize || off > 0.2*float64(n) || (n < sketchSize && off > 0) {
			t.Errorf("%d authors counted as %d", n, s.count())
		}
	}
}

func TestMiningThatRunsOutOfTimeGoesOnInTheNextCycle(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.Events.BatchSize, r.cfg.Events.MaxRelayTime = 1, 1
	r.restart()
	for key := range 200 {
		r.storeNote(key, "wss://a.org")
	}
	cycles := 1
	for ; r.runCycle()[0].Authors < 200 && cycles <= 200; cycles++ {
		r.expectCount("mined", r.metrics.mined, r.Candidates()[0].Authors)
	}
	if cycles == 1 || cycles > 200 {
		t.Errorf("it took %d cycles", cycles)
	}
}

func TestRunKeepsUpWithTheStoreWhileTheListIsRead(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.Interval, r.archives = Duration(time.Millisecond), []Archive{{"one", 1}, {"two", 2}}
	r.restart()
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { r.Run(ctx) })
	for key := range 10 {
		r.putEvents(3, r.newEvent(key, 1, "wss://a.org"))
		fixture.WaitUntil(t, "the author is counted", func() bool {
			got := r.Candidates()
			return len(got) == 1 && got[0].Authors == key+1
		})
	}
}

func TestRealEventsYieldTheirPublicRelaysOnceEachWithoutDialling(t *testing.T) {
	r := newTestFinder(t, "")
	r.putEvents(1, fixture.RealEvents(t)...)
	spelled := regexp.MustCompile(`^(wss?://)@?([^/]+)(.*?)(%20)?$`)
	expected, private := map[string]bool{}, 0
	for _, stored := range r.store.Scan(nil, 0, math.MaxInt) {
		for tag := range stored.Event.AllTags() {
			for _, value := range tag {
				switch m := spelled.FindStringSubmatch(strings.TrimSpace(value)); {
				case m == nil:
				case privateHost(strings.Split(m[2], ":")[0]):
					private++
				case m[3] == "/":
					expected[m[1]+strings.ToLower(m[2])] = true
				default:
					expected[m[1]+strings.ToLower(m[2])+m[3]] = true
				}
			}
		}
	}
	if len(expected) < 40 || private == 0 {
		t.Fatalf("the events name only %d public and %d private relays", len(expected), private)
	}
	t.Logf("%d public relays, %d mentions of private ones", len(expected), private)
	for _, c := range r.runCycle() {
		if !expected[c.URL] {
			t.Errorf("%s is listed twice, or should not be", c.URL)
		}
		delete(expected, c.URL)
	}
	if len(expected) > 0 || len(r.network.lookups)+len(r.network.dials) > 0 {
		t.Errorf("missing %v, looked up %v, dialled %v", expected, r.network.lookups, r.network.dials)
	}
}
