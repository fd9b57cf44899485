package soak_test

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

// retention is how long the model remembers an event that has gone. One that
// shows later is still an error, as an event that nobody wrote.
const retention = time.Minute

// write is an event that a client has sent. Between sent and acknowledged it
// may or may not be stored.
type write struct {
	event        *nostr.Event
	expires      time.Time // zero for never
	sent         time.Time
	acknowledged time.Time // zero until OK true
	// supersededBy is the write that replaces or deletes this one.
	supersededBy *write
}

// model is every write, and so what any answer must and may hold.
type model struct {
	mu     sync.Mutex
	writes map[nostr.ID]*write
}

// window is what an answer had to know of. It reflects the archive at some
// moment from horizon to ended.
type window struct{ horizon, started, ended time.Time }

func (w *write) acknowledgedBy(at time.Time) bool {
	return w != nil && !w.acknowledged.IsZero() && w.acknowledged.Before(at)
}

// expiredBy is for the second that holds at.
func (w *write) expiredBy(at time.Time) bool { return !w.expires.IsZero() && !w.expires.After(at) }

// isRequired reports whether the event was surely stored throughout the window.
func (w *write) isRequired(in window) bool {
	superseded := w.supersededBy != nil && !w.supersededBy.sent.After(in.ended)
	return w.acknowledgedBy(in.horizon) && !superseded && !w.expiredBy(in.ended)
}

// isRemoved reports whether the event was surely gone throughout the window.
func (w *write) isRemoved(in window) bool {
	return w.supersededBy.acknowledgedBy(in.horizon) || w.expiredBy(in.started.Add(-time.Second))
}

// recordWrite records a write, which undoes another unless that is nil.
func (m *model) recordWrite(e *nostr.Event, supersedes *write, at time.Time) *write {
	w := &write{event: e, sent: at}
	if expiration := e.Expiration(); expiration != nostr.Forever {
		w.expires = time.Unix(expiration, 0)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.writes[e.ID] = w; supersedes != nil {
		supersedes.supersededBy = w
	}
	return w
}

func (m *model) acknowledge(w *write, at time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.acknowledged = at
}

// prune keeps the model, and the cost of a check, from growing.
func (m *model) prune(now time.Time) {
	then := now.Add(-retention)
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.writes, func(_ nostr.ID, w *write) bool { return w.isRemoved(window{then, then, then}) })
}

// sampleIDs returns up to n ids, of events that stand or have gone.
func (m *model) sampleIDs(n int) (ids []nostr.ID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id := range m.writes {
		if len(ids) == n {
			break
		}
		ids = append(ids, id)
	}
	return ids
}

// checkResult returns what is wrong with an answer to a filter that has a limit.
func (m *model) checkResult(f *nostr.Filter, actual testclient.Result, in window) error {
	if err := checkMatchingAndUnique(f, actual.Events); err != nil || !actual.IsComplete() {
		return err
	}
	if err := m.checkNoneRemoved(actual.Events, in); err != nil {
		return err
	}
	var cutAt *nostr.Event
	if len(actual.Events) >= f.Limit && !actual.Hints.Has(nostr.Finish) {
		cutAt = slices.SortedFunc(slices.Values(actual.Events), nostr.NewestFirst)[f.Limit-1]
	}
	return m.checkNoneMissing(actual.Events, in, func(w *write) bool {
		return f.Match(w.event) && (cutAt == nil || nostr.NewestFirst(w.event, cutAt) < 0)
	})
}

func (m *model) checkNoneRemoved(events []*nostr.Event, in window) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range events {
		switch w := m.writes[e.ID]; {
		case w == nil || w.event.JSON != e.JSON:
			return fmt.Errorf("nobody wrote %.200s", e.JSON)
		case w.isRemoved(in):
			return fmt.Errorf("it has an event that had gone: %s", w.describe(in.started))
		}
	}
	return nil
}

// checkNoneMissing looks for each required write for which due holds.
func (m *model) checkNoneMissing(events []*nostr.Event, in window, due func(*write) bool) error {
	has := make(map[nostr.ID]bool, len(events))
	for _, e := range events {
		has[e.ID] = true
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, w := range m.writes {
		if w.isRequired(in) && !has[id] && due(w) {
			return fmt.Errorf("it lacks %s", w.describe(in.started))
		}
	}
	return nil
}

func (w *write) describe(now time.Time) string {
	ago := func(at time.Time) time.Duration { return now.Sub(at).Round(time.Millisecond) }
	text := fmt.Sprintf("%.8s (kind %d, created at %d, sent %v before", w.event.ID, w.event.Kind, w.event.CreatedAt, ago(w.sent))
	if w.acknowledgedBy(now) {
		text += fmt.Sprintf(", acknowledged %v before", ago(w.acknowledged))
	}
	if w.supersededBy.acknowledgedBy(now) {
		text += fmt.Sprintf(", undone by a kind %d %v before", w.supersededBy.event.Kind, ago(w.supersededBy.acknowledged))
	}
	return text + ")"
}

func TestTheModelRefusesWrongAnswersAndAllowsForWritesInFlight(t *testing.T) {
	m := &model{writes: map[nostr.ID]*write{}}
	at := func(second int64) time.Time { return time.Unix(baseTime+second, 0) }
	record := func(second, sent, acknowledged int64, supersedes *write, tags ...[]string) *write {
		w := m.recordWrite(fixture.Event(fixture.Key(1), 1, baseTime+second, "", tags...), supersedes, at(sent))
		m.acknowledge(w, at(acknowledged))
		return w
	}
	in := window{horizon: at(10), started: at(11), ended: at(12)}
	replaced := record(1, 1, 2, nil)
	older, newer := record(2, 3, 4, replaced).event, record(3, 5, 6, nil).event
	expired := record(4, 1, 2, nil, []string{"expiration", fmt.Sprint(baseTime + 9)}).event
	inFlight := record(5, 9, 11, nil).event
	unwritten := fixture.Event(fixture.Key(2), 1, baseTime, "")

	for name, c := range map[string]struct {
		limit  int
		hints  nostr.Hints
		events []*nostr.Event
		right  bool
	}{
		"all that stands":          {9, 0, []*nostr.Event{newer, older}, true},
		"with a write in flight":   {9, 0, []*nostr.Event{inFlight, newer, older}, true},
		"cut by its limit":         {1, nostr.More, []*nostr.Event{newer}, true},
		"short and marked":         {9, nostr.Incomplete, nil, true},
		"short":                    {9, 0, []*nostr.Event{newer}, false},
		"cut at the wrong end":     {1, nostr.More, []*nostr.Event{older}, false},
		"cut, and said to finish":  {1, nostr.Finish, []*nostr.Event{newer}, false},
		"with a replaced event":    {9, 0, []*nostr.Event{newer, older, replaced.event}, false},
		"with an expired event":    {9, 0, []*nostr.Event{expired, newer, older}, false},
		"with an unwritten event":  {9, 0, []*nostr.Event{newer, older, unwritten}, false},
		"with a repeat, if marked": {9, nostr.Incomplete, []*nostr.Event{newer, newer}, false},
	} {
		f := fixture.Filter(`{"limit":%d}`, c.limit)
		if err := m.checkResult(&f, testclient.Result{Events: c.events, Hints: c.hints}, in); (err == nil) != c.right {
			t.Errorf("an answer that is %s: %v", name, err)
		}
	}
}
