package nostr

import (
	"bytes"
	"fmt"
	"math"
	"slices"
)

// maxFilterMembers bounds the tag names and unknown fields of one filter.
const maxFilterMembers = 64

// Limits bounds what a request may hold. Zero means no bound.
type Limits struct {
	MaxFilters      int
	MaxFilterValues int
}

// Check applies the limits to filters that did not come through a parser.
func (l Limits) Check(filters []Filter) error {
	var s scanner
	l.checkFilters(&s, len(filters))
	for i := range filters {
		l.checkValues(&s, "filter", filters[i].Values())
	}
	return s.err
}

func (l Limits) checkFilters(s *scanner, n int) {
	if l.MaxFilters > 0 && n > l.MaxFilters {
		s.fail("filters: more than the limit of %d in one request (max-filters)", l.MaxFilters)
	}
}

func (l Limits) checkValues(s *scanner, field string, n int) {
	if l.MaxFilterValues > 0 && n > l.MaxFilterValues {
		s.fail("%s: more than the limit of %d values in one filter (max-filter-values)", field, l.MaxFilterValues)
	}
}

// ParseFilter reads one filter. An error begins with the field at fault.
func ParseFilter(data []byte, limits Limits) (Filter, error) {
	s := scanner{data: data}
	f := s.readFilter(limits)
	s.expectEnd()
	return f, s.err
}

// ParseFilters reads one filter, or an array of one or more.
func ParseFilters(data []byte, limits Limits) ([]Filter, error) {
	s := scanner{data: data}
	var filters []Filter
	if s.accept('[') {
		filters = s.readFilters(limits)
	} else {
		filters = []Filter{s.readFilter(limits)}
	}
	s.expectEnd()
	return filters, s.err
}

// readFilters reads the rest of an array, which is one filter or more.
func (s *scanner) readFilters(limits Limits) (filters []Filter) {
	for more := true; more; more = s.next("filters", ']') {
		limits.checkFilters(s, len(filters)+1)
		filters = append(filters, s.readFilter(limits))
	}
	return filters
}

func (s *scanner) readFilter(limits Limits) Filter {
	f := All()
	values := 0
	names := make([][]byte, 0, 8)
	// each reads a list whose entries count against the limit.
	each := func(field string, read func()) {
		for more := s.enterArray(field); more; more = s.next(field, ']') {
			values++
			limits.checkValues(s, field, values)
			read()
		}
	}
	for more := s.enterObject("filter"); more; more = s.next("filter", '}') {
		name := s.readKey("filter")
		if slices.ContainsFunc(names, func(seen []byte) bool { return bytes.Equal(seen, name) }) {
			s.fail("%.64s: appears twice", string(name))
		}
		if names = append(names, name); len(names) > maxFilterMembers {
			s.fail("filter: more than the limit of %d fields", maxFilterMembers)
		}
		switch {
		case string(name) == "ids":
			f.IDs = make([]ID, 0, s.estimateHashCount())
			each("ids", func() { f.IDs = append(f.IDs, ID{}); s.readHex("ids", f.IDs[len(f.IDs)-1][:]) })
		case string(name) == "authors":
			f.Authors = make([]PubKey, 0, s.estimateHashCount())
			each("authors", func() { f.Authors = append(f.Authors, PubKey{}); s.readHex("authors", f.Authors[len(f.Authors)-1][:]) })
		case string(name) == "kinds":
			f.Kinds = make([]Kind, 0, 4)
			each("kinds", func() {
				// A kind that no event can have matches nothing. NDK asks for 99999 to see if a relay is alive.
				if kind := s.readInt("kinds", 0, math.MaxInt64); kind <= math.MaxUint16 {
					f.Kinds = append(f.Kinds, Kind(kind))
				}
			})
		case len(name) > 1 && (name[0] == '#' || name[0] == '&'):
			field := string(name)
			condition := TagValues{Name: field[1:], Values: []string{}}
			label := field[:min(len(field), 64)]
			each(label, func() { condition.Values = append(condition.Values, string(s.readString(label))) })
			if name[0] == '#' {
				f.Tags = append(f.Tags, condition)
			} else {
				f.AllOf = append(f.AllOf, condition)
			}
		default:
			s.readFilterScalar(name, &f)
		}
	}
	f.Normalize()
	return f
}

func (s *scanner) readFilterScalar(name []byte, f *Filter) {
	switch {
	case s.acceptLiteral("null"): // how some libraries write a field that is not set
	case string(name) == "since":
		f.Since = max(0, s.readInt("since", -math.MaxInt64, math.MaxInt64))
	case string(name) == "until":
		if f.Until = s.readInt("until", -math.MaxInt64, math.MaxInt64); f.Until >= MaxTimestamp {
			f.Until = Forever
		}
	case string(name) == "limit":
		f.Limit = int(min(s.readInt("limit", 0, math.MaxInt64), math.MaxInt32))
	case string(name) == "search" && s.acceptLiteral(`""`):
	default:
		if f.Extra != "" {
			f.Extra += ","
		}
		f.Extra += fmt.Sprintf("%s:%s", AppendString(nil, string(name)), s.readValue("filter"))
	}
}

// estimateHashCount estimates the length of the list of 64-digit strings that comes next.
func (s *scanner) estimateHashCount() int {
	return max(0, bytes.IndexByte(s.data[s.pos:], ']')) / len(`"",`+hexDigits+hexDigits+hexDigits+hexDigits)
}
