package nostr

import (
	"errors"
	"fmt"
	"strings"
)

// Prefix is the machine-readable code that begins a refusal.
type Prefix string

// The prefixes of NIP-01, NIP-42 and NIP-77 that perch sends or acts on.
const (
	PrefixAuthRequired Prefix = "auth-required"
	PrefixBlocked      Prefix = "blocked"
	PrefixClosed       Prefix = "closed"
	PrefixDuplicate    Prefix = "duplicate"
	PrefixError        Prefix = "error"
	PrefixInvalid      Prefix = "invalid"
	PrefixRateLimited  Prefix = "rate-limited"
	PrefixRestricted   Prefix = "restricted"
	PrefixUnsupported  Prefix = "unsupported"
)

// Refusal is a relay's rejection, as CLOSED, NEG-ERR and OK false carry it.
type Refusal struct {
	Prefix Prefix
	Detail string
}

// Refuse makes a refusal.
func Refuse(prefix Prefix, format string, args ...any) Refusal {
	return Refusal{Prefix: prefix, Detail: fmt.Sprintf(format, args...)}
}

// ParseRefusal splits a relay's message. One without a prefix counts as an error.
func ParseRefusal(message string) Refusal {
	message = strings.TrimPrefix(message, "ERROR: ")                     // strfry adds this
	if detail, found := strings.CutPrefix(message, "bad req: "); found { // strfry's refusal of a filter
		return Refusal{Prefix: PrefixInvalid, Detail: detail}
	}
	word, detail, found := strings.Cut(message, ":")
	if !found || word == "" || strings.Trim(word, "abcdefghijklmnopqrstuvwxyz-") != "" {
		return Refusal{Prefix: PrefixError, Detail: message}
	}
	return Refusal{Prefix: Prefix(word), Detail: strings.TrimSpace(detail)}
}

// AsRefusal returns the refusal inside err, or err's text under "error:".
func AsRefusal(err error) Refusal {
	if refusal, ok := errors.AsType[Refusal](err); ok {
		return refusal
	}
	return Refusal{Prefix: PrefixError, Detail: err.Error()}
}

// Error returns the refusal's wire form.
func (r Refusal) Error() string { return string(r.Prefix) + ": " + r.Detail }

// Verdict returns the refusal as the answer to a write.
func (r Refusal) Verdict() Verdict { return Verdict{Message: r.Error()} }

// Verdict is the answer to a write or an AUTH.
type Verdict struct {
	Accepted bool
	Message  string
}

// Prefix returns the word that begins the message, or "" if there is no message.
func (v Verdict) Prefix() Prefix {
	if v.Message == "" {
		return ""
	}
	return ParseRefusal(v.Message).Prefix
}

// Hints are the words in EOSE's third element (NIP-67).
type Hints uint8

const (
	// Finish says that nothing older matches.
	Finish Hints = 1 << iota
	// More says that a limit cut the answer.
	More
	// Incomplete says that the answer may lack events.
	Incomplete
	// Resumed says that a FEED resumed from its cursor, with nothing missed.
	Resumed
)

var hintWords = [...]string{"finish", "more", "incomplete", "resumed"}

// Has reports whether any of those hints is present.
func (h Hints) Has(hint Hints) bool { return h&hint != 0 }

// Join returns the hints of two answers taken together. Finish is its neutral element.
func (h Hints) Join(other Hints) Hints { return (h|other)&^Finish | h&other&Finish }

// Words returns the hints' wire names.
func (h Hints) Words() []string {
	words := make([]string, 0, len(hintWords))
	for i, word := range hintWords {
		if h.Has(1 << i) {
			words = append(words, word)
		}
	}
	return words
}
