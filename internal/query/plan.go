package query

import (
	"math"
	"slices"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// authorsPerTest is how many authors' lists can be opened in the time that it
// takes to test one event against a filter's authors, rounded up.
const authorsPerTest = 2

// planner opens the unions of one stream at a time.
type planner struct {
	search *Search
	visit  ListVisitor // addList, bound once because binding allocates

	stream stream
	start  posting.Bound
	union  *union       // the one being opened
	kinds  []nostr.Kind // that can still match; nil means all

	unionKinds, kindsBuffer []nostr.Kind // of the lists in union; storage of kinds
}

// plan opens the streams at s.from.
func (s *Search) plan(version uint64) {
	s.isPlanned, s.version = true, version
	s.streams, s.unions = s.streams[:0], s.unions[:0]
	f, p := &s.Filter, &s.planner
	if f.Impossible() {
		return
	}
	if p.search == nil {
		p.search, p.visit = s, p.addList
	}
	if p.start = s.from; f.Until < p.start.Time {
		p.start = posting.Bound{Time: f.Until}
	}
	if !s.isPublicCounted && !s.Private.All {
		p.openStream(false)
	}
	if len(s.Keys) > 0 && (f.Kinds == nil || slices.ContainsFunc(f.Kinds, s.Private.Has)) {
		p.openStream(true)
	}
}

func (p *planner) openStream(isPrivate bool) {
	s := p.search
	p.stream, p.union, p.kinds = stream{from: len(s.unions), isPrivate: isPrivate}, nil, s.Filter.Kinds
	if !p.openUnions(&s.Filter) {
		s.unions = s.unions[:p.stream.from]
		return
	}
	p.stream.to = len(s.unions)
	unions := s.unions[p.stream.from:]
	for i := range unions {
		unions[i].buildHeap()
		if unions[i].size < unions[0].size {
			unions[0], unions[i] = unions[i], unions[0]
		}
	}
	s.streams = append(s.streams, p.stream)
}

// openUnions adds a union for each condition of f. It returns false at the first that is empty.
func (p *planner) openUnions(f *nostr.Filter) bool {
	if p.stream.isPrivate && !p.openUnion(Term{Field: FieldParticipant, PubKeys: p.search.Keys}) {
		return false
	}
	if f.IDs != nil && !p.openUnion(Term{Field: FieldID, IDs: f.IDs}) {
		return false
	}
	for _, tag := range f.Tags {
		if !p.openUnion(Term{Field: FieldTag, Tag: tag}) {
			return false
		}
	}
	for _, tag := range f.AllOf {
		for i := range tag.Values {
			if !p.openUnion(Term{Field: FieldTag, Tag: nostr.TagValues{Name: tag.Name, Values: tag.Values[i : i+1]}}) {
				return false
			}
		}
	}
	if f.Authors != nil {
		if p.estimateCandidates() > len(f.Authors)/authorsPerTest {
			return p.openUnion(Term{Field: FieldAuthor, PubKeys: f.Authors})
		}
		p.stream.authors = f.Authors
	}
	return p.union != nil || p.openUnion(Term{Field: FieldNone})
}

// estimateCandidates returns how many events the stream would test against the
// filter's authors: those of its smallest union or, at best, ExpectedCount.
func (p *planner) estimateCandidates() int {
	s, count := p.search, math.MaxInt
	if s.ExpectedCount > 0 {
		count = s.ExpectedCount
	}
	for i := p.stream.from; i < len(s.unions); i++ {
		count = min(count, s.unions[i].size)
	}
	return count
}

// openUnion adds the union of the lists of term, and reports whether it has
// postings. It omits the kinds that the previous union lacks. term is passed by value
// to keep the caller's frame small: a COUNT runs on a new goroutine, whose stack would have to grow.
func (p *planner) openUnion(term Term) bool {
	if p.union != nil {
		slices.Sort(p.unionKinds)
		p.kindsBuffer = append(p.kindsBuffer[:0], slices.Compact(p.unionKinds)...)
		p.kinds = p.kindsBuffer
	}
	p.unionKinds = p.unionKinds[:0]
	s := p.search
	s.unions = slices.Grow(s.unions, 1)[:len(s.unions)+1] // keeps the buffers of an earlier plan
	u := &s.unions[len(s.unions)-1]
	u.heads, u.cursors, u.size, u.events = u.heads[:0], u.cursors[:0], 0, s.index
	u.term = term
	p.union = u
	s.index.OpenLists(&u.term, p.kinds, p.visit)
	return !u.isEmpty()
}

func (p *planner) addList(kind nostr.Kind, cursor posting.Cursor, length uint32) {
	s := p.search
	if s.Private.Has(kind) != p.stream.isPrivate {
		return
	}
	if since := s.Filter.Since; p.start.Time != nostr.Forever || since > 0 {
		if !cursor.Seek(p.start, p.union.events) || cursor.Current().Time < since {
			return
		}
		length = cursor.EstimateSince(since, length)
	}
	p.union.add(&cursor, length)
	p.unionKinds = append(p.unionKinds, kind)
}
