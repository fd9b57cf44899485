package nostr_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/generate"
)

func TestTheIDIsTheHashOfWhatJavaScriptWrites(t *testing.T) {
	key := fixture.Key(1)
	e := fixture.Event(key, 1, 1700000000, "\x01\x1f\u2028<&😀/\x7f\n\"\\\r\t\b\f", []string{"t", "é\x00"})
	serialised := `[0,"` + key.PubKey().String() + `",1700000000,1,[["t","é\u0000"]],"\u0001\u001f` + "\u2028<&😀/\x7f" + `\n\"\\\r\t\b\f"]`
	equal(t, "id", e.ID, sha256.Sum256([]byte(serialised)))
	equal(t, "verifies", e.Verify(), true)

	encoded, err := json.Marshal(e) // escapes <, & and U+2028
	equal(t, "error", err, nil)
	equal(t, "after encoding/json", decode[nostr.Event](t, encoded), *e)
}

func TestEverySpellingOfAnEventIsTheSameEvent(t *testing.T) {
	author := fixture.Key(1).PubKey()
	rapid.Check(t, func(t *rapid.T) {
		expected := generate.Drafts().Draw(t, "draft").Unsigned(author)
		comma := rapid.SampledFrom([]string{",", ", ", " \t,\r\n"}).Draw(t, "comma")
		members := decodeEvent(t, []byte(expected.JSON)).members(comma, func(s string) string { return respell(t, s) })
		members = append(members, rapid.SampledFrom([]string{`"ID" : 1`, `"x":{"id":[null,-1e3,"}"]}`}).Draw(t, "extra"))
		source := []byte(" {" + strings.Join(rapid.Permutation(members).Draw(t, "order"), comma) + "}\n")
		got, err := nostr.ParseEvent(source)
		equal(t, "error", err, nil)
		expectEvent(t, got, source)
		clear(source) // as a read buffer is reused
		equal(t, "event", got, expected)
	})
}

func TestRealEventsReadAsEncodingJSONReadsThem(t *testing.T) {
	count := 0
	for _, path := range fixture.RealFiles(t) {
		data, err := os.ReadFile(path)
		equal(t, "error", err, nil)
		for line := range bytes.Lines(data) {
			e, err := nostr.ParseEvent(line)
			equal(t, "error", err, nil)
			expectEvent(t, e, line)
			equal(t, "verifies", e.Verify(), true)
			count++
		}
	}
	equal(t, "events", count, 1715)
}

// brokenEvents maps sources to the cause that their refusal must name. All derive from an event
// whose content is U+FFFD, which is what lenient decoders make of bad text.
func brokenEvents() (*nostr.Event, map[string]string) {
	e, broken := fixture.Event(fixture.Key(1), 1, 100, "\ufffd", []string{"t", "x"}), map[string]string{}
	for _, c := range [][3]string{
		{"\ufffd", "other", "id: is not the hash"},
		{"\ufffd", "\xff", "content: not valid UTF-8"},
		{"\ufffd", "\xed\xa0\x80", "content: not valid UTF-8"},
		{"\ufffd", `\ud800`, "content: lone surrogate"},
		{"\ufffd", `\udc00\ud800`, "content: lone surrogate"},
		{"\ufffd", `\ud800\u0041`, "content: lone surrogate"},
		{"\ufffd", "a\nb", "content: unescaped control"},
		{"\ufffd", `\x41`, "content: bad escape"},
		{"\ufffd", `\u+041`, "content: bad escape"},
		{`"content"`, `"content":"other","content"`, "content: appears twice"},
		{`"sig"`, `"\u0063ontent":"other","sig"`, "content: appears twice"},
		{`"content"`, `"Content"`, "content: is missing"},
		{`"kind":1`, `"kind":65537`, "kind: must be at most"},
		{`"kind":1`, `"kind":1.0`, "kind: must be a whole number"},
		{`"kind":1`, `"kind":01`, "kind: a number cannot begin with 0"},
		{`"kind":1`, `"kind":"1"`, "kind: expected a whole number"},
		{`:100,`, `:-100,`, "created_at: must be at least"},
		{`:100,`, `:18446744073709551716,`, "created_at: must be at most"}, // 2^64 + 100
		{`[["t","x"]]`, `null`, "tags: expected an array"},
		{`[["t","x"]]`, `[["t",1]]`, "tags: expected a string"},
		{`[["t","x"]]`, `[["t","x"],]`, "tags: expected an array"},
		{e.PubKey.String(), strings.ToUpper(e.PubKey.String()), "pubkey: "},
		{`"sig":"`, `"sig":"00`, "sig: "},
		{`"sig"`, `"x":` + strings.Repeat("[", 20_000) + `,"sig"`, "nested more than"},
		{`"}`, `"}{}`, "after the JSON"},
	} {
		broken[strings.Replace(e.JSON, c[0], c[1], 1)] = c[2]
	}
	return e, broken
}

func TestABrokenEventIsRefusedByCauseAndID(t *testing.T) {
	e, broken := brokenEvents()
	for source, cause := range broken {
		_, err := nostr.ParseEvent([]byte(source))
		expectError(t, source, err, cause)
		m, err := nostr.ParseClientMessage([]byte(`["EVENT",`+source+`]`), nostr.Limits{})
		if err == nil || m.EventID != e.ID {
			t.Errorf("%s: in a message, got id %s and error %v", cause, m.EventID, err)
		}
	}
}

func TestAnEventCutAnywhereIsRefused(t *testing.T) {
	e := fixture.Event(fixture.Key(1), 1, 100, "é\x01\n", []string{"t", `\`})
	for n := range len(e.JSON) {
		if _, err := nostr.ParseEvent([]byte(e.JSON[:n])); err == nil {
			t.Errorf("took the first %d bytes", n)
		}
	}
	for _, text := range []string{"", strings.Repeat("x", 500), strings.Replace(e.JSON, "kind", "kine", 1)} {
		_, err := nostr.Restore(text)
		expectError(t, text, err, "stored event")
	}
}

func TestAnswersAreNewestFirstThenLowestID(t *testing.T) {
	expected := []*nostr.Event{{CreatedAt: 2, ID: nostr.ID{9}}, {CreatedAt: 1, ID: nostr.ID{1, 9}}, {CreatedAt: 1, ID: nostr.ID{2}}}
	equal(t, "order", slices.SortedFunc(slices.Values([]*nostr.Event{expected[2], expected[0], expected[1]}), nostr.NewestFirst), expected)
}

func TestOnlyTheFirstDTagOfAnAddressableKindCounts(t *testing.T) {
	key := fixture.Key(1)
	for _, c := range []struct {
		kind nostr.Kind
		tags [][]string
		d    string
		has  bool
	}{
		{30000, nil, "", true},
		{30000, [][]string{{"d"}, {"d", "b"}}, "", true},
		{39999, [][]string{{}, {"e", "d"}, {"d", `a:"b`}, {"d", "c"}}, `a:"b`, true},
		{0, [][]string{{"d", "a"}}, "", true},
		{3, nil, "", true},
		{19999, nil, "", true},
		{1, nil, "", false},
		{20000, nil, "", false},
		{40000, nil, "", false},
	} {
		expected := nostr.Address{Kind: c.kind, PubKey: key.PubKey(), D: c.d}
		got, has := fixture.Event(key, c.kind, 1, "", c.tags...).Address()
		parsed, ok := nostr.ParseAddress(fmt.Sprintf("%d:%s:%s", c.kind, key.PubKey(), c.d))
		equal(t, "address", []any{got, has, parsed, ok}, []any{expected, c.has, expected, c.has})
	}
}

func TestTagsSayWhenAnEventExpiresWhoMayPublishItAndWhomItInvolves(t *testing.T) {
	author, named, quoted := fixture.Key(1), fixture.Key(2).PubKey(), fixture.Key(3).PubKey()
	e := fixture.Event(author, 1, 1, "", []string{"expiration", "77"}, []string{"-"}, []string{"q", quoted.String()}, []string{"p", named.String()})
	plain := fixture.Event(author, 1, 1, `["-"]`, []string{"expiration", "soon"})
	equal(t, "expiration", []int64{e.Expiration(), plain.Expiration()}, []int64{77, nostr.Forever})
	equal(t, "protected", []bool{e.Protected(), plain.Protected()}, []bool{true, false})
	for key, expected := range map[nostr.PubKey]bool{author.PubKey(): true, named: true, quoted: false} {
		equal(t, "involves", e.Involves([]nostr.PubKey{{}, key}), expected)
	}
}

func FuzzEvent(f *testing.F) {
	e, broken := brokenEvents()
	f.Add([]byte(e.JSON))
	for source := range broken {
		f.Add([]byte(source[:min(len(source), 1000)]))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		if e, err := nostr.ParseEvent(source); err == nil {
			expectEvent(t, e, source)
		}
	})
}

// FuzzEventText supplies the right id, which FuzzEvent's mutations cannot find.
func FuzzEventText(f *testing.F) {
	f.Add(`[["e","\\"],[], ["\/"]]`, `"\u00E9\ud83d\ude00\u001F\n"`)
	f.Add(`[["\ud800"]]`, "\"\xff\"")
	f.Fuzz(func(t *testing.T, tags, content string) {
		p := plainEvent{PubKey: strings.Repeat("ab", 32), Sig: strings.Repeat("cd", 64)}
		if json.Unmarshal([]byte(tags), &p.Tags) != nil || json.Unmarshal([]byte(content), &p.Content) != nil {
			return
		}
		source := fmt.Appendf(nil, `{"id":"%s","pubkey":%q,"created_at":0,"kind":0,"tags":%s,"content":%s,"sig":%q}`,
			p.hash(), p.PubKey, tags, content, p.Sig)
		e, err := nostr.ParseEvent(source)
		decoded, written := fmt.Sprint(p.Tags, p.Content), strings.ToLower(tags+content)
		replaced := strings.Contains(decoded, "\ufffd")
		switch {
		case err != nil && !replaced && !strings.Contains(written, "null"):
			t.Fatalf("refused good text: %v", err)
		case err == nil && replaced && !strings.Contains(tags+content, "\ufffd") && !strings.Contains(written, `\ufffd`):
			t.Fatal("took text that decodes only with a replacement character")
		case err == nil:
			expectEvent(t, e, source)
		}
	})
}

func TestStringsAreEscapedAsEventIDsRequire(t *testing.T) {
	const verbatim = "\x7f/<>&é\u2028\u2029🐦"
	encoded := nostr.AppendString(nil, "\x00\x0b\x1f\b\t\n\f\r\"\\"+verbatim+"\xff")
	equal(t, "encoding", string(encoded), `"\u0000\u000b\u001f\b\t\n\f\r\"\\`+verbatim+"\uFFFD\"")
}
