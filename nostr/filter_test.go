package nostr_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/generate"
)

func TestFiltersMatchWhatTheProtocolSays(t *testing.T) {
	e := fixture.Event(fixture.Key(1), 1, 100, "", []string{"t", "a", "third"}, []string{"t", "b"}, []string{"t", "b"}, []string{"x"}, []string{"y", ""})
	for source, expected := range map[string]bool{
		`{}`: true, `{"limit":0}`: true, `{"since":100,"until":100}`: true, `{"since":101}`: false, `{"until":99}`: false, `{"until":0}`: false,
		`{"authors":[]}`: false, `{"ids":[]}`: false, `{"kinds":[]}`: false, `{"#t":[]}`: false, `{"&t":[]}`: false,
		`{"#t":["z","b"]}`: true, `{"#t":["third"]}`: false, `{"#T":["a"]}`: false, `{"#x":[""]}`: false, `{"#y":[""]}`: true,
		`{"&t":["a","b","a"]}`: true, `{"&t":["b","c"]}`: false, `{"#t":["a"],"#z":["a"]}`: false,
	} {
		f := fixture.Filter("%s", source)
		equal(t, source, f.Match(e), expected)
		equal(t, source+" is impossible", f.Impossible(), strings.Contains(source, "[]"))
	}
	equal(t, "an empty list beside an ordinary filter", nostr.MatchAny([]nostr.Filter{fixture.Filter(`{"authors":[]}`), nostr.All()}, e), true)
}

func TestTheLivenessProbeOfNDKIsAFilterThatMatchesNothing(t *testing.T) {
	f, err := nostr.ParseFilter([]byte(`{"kinds":[99999],"limit":0}`), nostr.Limits{})
	equal(t, "error", err, nil)
	equal(t, "impossible", f.Impossible(), true)
	equal(t, "kinds beside one that no event has", fixture.Filter(`{"kinds":[65537,7]}`).Kinds, []nostr.Kind{7})
}

func TestGeneratedFiltersParseAsWithEncodingJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		source, _ := generate.DrawFilterAndEvent(t)
		expectFilter(t, decode[nostr.Filter](t, source), source)
	})
}

func TestAFilterIsWrittenInOneNormalForm(t *testing.T) {
	for source, expected := range map[string]string{
		`{"limit":5,"#t":["b","a","b"],"kinds":[7,1,7],"#e":[]}`: `{"kinds":[1,7],"#e":[],"#t":["a","b"],"limit":5}`,
		`{"since":-5,"until":1234567890123456789012345}`:         `{}`,
		`{"since":null,"until":null,"limit":null,"search":""}`:   `{}`,
		`{"kinds":[1],"search":"a\"b","x":{"y":[1]}}`:            `{"search":"a\"b","x":{"y":[1]},"kinds":[1]}`,
	} {
		equal(t, source, fixture.Filter("%s", source).String(), expected)
	}
	equal(t, "no ids", nostr.ByIDs().String(), `{"ids":[]}`)
}

var brokenFilters = map[string]string{
	`[]`:                                  "filter: expected an object",
	`{"ids":["abcd"]}`:                    "ids: ",
	`{"authors":"abcd"}`:                  "authors: expected an array",
	`{"kinds":[-1]}`:                      "kinds: must be at least 0",
	`{"kinds":[1,]}`:                      "kinds: expected a whole number",
	`{"kinds":[1],"kinds":[2]}`:           "kinds: appears twice",
	`{"#t":["a"],"\u0023t":[]}`:           "#t: appears twice",
	`{"#t":[1]}`:                          "#t: expected a string",
	`{"#t":["\udead"]}`:                   "#t: lone surrogate",
	`{"limit":-1}`:                        "limit: must be at least 0",
	`{"since":1.5}`:                       "since: must be a whole number",
	`{"x":tru}`:                           "filter: expected a value",
	`{"kinds":[1,2],"#t":["",""]}`:        "max-filter-values",
	`{"kinds":[70000,70001,70002,70003]}`: "max-filter-values",
}

func TestABrokenFilterIsRefusedByCause(t *testing.T) {
	limits := nostr.Limits{MaxFilters: 2, MaxFilterValues: 3}
	for source, cause := range brokenFilters {
		_, err := nostr.ParseFilter([]byte(source), limits)
		expectError(t, source, err, cause)
	}
	var members []string
	for i := range 100 {
		members = append(members, fmt.Sprintf(`"#%d":[]`, i))
	}
	_, err := nostr.ParseFilter([]byte("{"+strings.Join(members, ",")+"}"), limits)
	expectError(t, "100 fields", err, "fields")

	filters, err := nostr.ParseFilters([]byte(`[{"kinds":[1,2,3]},{"kinds":[1,2,3]}]`), limits)
	equal(t, "errors at the limits", []error{err, limits.Check(filters)}, []error{nil, nil})
	_, err = nostr.ParseFilters([]byte(`[{},{},{}]`), limits)
	expectError(t, "three filters", err, "max-filters")
	expectError(t, "three built filters", limits.Check(append(filters, nostr.All())), "max-filters")
	expectError(t, "four built values", limits.Check([]nostr.Filter{fixture.Filter(`{"kinds":[1,2,3,4]}`)}), "max-filter-values")
}

func asSet[T any](values []T) []string {
	var set []string
	for _, value := range values {
		set = append(set, fmt.Sprint(value))
	}
	slices.Sort(set)
	return slices.Compact(set)
}

// expectFilter holds f to what encoding/json finds in its source, and to its own wire form.
func expectFilter(t rapid.TB, f nostr.Filter, source []byte) {
	t.Helper()
	equal(t, "after a trip", decode[nostr.Filter](t, f.AppendJSON(nil)), f)
	lists := map[string][]string{"ids": asSet(f.IDs), "authors": asSet(f.Authors), "kinds": asSet(f.Kinds)}
	for prefix, conditions := range map[string][]nostr.TagValues{"#": f.Tags, "&": f.AllOf} {
		for _, c := range conditions {
			lists[prefix+c.Name] = asSet(c.Values)
		}
	}
	numbers := map[string]int64{"since": f.Since, "until": f.Until, "limit": int64(f.Limit)}
	extra := decode[map[string]any](t, []byte("{"+f.Extra+"}"))
	for name, value := range decode[map[string]any](t, source) {
		list, isList := lists[name]
		number, isNumber := numbers[name]
		switch {
		case isList:
			var values []any
			for _, v := range value.([]any) {
				if kind, isKind := v.(json.Number); !isKind {
					values = append(values, v)
				} else if n, err := kind.Int64(); err == nil && n <= 65535 {
					values = append(values, n)
				}
			}
			equal(t, name, list, asSet(values))
		case value == nil || (name == "search" && value == ""):
		case isNumber:
			if n, err := value.(json.Number).Int64(); err == nil && n >= 0 && n < 1<<31 {
				equal(t, name, number, n)
			}
		default:
			equal(t, name, extra[name], value)
		}
	}
}

func FuzzFilter(f *testing.F) {
	f.Add([]byte(`{"ids":["` + strings.Repeat("ab", 32) + `"],"kinds":[7,1,-0,99999],"#t":["\u00e9"],"&t":["a"],"since":1,"until":2,"limit":3,"search":"x","y":[{}]}`))
	for source := range brokenFilters {
		f.Add([]byte(source))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		if filter, err := nostr.ParseFilter(source, nostr.Limits{}); err == nil {
			expectFilter(t, filter, source)
		}
	})
}

func TestListsOfAnyLengthEndUpSortedWithoutRepeats(t *testing.T) {
	some := rapid.Custom(func(t *rapid.T) nostr.ID {
		return nostr.ID{rapid.Byte().Draw(t, "first"), 31: rapid.ByteMax(3).Draw(t, "last")}
	})
	rapid.Check(t, func(t *rapid.T) {
		ids := rapid.SliceOfN(some, rapid.IntRange(1, 300).Draw(t, "length"), 300).Draw(t, "ids")
		expected := slices.Compact(slices.SortedFunc(slices.Values(ids), nostr.ID.Compare))
		equal(t, "ids", nostr.ByIDs(ids...).IDs, expected)
	})
}
