// Package generate has the rapid generators that unit tests share with the
// interoperability tests in test/suites/interop.
package generate

import (
	"encoding/json"
	"strings"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
)

// Texts generates strings with escapes and with fragments of an event's JSON.
func Texts() *rapid.Generator[string] {
	pieces := rapid.OneOf(rapid.StringN(0, 10, -1), rapid.SampledFrom([]string{
		`"`, `\`, `\\`, "/", "\n", "\b\f\r\t", "\x00", "\x1f", "\x7f", "\u2028", "\ufffd", "é", "😀", "<&>",
		`],"content":`, `],`, `,"kind":`, `"],["`, `\u0041`,
	}))
	return rapid.Map(rapid.SliceOfN(pieces, 0, 4), func(parts []string) string { return strings.Join(parts, "") })
}

// Drafts generates unsigned events.
func Drafts() *rapid.Generator[nostr.Draft] {
	return rapid.Custom(func(t *rapid.T) nostr.Draft {
		return nostr.Draft{
			CreatedAt: rapid.Int64Range(0, nostr.MaxTimestamp).Draw(t, "time"),
			Kind:      nostr.Kind(rapid.Uint16().Draw(t, "kind")),
			Tags:      rapid.SliceOfN(rapid.SliceOfN(Texts(), 0, 4), 0, 4).Draw(t, "tags"),
			Content:   Texts().Draw(t, "content"),
		}
	})
}

// DrawFilterAndEvent draws both from a small domain, so that they often match.
func DrawFilterAndEvent(t *rapid.T) (filterJSON []byte, e *nostr.Event) {
	words, keys := rapid.SampledFrom([]string{"e", "t", `a"b`, "é\n", ""}), []nostr.PubKey{{1}, {2}, {1, 31: 1}}
	small := rapid.IntRange(0, 3)
	e = nostr.Draft{
		CreatedAt: int64(small.Draw(t, "time")), Kind: nostr.Kind(small.Draw(t, "kind")),
		Tags: rapid.SliceOfN(rapid.SliceOfN(words, 0, 3), 0, 8).Draw(t, "tags"),
	}.Unsigned(rapid.SampledFrom(keys).Draw(t, "author"))
	conditions := map[string]any{
		"ids":     rapid.SliceOf(rapid.SampledFrom([]nostr.ID{e.ID, {1}})).Draw(t, "ids"),
		"authors": rapid.SliceOf(rapid.SampledFrom(keys)).Draw(t, "authors"),
		"kinds":   rapid.SliceOf(small).Draw(t, "kinds"),
		"#e":      rapid.SliceOf(words).Draw(t, "#e"),
		"#t":      rapid.SliceOf(words).Draw(t, "#t"),
		"since":   small.Draw(t, "since"),
		"until":   small.Draw(t, "until"),
	}
	names := rapid.SampledFrom([]string{"ids", "authors", "kinds", "#e", "#t", "since", "until"})
	selected := map[string]any{}
	for _, name := range rapid.SliceOfN(names, 0, 3).Draw(t, "names") {
		selected[name] = conditions[name]
	}
	filterJSON, _ = json.Marshal(selected)
	return filterJSON, e
}
