package nostr

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// MaxTimestamp is the latest created_at: the largest integer that JavaScript
// holds exactly.
const MaxTimestamp = 1<<53 - 1

// Event is a Nostr event. It never changes once made.
type Event struct {
	ID     ID
	PubKey PubKey
	// JSON is the canonical wire form: the seven fields in NIP-01's order, no
	// white space, and strings as AppendString writes them.
	JSON      string
	CreatedAt int64
	Kind      Kind
}

// Offsets and lengths in the canonical form.
const (
	idOffset         = len(`{"id":"`)
	pubKeyOffset     = idOffset + 64 + len(`","pubkey":"`)
	createdAtOffset  = pubKeyOffset + 64 + len(`","created_at":`)
	sigLength        = len(`,"sig":"`) + 128 + len(`"}`)
	contentSeparator = `],"content":`
)

// Restore rebuilds an event from canonical JSON that this package wrote
// earlier, sharing the string. It checks neither the id nor the signature.
func Restore(json string) (Event, error) {
	if len(json) < createdAtOffset+sigLength {
		return Event{}, fmt.Errorf("%d bytes are too few for a stored event", len(json))
	}
	e := Event{JSON: json}
	created, rest, _ := strings.Cut(json[createdAtOffset:], `,"kind":`)
	kind, _, hasTags := strings.Cut(rest, `,"tags":[`)
	createdAt, createdErr := strconv.ParseInt(created, 10, 64)
	kindNumber, kindErr := strconv.ParseUint(kind, 10, 16)
	if !hasTags || createdErr != nil || kindErr != nil ||
		!decodeHex(e.ID[:], json[idOffset:idOffset+64]) || !decodeHex(e.PubKey[:], json[pubKeyOffset:pubKeyOffset+64]) {
		return Event{}, fmt.Errorf("%.80q is not a stored event", json)
	}
	e.CreatedAt, e.Kind = createdAt, Kind(kindNumber)
	return e, nil
}

// Size returns the length of the event's JSON.
func (e *Event) Size() int64 { return int64(len(e.JSON)) }

// SumSizes returns the total Size of the events.
func SumSizes(events []*Event) (total int64) {
	for _, e := range events {
		total += e.Size()
	}
	return total
}

// QuotedID returns the id as a JSON string, without copying it.
func (e *Event) QuotedID() string { return e.JSON[idOffset-1 : idOffset+64+1] }

// Content decodes the event's content.
func (e *Event) Content() string {
	_, quoted, _ := strings.Cut(e.JSON[:len(e.JSON)-sigLength], contentSeparator)
	return unquote(quoted)
}

// WithoutContent returns a copy that matches the same filters, and no longer matches its id.
func (e *Event) WithoutContent() *Event {
	head, _, _ := strings.Cut(e.JSON[:len(e.JSON)-sigLength], contentSeparator)
	stripped := *e
	stripped.JSON = head + contentSeparator + `""` + e.JSON[len(e.JSON)-sigLength:]
	return &stripped
}

// Signature decodes the event's signature.
func (e *Event) Signature() (sig [64]byte) {
	decodeHex(sig[:], e.JSON[len(e.JSON)-130:len(e.JSON)-2])
	return sig
}

// MarshalJSON returns the canonical form.
func (e *Event) MarshalJSON() ([]byte, error) { return []byte(e.JSON), nil }

// UnmarshalJSON reads an event as ParseEvent does.
func (e *Event) UnmarshalJSON(data []byte) error {
	parsed, err := ParseEvent(data)
	if err == nil {
		*e = *parsed
	}
	return err
}

// NewestFirst is the order of every answer: by descending created_at, then by
// ascending id. Of two versions at one address, the one that sorts first stays.
func NewestFirst(a, b *Event) int {
	if a.CreatedAt != b.CreatedAt {
		return cmp.Compare(b.CreatedAt, a.CreatedAt)
	}
	return a.ID.Compare(b.ID)
}

// Union sorts events newest first, in place, and removes duplicates.
func Union(events []*Event) []*Event {
	slices.SortFunc(events, NewestFirst)
	return slices.CompactFunc(events, func(a, b *Event) bool { return a.ID == b.ID })
}

// Distinct drops, in place, each event whose id came before.
func Distinct(events []*Event) []*Event {
	seen := make(map[ID]bool, len(events))
	return slices.DeleteFunc(events, func(e *Event) bool {
		isDuplicate := seen[e.ID]
		seen[e.ID] = true
		return isDuplicate
	})
}

// Address names the one current version of a replaceable or addressable event.
type Address struct {
	Kind   Kind
	PubKey PubKey
	D      string
}

// Address returns the event's address, if its kind has one.
func (e *Event) Address() (Address, bool) {
	a := Address{Kind: e.Kind, PubKey: e.PubKey}
	if e.Kind.Addressable() {
		a.D, _ = e.Tag("d")
		return a, true
	}
	return a, e.Kind.Replaceable()
}

// ParseAddress reads the value of an a tag, "kind:pubkey:d".
func ParseAddress(s string) (a Address, ok bool) {
	kind, rest, _ := strings.Cut(s, ":")
	author, d, _ := strings.Cut(rest, ":")
	number, err := strconv.ParseUint(kind, 10, 16)
	if err != nil || !decodeHex(a.PubKey[:], author) {
		return Address{}, false
	}
	if a.Kind = Kind(number); a.Kind.Addressable() {
		a.D = d
		return a, true
	}
	return a, a.Kind.Replaceable() && d == ""
}
