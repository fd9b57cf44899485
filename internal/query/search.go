package query

import (
	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// MaxBatchSteps bounds the work of one batch, during which the caller may hold a
// lock. A step is one move of a cursor, or a scan of bytesPerStep of an event's tags.
const MaxBatchSteps = 8192

const bytesPerStep = 128

// GetTagScanSteps returns the cost of reading the tags of e.
func GetTagScanSteps(e *nostr.Event) int { return 1 + len(e.JSON)/bytesPerStep }

// Request is what a search looks for. Set it before the first batch.
type Request struct {
	Filter nostr.Filter // normalized; Limit and Extra are ignored
	// Events of Private kinds match only if one of Keys is the author or in a p tag.
	Private nostr.KindSet
	Keys    []nostr.PubKey
	// ExpectedCount is how many matches the caller will read, or 0 if that is unknown.
	// A long list of authors often matches most recent events. So a search for few
	// matches first tests those events, and opens the authors' lists only after
	// too many mismatches.
	ExpectedCount int
}

// Search iterates over the matches of one Request in result order. Call Reset
// before each use. It keeps its buffers, so it should be pooled, and must not be copied.
type Search struct {
	Request
	progress
	index Index

	streams []stream // at most two
	unions  []union
	slots   []uint32 // the matches of the current batch
	planner planner
}

type progress struct {
	from            posting.Bound // where a new plan starts
	version         uint64        // IndexState.Version of the plan
	isPlanned       bool
	isPublicCounted bool // only private kinds are left to search
	stepCount       int  // of the current batch
	matchCount      int  // of the earlier batches
	mismatchCount   int  // events that failed the test of stream.authors
}

// stream yields the intersection of some unions. The smallest is the driver, and
// each other union that lacks the driver's event makes the driver seek forward.
//
// A filter has one stream for the public kinds. If Request.Keys is set it has
// another for the private kinds, which includes a union of FieldParticipant. So
// the postings of other users' private events are never read.
type stream struct {
	from, to  int // its range in Search.unions; the driver is first
	isPrivate bool
	authors   []nostr.PubKey // tested against each event, if they have no union
}

// Reset clears the request, and prepares a new search of index.
func (s *Search) Reset(index Index) {
	s.Request, s.index, s.slots = Request{}, index, s.slots[:0]
	s.progress = progress{from: posting.Bound{Time: nostr.Forever}}
}

// NextBatch returns the slots of at most maxCount further matches, and whether
// they are the last. slots may be empty although done is false, and is valid
// until the next batch. If the index has changed, the search resumes at the same
// position in result order.
func (s *Search) NextBatch(state IndexState, maxCount int) (slots []uint32, done bool) {
	if !s.isPlanned || s.version != state.Version {
		s.plan(state.Version)
	}
	s.matchCount += len(s.slots)
	s.slots = s.slots[:0]
	var previousSlot uint32
	for s.stepCount = 0; len(s.streams) > 0; s.stepCount++ {
		st := &s.streams[0]
		if len(s.streams) > 1 && s.unions[s.streams[1].from].precedes(&s.unions[st.from]) {
			st = &s.streams[1]
		}
		driver := &s.unions[st.from]
		if driver.isEmpty() || driver.first().Time < s.Filter.Since {
			break
		}
		candidate := driver.first()
		if candidate.Slot == previousSlot {
			driver.next()
			continue
		}
		if len(s.slots) >= maxCount || s.stepCount >= MaxBatchSteps {
			s.from = candidate.GetBound(s.index)
			return s.slots, false
		}
		if st.to-st.from > 1 && !s.intersect(st) {
			continue
		}
		driver.next()
		if st.authors != nil && !containsSorted(st.authors, &s.index.GetEvent(candidate.Slot).PubKey) {
			s.recordMismatch(candidate, len(st.authors))
			continue
		}
		previousSlot = candidate.Slot
		if (!st.isPrivate || s.isParticipant(candidate.Slot)) && (!state.HasHidden || !s.index.IsHidden(candidate.Slot)) {
			s.slots = append(s.slots, candidate.Slot)
		}
	}
	return s.slots, true
}

// isParticipant checks the event itself, so that access does not depend on how the index hashes keys.
func (s *Search) isParticipant(slot uint32) bool {
	e := s.index.GetEvent(slot)
	s.stepCount += GetTagScanSteps(e)
	return e.Involves(s.Keys)
}

// recordMismatch plans again from candidate if, at the mismatch rate so far,
// testing events costs more than opening the lists of authorCount authors.
func (s *Search) recordMismatch(candidate posting.Posting, authorCount int) {
	s.mismatchCount++
	if s.ExpectedCount > 0 && s.mismatchCount > (s.matchCount+len(s.slots)+1)*authorCount/authorsPerTest/s.ExpectedCount {
		s.ExpectedCount, s.from = 0, candidate.GetBound(s.index)
		s.plan(s.version)
	}
}

// intersect reports whether all unions of st have the driver's first event. If
// not, it advances the driver.
func (s *Search) intersect(st *stream) bool {
	driver := &s.unions[st.from]
	candidate := driver.first()
	for i := st.from + 1; i < st.to; i++ {
		u := &s.unions[i]
		s.stepCount++
		if len(u.heads) > maxSeekLists {
			e := s.index.GetEvent(candidate.Slot)
			if u.term.Field == FieldTag {
				s.stepCount += min(GetTagScanSteps(e), maxTestedBytes/bytesPerStep)
			}
			if matches, tested := u.term.testEvent(e); matches {
				continue
			} else if tested {
				driver.next()
				return false
			}
		}
		// Times decide nearly every step, without loading an event.
		s.stepCount += u.seek(posting.Bound{Time: candidate.Time})
		if !u.isEmpty() && u.first().Time == candidate.Time && u.first().Slot != candidate.Slot {
			s.stepCount += u.seek(candidate.GetBound(s.index))
		}
		if u.isEmpty() {
			driver.heads = driver.heads[:0]
			return false
		}
		if next := u.first(); next.Slot != candidate.Slot {
			target := posting.Bound{Time: next.Time}
			if next.Time == candidate.Time {
				target = next.GetBound(s.index)
			}
			s.stepCount += driver.seek(target)
			return false
		}
	}
	return true
}
