package coverage

import (
	"math/bits"
	"slices"

	"github.com/perch/perch/nostr"
)

// Gap is a key that is not covered far enough down.
type Gap struct {
	Index int   // among the filter's keys, along Split's dimension
	Until int64 // the newest second that is not covered
}

// FindNewestGap returns the newest second, from f.Until down, that is not covered for f.
// It looks no further than oldest: any result below oldest means covered that far.
// It counts as a use of the keys.
func (t *Table) FindNewestGap(f *nostr.Filter, now, oldest int64) int64 {
	q := t.newEvaluation(f, now, oldest)
	gap := q.findNewestGap(nil)
	try := func(d Dimension, present bool) {
		if !present || gap < oldest {
			return
		}
		newest := oldest - 1
		for i := 0; i < d.Len(f) && newest < gap; i++ {
			r := t.records[t.getKey(f, d, i)]
			if r != nil && r.uses.Load() < maxUses {
				r.uses.Add(1)
			}
			newest = max(newest, q.findNewestGap(r))
		}
		gap = min(gap, newest)
	}
	try(IDs, f.IDs != nil)
	try(Authors, f.Authors != nil && f.IDs == nil)
	for i := range f.Tags {
		try(Dimension(i), f.IDs == nil)
	}
	if r := q.wide; r != nil && r.uses.Load() < maxUses {
		r.uses.Store(maxUses)
	}
	return gap
}

// ListGaps lists the keys, along Split's dimension, that are not covered down to oldest.
func (t *Table) ListGaps(f *nostr.Filter, now, oldest int64) (gaps []Gap) {
	q := t.newEvaluation(f, now, oldest)
	d := Split(f)
	for i := range d.Len(f) {
		if gap := q.findNewestGap(t.records[t.getKey(f, d, i)]); gap >= oldest {
			gaps = append(gaps, Gap{Index: i, Until: gap})
		}
	}
	return gaps
}

// evaluation is one filter being checked against the table. Different entries may
// cover different kinds of it, so each kind is a bit. A filter with no kinds,
// or more than there are bits, is a single bit.
type evaluation struct {
	filter      *nostr.Filter
	table       *Table
	now, oldest int64
	all         uint64
	wide        *record // of the key "everything", which serves every other key too

	// Most keys share a few scopes.
	known [8]*scope
	masks [8]uint64
	next  int
}

func (t *Table) newEvaluation(f *nostr.Filter, now, oldest int64) evaluation {
	q := evaluation{filter: f, table: t, now: now, oldest: oldest, all: 1}
	if f.IDs == nil { // an unknown id may be of any kind, so only a lookup of that id covers it
		q.wide = t.records[everything]
	}
	if n := len(f.Kinds); n > 1 && n < 64 {
		q.all = 1<<n - 1
	}
	return q
}

// findNewestGap returns the newest second that neither r nor the wide record covers.
func (q *evaluation) findNewestGap(r *record) int64 {
	var lists [2][]entry
	if r != nil {
		lists[0] = r.entries
		for i := range r.entries {
			if e := &r.entries[i]; e.since <= q.oldest && e.until >= q.filter.Until && q.mask(e) == q.all {
				return q.oldest - 1
			}
		}
	}
	if q.wide != nil && q.wide != r {
		lists[1] = q.wide.entries
	}
	newest := q.oldest - 1
	for kind := range bits.Len64(q.all) {
		gap := q.filter.Until
		for moved := true; moved && gap > newest; {
			moved = false
			for _, entries := range lists {
				for i := range entries {
					if e := &entries[i]; e.spans(gap) && q.mask(e)&(1<<kind) != 0 {
						gap, moved = e.since-1, true
					}
				}
			}
		}
		newest = max(newest, gap)
	}
	return newest
}

// mask returns the kinds of the evaluation that the entry covers.
func (q *evaluation) mask(e *entry) uint64 {
	if e.expires <= q.now {
		return 0
	}
	if i := slices.Index(q.known[:], e.scope); i >= 0 {
		return q.masks[i]
	}
	mask := q.scopeMask(&e.scope.filter)
	q.known[q.next], q.masks[q.next], q.next = e.scope, mask, (q.next+1)%len(q.known)
	return mask
}

func (q *evaluation) scopeMask(scope *nostr.Filter) (mask uint64) {
	kinds := q.filter.Kinds
	has := func(k nostr.Kind) bool {
		if scope.Kinds == nil {
			return q.table.kinds.IsPublicKind(k) && !q.table.kinds.IsPrivateKind(k)
		}
		return scope.HasKind(k)
	}
	switch {
	case !includesConditions(scope, q.filter):
	case q.filter.IDs != nil && scope.Kinds == nil: // ids are always fetched without their kinds
		mask = q.all
	case !slices.ContainsFunc(kinds, q.table.kinds.IsPublicKind) && !slices.Equal(kinds, scope.Kinds):
		// The archive may refuse these kinds on their own, although it accepted them among others.
	case q.all > 1:
		for i, k := range kinds {
			if has(k) {
				mask |= 1 << i
			}
		}
	case kinds == nil:
		if scope.Kinds == nil {
			mask = 1
		}
	case !slices.ContainsFunc(kinds, func(k nostr.Kind) bool { return !has(k) }):
		mask = 1
	}
	return mask
}
