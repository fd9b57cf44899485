package coverage_test

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const now, later = 1, 100

var a, b = nostr.PubKey{1}, nostr.PubKey{2}

func isCovered(t *coverage.Table, f nostr.Filter) bool {
	return t.FindNewestGap(&f, now, f.Since) < f.Since
}

type kindAccess struct{}

func (kindAccess) IsPublicKind(k nostr.Kind) bool  { return k < 1000 }
func (kindAccess) IsPrivateKind(k nostr.Kind) bool { return k == 4 }

func newTable(filters ...string) *coverage.Table {
	t := coverage.New(kindAccess{}, new(atomic.Uint64))
	for _, f := range filters {
		t.Grant(new(filter(f)), now, later)
	}
	return t
}

func trimTable(t *coverage.Table, maxBytes int64) {
	for !t.Trim(maxBytes, nostr.Forever) {
		continue
	}
}

// filter parses JSON in which %[1]q and %[2]q are two authors.
func filter(json string) nostr.Filter { return fixture.Filter(json+"%.0[1]s%.0[2]s", a, b) }

func TestWhatCoversWhat(t *testing.T) {
	for name, c := range map[string]struct {
		granted  []string
		asked    string
		expected bool
	}{
		"fewer kinds":                {[]string{`{"authors":[%[1]q],"kinds":[1,6]}`}, `{"authors":[%[1]q],"kinds":[6]}`, true},
		"more kinds":                 {[]string{`{"authors":[%[1]q],"kinds":[1]}`}, `{"authors":[%[1]q],"kinds":[1,6]}`, false},
		"kinds from two fetches":     {[]string{`{"authors":[%[1]q],"kinds":[1]}`, `{"kinds":[6]}`}, `{"authors":[%[1]q],"kinds":[1,6]}`, true},
		"authors from two fetches":   {[]string{`{"authors":[%[1]q]}`, `{"authors":[%[2]q]}`}, `{"authors":[%[1]q,%[2]q],"#t":["x"]}`, true},
		"an author short":            {[]string{`{"authors":[%[1]q]}`}, `{"authors":[%[1]q,%[2]q]}`, false},
		"along another dimension":    {[]string{`{"#t":["x"]}`}, `{"authors":[%[1]q],"#t":["x"]}`, true},
		"a condition dropped":        {[]string{`{"authors":[%[1]q],"#t":["x"]}`}, `{"authors":[%[1]q]}`, false},
		"adjoining ranges":           {[]string{`{"since":10}`, `{"since":5,"until":9}`}, `{"since":5}`, true},
		"a second between ranges":    {[]string{`{"since":11}`, `{"since":5,"until":9}`}, `{"since":5}`, false},
		"a private kind unnamed":     {[]string{`{"authors":[%[1]q]}`}, `{"authors":[%[1]q],"kinds":[4]}`, false},
		"an unknown kind unnamed":    {[]string{`{"authors":[%[1]q]}`}, `{"authors":[%[1]q],"kinds":[1,17375]}`, false},
		"an unknown kind alone":      {[]string{`{"kinds":[1,17375]}`}, `{"kinds":[17375]}`, false},
		"an unknown kind as fetched": {[]string{`{"kinds":[17375]}`}, `{"authors":[%[1]q],"kinds":[17375]}`, true},
		"an id under a wide range":   {[]string{`{}`}, `{"ids":[%[1]q]}`, false},
	} {
		if actual := isCovered(newTable(c.granted...), filter(c.asked)); actual != c.expected {
			t.Errorf("%s: covered is %v", name, actual)
		}
	}
}

func TestEvictionRaisesTheLowerBoundAndCoverageExpires(t *testing.T) {
	table, f := newTable(`{"authors":[%[1]q,%[2]q],"kinds":[1]}`), filter(`{"authors":[%[1]q,%[2]q],"kinds":[1]}`)
	table.RevokeEvent(nostr.Draft{Kind: 7, CreatedAt: 70}.Unsigned(a))
	table.RevokeEvent(nostr.Draft{Kind: 1, CreatedAt: 50}.Unsigned(b))
	if gaps := table.ListGaps(&f, now, 0); !slices.Equal(gaps, []coverage.Gap{{Index: 1, Until: 50}}) {
		t.Errorf("gaps: %v", gaps)
	}
	if gap := table.FindNewestGap(&f, later, 0); gap != nostr.Forever {
		t.Errorf("expired coverage reaches down to %d", gap)
	}
}

func TestHasChangedSinceReportsGrantsAndReplacementsOfTheFiltersKeys(t *testing.T) {
	var version atomic.Uint64
	table, ofA, ofB := coverage.New(kindAccess{}, &version), filter(`{"authors":[%[1]q]}`), filter(`{"authors":[%[2]q]}`)
	table.Grant(&ofA, now, later)
	scanStart := version.Load()
	table.Grant(&ofB, now, later)
	if table.HasChangedSince(&ofA, scanStart) || !table.HasChangedSince(&ofB, scanStart) {
		t.Error("a grant must change its own keys and no others")
	}
	if table.MarkReplaced(nostr.Draft{}.Unsigned(a)); !table.HasChangedSince(&ofA, scanStart) {
		t.Error("a replacement did not change its author's key")
	}
}

func TestAFullKeyKeepsItsLatestGrantsWhateverTheirExpiry(t *testing.T) {
	table := newTable()
	for kind := range 100 {
		table.Grant(new(fixture.Filter(`{"#t":["x"],"kinds":[%d]}`, kind)), now, later+100-int64(kind))
	}
	if !isCovered(table, fixture.Filter(`{"#t":["x"],"kinds":[97,98,99]}`)) || isCovered(table, fixture.Filter(`{"#t":["x"],"kinds":[0]}`)) {
		t.Error("the key did not keep just its latest entries")
	}
}

func TestAFloodOfKeysStaysInBudgetAndKeepsTheBusyOne(t *testing.T) {
	const budget = 16 << 10
	table, busy := newTable(`{"authors":[%[1]q]}`), filter(`{"authors":[%[1]q]}`)
	for i := range 5000 {
		table.Grant(new(fixture.Filter(`{"#t":["%d"],"kinds":[%d]}`, i, i%7)), now, later)
		if trimTable(table, budget); table.Bytes() > budget {
			t.Fatalf("%d bytes", table.Bytes())
		}
		if i%20 == 0 && !isCovered(table, busy) {
			t.Fatalf("the busy key went after %d others", i)
		}
	}
	if trimTable(table, 0); table.Bytes() != 0 || table.Len() != 0 {
		t.Errorf("emptied, it counts %d bytes in %d keys", table.Bytes(), table.Len())
	}
}

func TestCoverageNeverIncludesAnUncachedEvent(t *testing.T) {
	var universe []*nostr.Event
	for i := range 2 * 2 * 4 * 6 {
		tags := [][][]string{nil, {{"t", "x"}}, {{"e", "y"}}, {{"t", "y"}, {"t", "x"}, {"e", "x"}}}[i/4%4]
		universe = append(universe, nostr.Draft{Kind: nostr.Kind(i % 2), CreatedAt: int64(i / 16), Tags: tags}.Unsigned([]nostr.PubKey{a, b}[i/2%2]))
	}
	filters := rapid.Custom(func(t *rapid.T) nostr.Filter {
		json := fmt.Sprintf(`{"since":%d`, rapid.IntRange(0, 4).Draw(t, "since"))
		for _, choices := range [][]string{
			{"", "", `,"until":2`, `,"until":4`},
			{"", `,"kinds":[0]`, `,"kinds":[1]`, `,"kinds":[0,1]`},
			{"", `,"authors":[%[1]q]`, `,"authors":[%[2]q]`, `,"authors":[%[1]q,%[2]q]`},
			{"", "", `,"#t":["x"]`, `,"#t":["x","y"]`},
			{"", "", `,"#e":["y"]`, `,"#e":["x","y"]`},
		} {
			json += rapid.SampledFrom(choices).Draw(t, "condition")
		}
		return filter(json + "}")
	})
	rapid.Check(t, func(t *rapid.T) {
		table, cached := coverage.New(kindAccess{}, new(atomic.Uint64)), map[*nostr.Event]bool{}
		t.Repeat(map[string]func(*rapid.T){
			"fetch": func(t *rapid.T) {
				f := filters.Draw(t, "fetched")
				for _, e := range universe {
					cached[e] = cached[e] || f.Match(e)
				}
				if table.Grant(&f, now, later); !isCovered(table, f) {
					t.Fatalf("%v is not covered by its own fetch", f)
				}
			},
			"evict": func(t *rapid.T) {
				e := rapid.SampledFrom(universe).Draw(t, "evicted")
				cached[e] = false
				table.RevokeEvent(e)
			},
			"": func(t *rapid.T) {
				f := filters.Draw(t, "asked")
				gap := table.FindNewestGap(&f, now, f.Since)
				for _, e := range universe {
					if !cached[e] && ((f.Match(e) && e.CreatedAt > gap) || table.Covers(e, now)) {
						t.Fatalf("%v is covered above %d without %s", f, gap, e.JSON)
					}
				}
			},
		})
	})
}
