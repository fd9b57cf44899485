package coverage

import (
	"slices"
	"strings"

	"github.com/perch/perch/nostr"
)

// Dimension is the list of a filter that it is split along: each entry of that
// list is a key. Values from 0 up are indexes in the filter's Tags.
type Dimension int

// The dimensions other than a tag.
const (
	Everything Dimension = -1 - iota // one key, for a filter that names only kinds
	IDs
	Authors
)

// Split returns the filter's most selective dimension.
func Split(f *nostr.Filter) Dimension {
	// These tags point at one event or thread, which is narrower than an author.
	pointer := slices.IndexFunc(f.Tags, func(t nostr.TagValues) bool { return len(t.Name) == 1 && strings.ContainsAny(t.Name, "eEaAq") })
	switch {
	case f.IDs != nil:
		return IDs
	case pointer >= 0:
		return Dimension(pointer)
	case f.Authors != nil:
		return Authors
	case len(f.Tags) > 0:
		return 0
	}
	return Everything
}

// Len counts the filter's keys.
func (d Dimension) Len(f *nostr.Filter) int {
	switch d {
	case Everything:
		return 1
	case IDs:
		return len(f.IDs)
	case Authors:
		return len(f.Authors)
	}
	return len(f.Tags[d].Values)
}

// Name says what the keys are.
func (d Dimension) Name(f *nostr.Filter) string {
	switch d {
	case Everything:
		return "everything"
	case IDs:
		return "ids"
	case Authors:
		return "authors"
	}
	return "#" + f.Tags[d].Name
}

// Pick returns the filter with only the keys at those ascending indexes.
func (d Dimension) Pick(f *nostr.Filter, indexes []int) nostr.Filter {
	picked := *f
	switch d {
	case Everything:
	case IDs:
		picked.IDs = pick(f.IDs, indexes)
	case Authors:
		picked.Authors = pick(f.Authors, indexes)
	default:
		picked.Tags = slices.Clone(f.Tags)
		picked.Tags[d].Values = pick(f.Tags[d].Values, indexes)
	}
	return picked
}

func pick[T any](values []T, indexes []int) []T {
	picked := make([]T, len(indexes))
	for i, index := range indexes {
		picked[i] = values[index]
	}
	return picked
}

// rest returns the filter's conditions apart from its keys and its time range.
func (d Dimension) rest(f *nostr.Filter) nostr.Filter {
	rest := nostr.All()
	rest.Kinds, rest.Authors, rest.Tags = f.Kinds, f.Authors, f.Tags
	switch d {
	case Everything, IDs:
	case Authors:
		rest.Authors = nil
	default:
		rest.Tags = slices.Delete(slices.Clone(f.Tags), int(d), int(d)+1)
	}
	return rest
}

// Includes reports whether wide, along its dimension, asks for all that f asks
// of the same key, whatever their time ranges.
func (d Dimension) Includes(wide, f *nostr.Filter) bool {
	rest := d.rest(wide)
	return subset(f.Kinds, rest.Kinds) && includesConditions(&rest, f)
}

// includesConditions reports whether f is within wide's authors and tags.
func includesConditions(wide, f *nostr.Filter) bool {
	for _, outer := range wide.Tags {
		within := func(t nostr.TagValues) bool { return t.Name == outer.Name && subset(t.Values, outer.Values) }
		if !slices.ContainsFunc(f.Tags, within) {
			return false
		}
	}
	return subset(f.Authors, wide.Authors)
}

// subset compares two lists that are sorted alike, where nil means everything.
func subset[T comparable](inner, outer []T) bool {
	if inner == nil || outer == nil {
		return outer == nil
	}
	for _, value := range inner {
		i := slices.Index(outer, value)
		if i < 0 {
			return false
		}
		outer = outer[i+1:]
	}
	return true
}
