package nostr_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
)

// plainEvent is an event as encoding/json sees it.
type plainEvent struct {
	ID        string     `json:"id"`
	PubKey    string     `json:"pubkey"`
	CreatedAt int64      `json:"created_at"`
	Kind      int        `json:"kind"`
	Tags      [][]string `json:"tags"`
	Content   string     `json:"content"`
	Sig       string     `json:"sig"`
}

// stringify is JavaScript's JSON.stringify for a string, written apart from the product's.
func stringify(s string) string {
	var out strings.Builder
	for _, r := range s {
		switch short := strings.IndexRune("\b\t\n\f\r\"\\", r); {
		case short >= 0:
			out.WriteString(`\` + `btnfr"\`[short:short+1])
		case r < ' ':
			fmt.Fprintf(&out, `\u%04x`, r)
		default:
			out.WriteRune(r)
		}
	}
	return `"` + out.String() + `"`
}

func spellTags(tags [][]string, comma string, quote func(string) string) string {
	var spelt []string
	for _, tag := range tags {
		var items []string
		for _, item := range tag {
			items = append(items, quote(item))
		}
		spelt = append(spelt, "["+strings.Join(items, comma)+"]")
	}
	return "[" + strings.Join(spelt, comma) + "]"
}

func (p plainEvent) hash() nostr.ID {
	return sha256.Sum256(fmt.Appendf(nil, "[0,%q,%d,%d,%s,%s]",
		p.PubKey, p.CreatedAt, p.Kind, spellTags(p.Tags, ",", stringify), stringify(p.Content)))
}

func (p plainEvent) members(comma string, quote func(string) string) []string {
	return []string{
		quote("id") + ":" + quote(p.ID), quote("pubkey") + ":" + quote(p.PubKey),
		fmt.Sprint(quote("created_at"), ":", p.CreatedAt), fmt.Sprint(quote("kind"), ":", p.Kind),
		quote("tags") + ":" + spellTags(p.Tags, comma, quote), quote("content") + ":" + quote(p.Content),
		quote("sig") + ":" + quote(p.Sig),
	}
}

// decodeEvent matches names exactly, where decoding into a struct would ignore their case.
func decodeEvent(t rapid.TB, data []byte) (p plainEvent) {
	t.Helper()
	members := decode[map[string]json.RawMessage](t, data)
	for name, field := range map[string]any{
		"id": &p.ID, "pubkey": &p.PubKey, "created_at": &p.CreatedAt, "kind": &p.Kind,
		"tags": &p.Tags, "content": &p.Content, "sig": &p.Sig,
	} {
		if err := json.Unmarshal(members[name], field); err != nil {
			t.Fatalf("took an event whose %s encoding/json refuses: %v", name, err)
		}
	}
	return p
}

func decode[T any](t rapid.TB, data []byte) (value T) {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil || !json.Valid(data) || !utf8.Valid(data) {
		t.Fatalf("took %.300q, which is no JSON for a %T: %v", data, value, err)
	}
	return value
}

func equal[T any](t rapid.TB, what string, got, expected T) {
	t.Helper()
	if !reflect.DeepEqual(got, expected) {
		t.Fatalf("%s: got %+v, expected %+v", what, got, expected)
	}
}

// expectEvent holds all that can be read of e to what encoding/json finds in its source.
func expectEvent(t rapid.TB, e *nostr.Event, source []byte) {
	t.Helper()
	expected := decodeEvent(t, source)
	equal(t, "stored form", e.JSON, "{"+strings.Join(expected.members(",", stringify), ",")+"}")
	equal(t, "hash", e.ID, expected.hash())

	got := plainEvent{e.ID.String(), e.PubKey.String(), e.CreatedAt, int(e.Kind), [][]string{}, e.Content(), fmt.Sprintf("%x", e.Signature())}
	var gotPairs, expectedPairs []string
	for tag := range e.AllTags() {
		got.Tags = append(got.Tags, slices.Clone(tag))
	}
	equal(t, "fields", got, expected)
	for name, value := range e.Tags() {
		gotPairs = append(gotPairs, name, value)
	}
	for _, tag := range expected.Tags {
		if len(tag) > 1 {
			expectedPairs = append(expectedPairs, tag[:2]...)
		}
	}
	equal(t, "tag pairs", gotPairs, expectedPairs)

	restored, err := nostr.Restore(e.JSON)
	equal(t, "error restoring", err, nil)
	equal(t, "restored", restored, *e)
}

// respell writes a string in one of the ways that other JSON encoders do.
func respell(t *rapid.T, s string) string {
	switch way := rapid.SampledFrom([]string{"plain", "slash", "go", `\u%04x`, `\u%04X`}).Draw(t, "spelling"); way {
	case "plain":
		return stringify(s)
	case "slash":
		return strings.ReplaceAll(stringify(s), "/", `\/`)
	case "go":
		quoted, _ := json.Marshal(s)
		return string(quoted)
	default:
		quoted := []byte{'"'}
		for _, unit := range utf16.Encode([]rune(s)) {
			quoted = fmt.Appendf(quoted, way, unit)
		}
		return string(quoted) + `"`
	}
}

func expectError(t rapid.TB, input string, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("%.400q: got error %v, expected one with %q", input, err, cause)
	}
}
