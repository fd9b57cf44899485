package cache

import (
	"errors"
	"fmt"

	"github.com/perch/perch/nostr"
)

// errNotArchive is returned by Commit on a cache, which may evict any event.
var errNotArchive = errors.New("cannot commit to a cache: it accepts events only from its archives")

// Commit adds events to an archive, and returns the outcome of each once they are durable. Readers
// see them no sooner. After an error none is stored.
func (s *Store) Commit(events []*nostr.Event) ([]Outcome, error) {
	if s.role == RoleCache {
		return nil, errNotArchive
	}
	s.backlog.flushMu.Lock()
	defer s.backlog.flushMu.Unlock()
	now := s.beginWrite()
	defer s.writeMu.Unlock()

	outcomes, newRecords := s.classifyBatch(events, now)
	if err := s.persistRecords(newRecords); err != nil {
		return nil, fmt.Errorf("storing events: %w", err)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	for i, e := range events {
		if outcomes[i] == Full && isDeletionKind(e.Kind) {
			s.deleteWithoutStoring(e)
		}
		if outcomes[i] != Stored {
			continue
		}
		// An earlier event of the batch may repeat, replace or delete this one.
		outcomes[i] = s.contents.classifyInsert(e)
		if len(newRecords) > 0 && newRecords[0].ID == e.ID {
			s.applyPersisted(newRecords[0], outcomes[i])
			newRecords = newRecords[1:]
		} else if outcomes[i] == Stored {
			outcomes[i] = Superseded // as its first copy was, by a version since deleted
		}
		s.yieldLock()
	}
	return outcomes, nil
}

// applyPersisted inserts a record that is in the database if outcome is Stored, and otherwise
// queues its removal.
func (s *Store) applyPersisted(r *record, outcome Outcome) {
	r.isPersisted = true
	if outcome == Stored {
		s.insertRecord(r)
	} else {
		s.backlog.remove(r, false)
	}
	s.contents.lastSeq = max(s.contents.lastSeq, r.seq)
}

// classifyBatch classifies each event against the current contents, and creates one record for each
// distinct event that is accepted.
func (s *Store) classifyBatch(events []*nostr.Event, now second) (outcomes []Outcome, newRecords []*record) {
	outcomes = make([]Outcome, len(events))
	seen := make(map[nostr.ID]bool, len(events))
	capacity := s.newCapacity()
	for i, e := range events {
		if outcomes[i] = s.contents.classifyAt(e, now); outcomes[i] != Stored || seen[e.ID] {
			continue
		}
		if !capacity.reserve(e) {
			outcomes[i] = Full
			continue
		}
		seen[e.ID] = true
		s.issuedSeq++
		newRecords = append(newRecords, newRecord(e, s.issuedSeq, now))
	}
	return outcomes, newRecords
}

func (s *Store) persistRecords(newRecords []*record) error {
	if len(newRecords) == 0 {
		return nil
	}
	// Earlier removals share this fsync. Were one lost, its record could
	// supersede one of these at the next start.
	if err := s.backlog.flushRemovals(); err != nil {
		return err
	}
	unwritten, err := s.backlog.writeRecords(newRecords)
	if err == nil {
		err = s.backlog.db.Sync()
	}
	if err != nil {
		for _, r := range newRecords[:len(newRecords)-len(unwritten)] {
			r.isPersisted = true
			s.backlog.remove(r, false)
		}
	}
	return err
}
