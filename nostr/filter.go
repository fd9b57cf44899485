package nostr

import (
	"cmp"
	"math"
	"slices"
	"strconv"
)

const (
	// Forever is the Until of a filter that has none.
	Forever = math.MaxInt64
	// NoLimit is the Limit of a filter that has none.
	NoLimit = -1
)

// Filter selects events. Start from All: the zero value has Until 0.
//
// A nil list is no condition and an empty one matches nothing. Every list is
// sorted and free of duplicates; call Normalize after filling one by hand. Copies
// share their lists, so replace a list rather than change it.
type Filter struct {
	IDs     []ID
	Authors []PubKey
	Kinds   []Kind
	Tags    []TagValues // "#name": any of the values
	AllOf   []TagValues // "&name": all of the values
	Since   int64
	Until   int64
	Limit   int
	// Extra holds the members that perch does not know, such as search, as
	// JSON without the braces.
	Extra string
}

// TagValues is a condition on the first values of the tags with one name.
type TagValues struct {
	Name   string
	Values []string
}

// All returns the filter that matches every event.
func All() Filter { return Filter{Until: Forever, Limit: NoLimit} }

// ByIDs returns the filter for those events. It sorts ids in place.
func ByIDs(ids ...ID) Filter {
	f := All()
	f.IDs = sortedHashes(ids)
	if f.IDs == nil {
		f.IDs = []ID{}
	}
	return f
}

// Normalize sorts the filter's lists in place and removes duplicates.
func (f *Filter) Normalize() {
	f.IDs, f.Authors, f.Kinds = sortedHashes(f.IDs), sortedHashes(f.Authors), sortedSet(f.Kinds)
	for _, conditions := range [][]TagValues{f.Tags, f.AllOf} {
		for i := range conditions {
			conditions[i].Values = sortedSet(conditions[i].Values)
		}
		slices.SortFunc(conditions, func(a, b TagValues) int { return cmp.Compare(a.Name, b.Name) })
	}
}

// Match reports whether the event meets every condition. Limit and Extra are ignored.
func (f *Filter) Match(e *Event) bool {
	if e.CreatedAt < f.Since || e.CreatedAt > f.Until || !f.HasKind(e.Kind) ||
		(f.Authors != nil && !hasHash(f.Authors, e.PubKey)) || (f.IDs != nil && !hasHash(f.IDs, e.ID)) {
		return false
	}
	for i := range f.Tags {
		if !f.Tags[i].MatchAny(e) {
			return false
		}
	}
	for i := range f.AllOf {
		if !f.AllOf[i].matchAll(e) {
			return false
		}
	}
	return true
}

// HasKind reports whether events of that kind may match.
func (f *Filter) HasKind(k Kind) bool {
	_, found := slices.BinarySearch(f.Kinds, k)
	return found || f.Kinds == nil
}

// MatchAny reports whether the event carries one of the values.
func (t *TagValues) MatchAny(e *Event) bool {
	for value := range e.tagValues(t.Name) {
		if _, found := slices.BinarySearch(t.Values, value); found {
			return true
		}
	}
	return false
}

// matchAll reports whether the event carries all of the values, and there is one.
func (t *TagValues) matchAll(e *Event) bool {
	matched := make([]int, 0, 16)
	for value := range e.tagValues(t.Name) {
		if i, found := slices.BinarySearch(t.Values, value); found {
			matched = append(matched, i)
		}
	}
	return len(matched) > 0 && len(sortedSet(matched)) == len(t.Values)
}

// MatchAny reports whether one of the filters matches the event.
func MatchAny(filters []Filter, e *Event) bool {
	for i := range filters {
		if filters[i].Match(e) {
			return true
		}
	}
	return false
}

// Impossible reports whether no event can ever match.
func (f *Filter) Impossible() bool {
	empty := func(t TagValues) bool { return len(t.Values) == 0 }
	return f.Since > f.Until ||
		(f.IDs != nil && len(f.IDs) == 0) ||
		(f.Authors != nil && len(f.Authors) == 0) ||
		(f.Kinds != nil && len(f.Kinds) == 0) ||
		slices.ContainsFunc(f.Tags, empty) || slices.ContainsFunc(f.AllOf, empty)
}

// Values counts the entries of all the filter's lists.
func (f *Filter) Values() int {
	n := len(f.IDs) + len(f.Authors) + len(f.Kinds)
	for _, conditions := range [][]TagValues{f.Tags, f.AllOf} {
		for _, t := range conditions {
			n += len(t.Values)
		}
	}
	return n
}

// AppendJSON appends the filter's wire form.
func (f *Filter) AppendJSON(dst []byte) []byte {
	dst = append(dst, '{')
	start := len(dst)
	member := func(name string) []byte {
		if len(dst) > start {
			dst = append(dst, ',')
		}
		return append(AppendString(dst, name), ':')
	}
	dst = append(dst, f.Extra...)
	if f.IDs != nil {
		dst = appendList(member("ids"), f.IDs, func(dst []byte, id ID) []byte { return appendHex(dst, id[:]) })
	}
	if f.Authors != nil {
		dst = appendList(member("authors"), f.Authors, func(dst []byte, k PubKey) []byte { return appendHex(dst, k[:]) })
	}
	if f.Kinds != nil {
		dst = appendList(member("kinds"), f.Kinds, appendKind)
	}
	for _, t := range f.Tags {
		dst = appendList(member("#"+t.Name), t.Values, AppendString)
	}
	for _, t := range f.AllOf {
		dst = appendList(member("&"+t.Name), t.Values, AppendString)
	}
	if f.Since != 0 {
		dst = strconv.AppendInt(member("since"), f.Since, 10)
	}
	if f.Until != Forever {
		dst = strconv.AppendInt(member("until"), f.Until, 10)
	}
	if f.Limit != NoLimit {
		dst = strconv.AppendInt(member("limit"), int64(f.Limit), 10)
	}
	return append(dst, '}')
}

func (f Filter) String() string { return string(f.AppendJSON(nil)) }

// MarshalJSON returns the filter's wire form.
func (f Filter) MarshalJSON() ([]byte, error) { return f.AppendJSON(nil), nil }

// UnmarshalJSON reads a filter of any size.
func (f *Filter) UnmarshalJSON(data []byte) (err error) {
	*f, err = ParseFilter(data, Limits{})
	return err
}

func appendList[T any](dst []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	return append(appendEach(append(dst, '['), items, appendItem), ']')
}

func appendEach[T any](dst []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	for i, item := range items {
		if i > 0 {
			dst = append(dst, ',')
		}
		dst = appendItem(dst, item)
	}
	return dst
}
