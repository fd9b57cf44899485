package coveredcache

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// model is an archive that applies replacement and deletion, and a cache of it.
type model struct {
	*testCache
	random   *rand.Rand
	events   []*nostr.Event // the archive's, newest first
	everyID  []nostr.ID     // including those of removed events
	inFlight []Page
	hasGap   bool // the feed has missed an event since it went down
	pin      *Pin
}

var modelAuthors = []nostr.PubKey{{1}, {2}, {3}}

func pickRandom[T any](m *model, values ...T) T { return values[m.random.IntN(len(values))] }

func (m *model) drawFilter() nostr.Filter {
	if m.random.IntN(5) == 0 {
		filter := nostr.ByIDs(pickRandom(m, m.everyID...), pickRandom(m, m.everyID...))
		filter.Limit = 2
		return filter
	}
	return fixture.Filter(`{"limit":%d%s%s%s}`, pickRandom(m, 1, 3, 1000),
		pickRandom(m, "", `,"kinds":[0]`, `,"kinds":[1]`, `,"kinds":[0,1]`),
		pickRandom(m, "", fmt.Sprintf(`,"authors":[%q]`, pickRandom(m, modelAuthors...)), `,"#t":["x"]`),
		pickRandom(m, "", "", `,"since":20`, `,"until":30`))
}

func (m *model) queryArchive(filter *nostr.Filter) []*nostr.Event {
	matches := slices.DeleteFunc(slices.Clone(m.events), func(e *nostr.Event) bool { return !filter.Match(e) })
	return matches[:min(len(matches), filter.Limit)]
}

func (m *model) publishEvent() {
	author := pickRandom(m, modelAuthors...)
	draft := nostr.Draft{
		Kind: pickRandom[nostr.Kind](m, 0, 1, 1, 1), CreatedAt: m.random.Int64N(50),
		Content: fmt.Sprint(len(m.everyID), strings.Repeat("x", 2000)), Tags: [][]string{{"t", pickRandom(m, "x", "y")}},
	}
	removed := slices.IndexFunc(m.events, func(e *nostr.Event) bool { return draft.Kind == 0 && e.Kind == 0 && e.PubKey == author })
	if removed >= 0 {
		draft.CreatedAt = m.events[removed].CreatedAt + 1
	} else if i := m.random.IntN(5*len(m.events) + 1); i < len(m.events) && m.events[i].Kind == 1 {
		removed, author = i, m.events[i].PubKey
		draft.Kind, draft.Tags = nostr.KindDeletion, [][]string{{"e", m.events[i].ID.String()}}
	}
	if removed >= 0 {
		m.events = slices.Delete(m.events, removed, removed+1)
	}
	e := draft.Unsigned(author)
	m.events, m.everyID = append(m.events, e), append(m.everyID, e.ID)
	slices.SortFunc(m.events, nostr.NewestFirst)
	if m.GetFeedState(0).IsUp {
		m.ApplyFeed(0, []*nostr.Event{e})
	} else {
		m.hasGap = true
	}
}

func (m *model) beginFetch() {
	filter := m.drawFilter()
	page := m.newPage(filter, m.queryArchive(&filter)...)
	if filter.IDs == nil && len(page.Events) == filter.Limit {
		page.Proof.Since = page.Events[filter.Limit-1].CreatedAt + 1
	}
	m.inFlight = append(m.inFlight, page)
}

func (m *model) runStep() {
	switch n := m.random.IntN(100); {
	case n < 15:
		m.publishEvent()
	case n < 45:
		m.beginFetch()
	case n < 80 && len(m.inFlight) > 0:
		i := m.random.IntN(len(m.inFlight))
		m.Commit(0, m.inFlight[i])
		m.inFlight = slices.Delete(m.inFlight, i, i+1)
	case n < 88:
		m.Evict()
	case n < 90:
		m.pin.Set(m.queryArchive(new(m.drawFilter())))
	case n < 91:
		filter := m.drawFilter()
		filter.Limit = nostr.NoLimit
		m.Purge(&filter, 0)
	case n < 92:
		m.SuspendFeed(0)
	case n < 93:
		m.advanceClock(pickRandom(m, time.Second, journalSpan, maxAge/2))
	default:
		m.StartFeed(0, !m.hasGap)
		m.hasGap = false
	}
}

func TestEveryHitEqualsTheArchivesAnswer(t *testing.T) {
	var hitCount, evictionCount uint64
	for seed := range uint64(40) {
		m := &model{testCache: newTestCache(t, 96<<10), random: rand.New(rand.NewPCG(seed, 0))}
		m.pin = m.NewPin()
		m.publishEvent()
		for step := range 600 {
			m.runStep()
			filter := m.drawFilter()
			actual, hints := m.Lookup(nil, newQuery(filter))
			if hints.Has(nostr.Incomplete) {
				continue
			}
			hitCount++
			expected := m.queryArchive(&filter)
			if !slices.Equal(fixture.IDs(actual), fixture.IDs(expected)) {
				t.Fatalf("seed %d, step %d, filter %v: ids %v, expected %v", seed, step, filter, fixture.IDs(actual), fixture.IDs(expected))
			}
			if filter.Limit++; hints == nostr.Finish && len(m.queryArchive(&filter)) > len(actual) {
				t.Fatalf("seed %d, step %d, filter %v: Finish, but the archive has more", seed, step, filter)
			}
		}
		evictionCount += m.store.Stats().Evictions
	}
	if hitCount < 2000 || evictionCount < 2000 {
		t.Errorf("only %d hits and %d evictions were exercised", hitCount, evictionCount)
	}
}
