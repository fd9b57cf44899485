package archiveclient

import (
	"regexp"
	"slices"
	"strings"

	"github.com/perch/perch/nostr"
)

// relayErrorText is a relay's free text, in lower case. No NIP gives these faults a
// prefix, so they are recognised by their wording.
type relayErrorText string

func normalizeErrorText(text string) relayErrorText {
	return relayErrorText(strings.ToLower(text[:min(len(text), 256)]))
}

func (t relayErrorText) contains(phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(string(t), phrase) })
}

func (t relayErrorText) reportsExcess() bool {
	return t.contains("too many", "too large", "too big", "too long", "too high", "max", "exceed", "at most", "less than")
}

func (t relayErrorText) reportsSubscriptionLimit() bool {
	return t.contains("concurrent", "subscriptions", "subscription count", "subscription limit") && t.reportsExcess()
}

func (t relayErrorText) reportsMessageLimit() bool {
	return t.contains("message", "frame", "payload") && t.contains("too large", "too big", "too long")
}

func (t relayErrorText) reportsPageLimit() bool {
	return t.contains("limit") && t.reportsExcess() && !t.reportsSubscriptionLimit() &&
		!t.contains("rate", "values", "authors", "ids", "tags", "kinds", "filters", "size", "bytes")
}

func (t relayErrorText) reportsRateLimit() bool { return t.contains("rate limit", "rate-limit") }

func (t relayErrorText) reportsUnsupported() bool {
	return t.contains("unknown", "unsupported", "not supported", "disabled", "could not parse command")
}

// namesVerb reports whether the text is about a message type, as opposed to a filter or a store.
func (t relayErrorText) namesVerb() bool {
	return t.contains("cmd", "command", "verb", "message type", "envelope", "negentropy")
}

// diagnosticWords matches text that could change the classification of a relayErrorText
// or the prefix of a refusal, if the archive echoed it. A JSON escape could decode to any word.
var diagnosticWords = regexp.MustCompile(
	`concurrent|subscription|message|frame|payload|too |exceed|limit|unknown|support|disabled|command|negentropy|auth-required|restricted|\\u`)

// extractEchoText returns the strings in filters that a client chose freely, in lower case,
// if they contain diagnosticWords, and otherwise "". No limit is inferred from replies to such filters.
func extractEchoText(filters []nostr.Filter) string {
	var parts []string
	for i := range filters {
		parts = append(parts, filters[i].Extra)
		for _, condition := range slices.Concat(filters[i].Tags, filters[i].AllOf) {
			parts = append(parts, condition.Name)
			for _, value := range condition.Values {
				if _, notHex := nostr.ParseID(value); notHex != nil {
					parts = append(parts, value)
				}
			}
		}
	}
	if text := strings.ToLower(strings.Join(parts, " ")); diagnosticWords.MatchString(text) {
		return text
	}
	return ""
}
