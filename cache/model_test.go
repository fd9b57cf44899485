package cache

import (
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// model is a store that keeps slices and scans them.
type model struct {
	archive   bool
	now       int64
	events    []*nostr.Event // in order of arrival
	deletions []*nostr.Event
	marks     map[nostr.ID]ArchiveSet
	removed   []*nostr.Event // on an archive: those deleted or expired, which still supersede older versions
}

func hasTag(e *nostr.Event, name, value string) bool {
	return (&nostr.TagValues{Name: name, Values: []string{value}}).MatchAny(e)
}

func isDeletedBy(e, by *nostr.Event) bool {
	own := e.PubKey == by.PubKey || e.Kind == nostr.KindGiftWrap && hasTag(e, "p", by.PubKey.String())
	if by.Kind == nostr.KindVanish {
		return own && e.Kind != nostr.KindVanish && e.CreatedAt <= by.CreatedAt && hasTag(by, "relay", ownURL)
	}
	if !own || e.Kind == nostr.KindDeletion || e.Kind == nostr.KindVanish {
		return false
	}
	a, ok := e.Address()
	return hasTag(by, "e", e.ID.String()) ||
		ok && e.CreatedAt <= by.CreatedAt && hasTag(by, "a", formatAddress(a.Kind, int(e.PubKey[2]), a.D))
}

func (m *model) drop(gone func(*nostr.Event) bool) { m.events = slices.DeleteFunc(m.events, gone) }

func (m *model) remove(gone func(*nostr.Event) bool) {
	for _, e := range m.events {
		if m.archive && gone(e) {
			m.removed = append(m.removed, e)
		}
	}
	m.drop(gone)
}

func (m *model) insert(e *nostr.Event, marks ArchiveSet) Outcome {
	a, hasAddress := e.Address()
	sameAddress := func(other *nostr.Event) bool {
		b, _ := other.Address()
		return hasAddress && other.Kind == e.Kind && a == b
	}
	switch {
	case e.Expiration() <= m.now:
		return Expired
	case e.Kind.Ephemeral():
		return Ephemeral
	case slices.Contains(fixture.IDs(m.events), e.ID):
		m.marks[e.ID] |= marks
		return Duplicate
	case slices.ContainsFunc(m.deletions, func(by *nostr.Event) bool { return isDeletedBy(e, by) }):
		return Deleted
	case slices.ContainsFunc(slices.Concat(m.events, m.removed), func(h *nostr.Event) bool { return sameAddress(h) && nostr.NewestFirst(h, e) < 0 }):
		return Superseded
	}
	m.drop(sameAddress)
	if isDeletionKind(e.Kind) {
		m.remove(func(h *nostr.Event) bool { return isDeletedBy(h, e) })
		m.deletions = append(m.deletions, e)
	}
	m.events, m.marks[e.ID] = append(m.events, e), marks
	return Stored
}

func (m *model) advance() {
	m.now++
	m.remove(func(e *nostr.Event) bool { return e.Expiration() <= m.now })
}

func (m *model) restart() {
	m.deletions = slices.DeleteFunc(slices.Clone(m.events), func(e *nostr.Event) bool { return !isDeletionKind(e.Kind) })
	for id := range m.marks {
		m.marks[id] = 3
	}
}

func (m *model) matches(filters []nostr.Filter, v *View) (matches []*nostr.Event) {
	for _, e := range m.events {
		isVisible := v == nil || (!v.Private.Has(e.Kind) || e.Involves(v.Keys)) && (v.Archives == 0 || v.Archives&m.marks[e.ID] != 0)
		if isVisible && nostr.MatchAny(filters, e) {
			matches = append(matches, e)
		}
	}
	slices.SortFunc(matches, nostr.NewestFirst)
	return matches
}

// generator draws events and filters from few enough values that they often match.
type generator struct {
	*rand.Rand
	authors, seconds int
	history          []*nostr.Event
}

func pick[T any](d *generator, values ...T) T { return values[d.IntN(len(values))] }

func drawList[T any](d *generator, draw func() T) []T {
	values := make([]T, pick(d, 1, 1, 2, 3, 20))
	for i := range values {
		values[i] = draw()
	}
	return values
}

func (d *generator) drawAuthor() int             { return min(d.IntN(d.authors), d.IntN(d.authors)) }
func (d *generator) drawKey() nostr.PubKey       { return makePubKey(d.drawAuthor()) }
func (d *generator) drawTime() int64             { return int64(d.IntN(d.seconds)) * 100 }
func (d *generator) drawTopic() string           { return strconv.Itoa(min(d.IntN(12), d.IntN(12))) }
func (d *generator) drawPastEvent() *nostr.Event { return pick(d, d.history...) }
func (d *generator) drawKind() (k nostr.Kind) {
	return pick[nostr.Kind](d, 1, 1, 1, 1, 7, 7, 0, 4, 1059, article, 20001)
}

func (d *generator) drawEvent(now int64) *nostr.Event {
	by, kind, at := d.drawAuthor(), d.drawKind(), d.drawTime()
	var tags []string
	for range d.IntN(5) {
		tags = append(tags, pick(d, []string{"t", d.drawTopic()}, []string{"topic", d.drawTopic()},
			[]string{"d", d.drawTopic()}, []string{"p", d.drawKey().String()})...)
	}
	switch roll := d.IntN(400); {
	case roll < 20:
		return d.drawPastEvent()
	case roll < 40:
		target := d.drawPastEvent()
		by, kind, tags = pick(d, by, int(target.PubKey[2])), nostr.KindDeletion, []string{"e", target.ID.String()}
	case roll < 46:
		kind, tags = nostr.KindDeletion, []string{"a", pick(d, formatAddress(0, by, ""), formatAddress(article, d.drawAuthor(), d.drawTopic()))}
	case roll < 48:
		kind, at, tags = nostr.KindVanish, at/3, []string{"relay", pick(d, ownURL, "wss://other.example")}
	}
	if d.IntN(12) == 0 && !isDeletionKind(kind) {
		tags = append(tags, "expiration", strconv.FormatInt(now+d.Int64N(3), 10))
	}
	e := makeEvent(by, kind, at, strconv.Itoa(len(d.history)), tags...)
	d.history = append(d.history, e)
	return e
}

func (d *generator) drawFilter() nostr.Filter {
	f := nostr.All()
	for range d.IntN(4) {
		switch d.IntN(9) {
		case 0:
			f.IDs = drawList(d, func() nostr.ID { return d.drawPastEvent().ID })
		case 1, 2:
			f.Authors = drawList(d, d.drawKey)
		case 3:
			f.Kinds = drawList(d, d.drawKind)
		case 4:
			f.Tags = append(f.Tags, nostr.TagValues{Name: pick(d, "t", "topic"), Values: drawList(d, d.drawTopic)})
		case 5:
			f.Tags = append(f.Tags, nostr.TagValues{Name: "p", Values: drawList(d, func() string { return d.drawKey().String() })})
		case 6:
			f.AllOf = []nostr.TagValues{{Name: "t", Values: []string{d.drawTopic(), d.drawTopic()}}}
		case 7:
			f.Since = d.drawTime()
		case 8:
			f.Until = d.drawTime()
		}
	}
	f.Limit = pick(d, nostr.NoLimit, 0, 1, 10, 100)
	f.Normalize()
	return f
}

func (d *generator) drawView() *View {
	private := pick(d, nostr.KindSet{}, nostr.KindSet{All: true}, nostr.KindSet{Kinds: []nostr.Kind{4, 1059}})
	return pick(d, nil, &View{Private: private, Keys: pick(d, nil, drawList(d, d.drawKey)), Archives: pick[ArchiveSet](d, 0, 1, 3)})
}

func compareReads(t *rapid.T, d *generator, r *testStore, m *model) {
	for range 15 {
		filters, v := []nostr.Filter{d.drawFilter(), d.drawFilter()}[:1+d.IntN(2)], d.drawView()
		if actual, expected := r.count(filters, v), len(m.matches(filters, v)); actual != expected {
			t.Fatalf("count of %v for %+v: %d, expected %d", filters, v, actual, expected)
		}
		all := m.matches(filters[:1], v)
		expected := all[:min(len(all), getLimit(&filters[0]))]
		r.expectResult(filters[0], v, expected...)
		actual, more := r.Query(nil, &filters[0], v)
		if !slices.Equal(fixture.IDs(actual), fixture.IDs(expected)) || more != (len(all) > len(expected)) {
			t.Fatalf("%v for %+v: %d events and more=%v, expected %d of %d", filters[0], v, len(actual), more, len(expected), len(all))
		}
	}
	var arrived []*nostr.Event
	for page := r.Scan(nil, 0, 50); len(page) > 0; page = r.Scan(nil, page[len(page)-1].Seq, 50) {
		for _, h := range page {
			arrived = append(arrived, h.Event)
		}
	}
	if !slices.Equal(fixture.IDs(arrived), fixture.IDs(m.events)) {
		t.Fatalf("scanned %d events, expected the %d stored in order of arrival", len(arrived), len(m.events))
	}
}

func TestStoreAgreesWithANaiveOne(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		fixture.Check(t, err)
		m := &model{archive: rapid.IntRange(0, 4).Draw(t, "role") == 4, now: startTime, marks: map[nostr.ID]ArchiveSet{}}
		cfg, burst := Config{Dir: dir, Role: RoleCache}, 150
		if m.archive {
			cfg.Role, burst = RoleArchive, 8
		}
		r := newTestStore(t, cfg)
		defer func() { fixture.Check(t, r.Close()) }()
		d := &generator{Rand: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), history: []*nostr.Event{makeEvent(0, 1, 0, "")}}
		d.authors, d.seconds = pick(d, 2, 30), pick(d, 2, 40, 100_000)

		for _, step := range rapid.SliceOfN(rapid.IntRange(0, 9), 4, 10).Draw(t, "steps") {
			switch {
			case step == 9:
				r.reopen()
				m.restart()
			case step == 8:
				r.clock.Add(1)
				m.advance()
			case step == 7:
				for _, h := range r.Evict(r.Stats().Bytes / 3) {
					m.drop(func(e *nostr.Event) bool { return e.ID == h.Event.ID })
				}
			case step == 6 && !m.archive:
				for range 40 {
					id, marks := d.drawPastEvent().ID, pick[ArchiveSet](d, 1, 2, 3)
					r.Unmark(id, marks)
					m.marks[id] &^= marks
					m.drop(func(e *nostr.Event) bool { return m.marks[e.ID] == 0 })
				}
			default:
				for range burst {
					e, marks := d.drawEvent(m.now), pick[ArchiveSet](d, 1, 2, 3)
					if m.archive {
						r.expectOutcome(m.insert(e, 0), e)
					} else if actual, expected := r.Put(e, Source{Archives: marks}, false), m.insert(e, marks); actual != expected {
						t.Fatalf("%s: %v, expected %v", e.JSON, actual, expected)
					}
				}
			}
			compareReads(t, d, r, m)
		}
		for _, e := range d.history {
			r.Remove(e.ID)
		}
		if stats := r.Stats(); stats.Events != 0 || stats.EventBytes != 0 || stats.IndexBytes > 3*sliceBytes*4 {
			t.Fatalf("an emptied store accounts for %+v", stats)
		}
	})
}
