package mockrelay

import (
	"cmp"
	"slices"
	"time"

	"github.com/perch/perch/nostr"
)

// store keeps events in their order of arrival, and answers by reading them all.
type store struct {
	arrivals  []*nostr.Event   // nil where an event has gone
	places    map[nostr.ID]int // in arrivals
	current   map[nostr.Address]*nostr.Event
	deletions []*nostr.Event
	metadata  map[nostr.ID]metadata
}

// metadata is what the store records about a stored event.
type metadata struct {
	sequence    int       // one above the highest sequence stored when the event arrived
	indexedAt   time.Time // queries omit the event until then
	softDeleted bool
	rawJSON     string // the wire form of an event from AddRaw
}

// getLastSequence returns the sequence of the newest arrival that is still stored.
func (s *store) getLastSequence() int {
	for _, e := range slices.Backward(s.arrivals) {
		if e != nil {
			return s.metadata[e.ID].sequence
		}
	}
	return 0
}

func (s *store) isSoftDeleted(e *nostr.Event) bool { return s.metadata[e.ID].softDeleted }

// appendEvent appends the EVENT message for e.
func (s *store) appendEvent(dst []byte, sub string, e *nostr.Event) []byte {
	if rawJSON := s.metadata[e.ID].rawJSON; rawJSON != "" {
		e = &nostr.Event{JSON: rawJSON}
	}
	return nostr.AppendEvent(dst, sub, e)
}

func (s *store) insert(e *nostr.Event, m metadata) {
	s.places[e.ID], s.metadata[e.ID] = len(s.arrivals), m
	s.arrivals = append(s.arrivals, e)
}

// add returns the verdict on an event, and whether subscribers should get it.
func (s *store) add(e *nostr.Event, options *Options) (verdict nostr.Verdict, news bool) {
	address, addressed := e.Address()
	addressed = addressed || slices.Contains(options.ReplaceableKinds, e.Kind)
	rival := s.current[address]
	_, held := s.places[e.ID]
	switch {
	case held:
		return nostr.Verdict{Accepted: true, Message: cmp.Or(options.Wording.Duplicate, "duplicate: already have this event")}, false
	case expired(e):
		return nostr.Verdict{Message: "invalid: the event has expired"}, false
	case e.Kind.Ephemeral() && !options.KeepEphemeral:
		return nostr.Verdict{Accepted: true}, true
	case slices.ContainsFunc(s.deletions, func(d *nostr.Event) bool { return deletes(d, e, options) }):
		return nostr.Verdict{Message: cmp.Or(options.Wording.Deleted, "blocked: the event was deleted")}, false
	case addressed && rival != nil && nostr.NewestFirst(rival, e) < 0:
		return nostr.Verdict{Message: cmp.Or(options.Wording.Replaced, "replaced: have a newer event")}, false
	}
	sequence := s.getLastSequence() + 1
	if addressed {
		if rival != nil {
			s.remove(rival.ID)
		}
		s.current[address] = e
	}
	if e.Kind == nostr.KindDeletion && !options.IgnoreDeletions {
		s.deletions = append(s.deletions, e)
		for _, target := range s.arrivals {
			switch {
			case target == nil || !deletes(e, target, options):
			case options.SoftDelete:
				m := s.metadata[target.ID]
				m.softDeleted = true
				s.metadata[target.ID] = m
			default:
				s.remove(target.ID)
			}
		}
		if options.DiscardDeletions {
			return nostr.Verdict{Accepted: true}, false
		}
	}
	s.insert(e, metadata{sequence: sequence, indexedAt: time.Now().Add(options.IndexDelay)})
	return nostr.Verdict{Accepted: true}, true
}

func (s *store) remove(id nostr.ID) {
	place, held := s.places[id]
	if !held {
		return
	}
	if address, _ := s.arrivals[place].Address(); s.current[address] == s.arrivals[place] {
		delete(s.current, address)
	}
	s.arrivals[place] = nil
	delete(s.places, id)
	delete(s.metadata, id)
}

// deletes applies NIP-09.
func deletes(deletion, e *nostr.Event, options *Options) bool {
	if deletion.PubKey != e.PubKey || e.Kind == nostr.KindDeletion {
		return false
	}
	address, addressed := e.Address()
	for name, value := range deletion.Tags() {
		if name == "e" && value == e.ID.String() {
			return true
		}
		if name == "a" && !options.IgnoreAddressDeletions && addressed && e.CreatedAt <= deletion.CreatedAt {
			if named, ok := nostr.ParseAddress(value); ok && named == address {
				return true
			}
		}
	}
	return false
}

// expired applies NIP-40, which exempts ephemeral events.
func expired(e *nostr.Event) bool { return !e.Kind.Ephemeral() && e.Expiration() <= time.Now().Unix() }

// matches returns every unexpired event that isMatch accepts, newest first.
func (s *store) matches(isMatch func(*nostr.Event) bool, tiesByArrival bool) (events []*nostr.Event) {
	for _, e := range s.arrivals {
		if e != nil && isMatch(e) && !expired(e) {
			events = append(events, e)
		}
	}
	slices.SortFunc(events, func(a, b *nostr.Event) int {
		if tiesByArrival && a.CreatedAt == b.CreatedAt {
			return cmp.Compare(s.places[b.ID], s.places[a.ID])
		}
		return nostr.NewestFirst(a, b)
	})
	return events
}

// queryIndex returns the matches that a query finds now, in the relay's order.
func (s *store) queryIndex(f *nostr.Filter, options *Options) []*nostr.Event {
	now := time.Now()
	return s.matches(func(e *nostr.Event) bool {
		return options.matchStored(f, e) && !s.metadata[e.ID].indexedAt.After(now)
	}, options.TiesByArrival)
}

// first applies a limit, and reports whether it cut anything.
func first(events []*nostr.Event, limit int) ([]*nostr.Event, bool) {
	if limit == nostr.NoLimit || len(events) <= limit {
		return events, false
	}
	return events[:limit], true
}
