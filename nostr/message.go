package nostr

import (
	"encoding/hex"
	"math"
	"slices"
	"unicode/utf8"
)

// MaxSubscriptionID is the longest subscription id, in characters.
const MaxSubscriptionID = 64

// Verb is the first element of a message.
type Verb string

// The verbs of NIP-01, 42, 45 and 77, and of perch's resumable feed.
const (
	VerbAuth     Verb = "AUTH"
	VerbClose    Verb = "CLOSE"
	VerbClosed   Verb = "CLOSED"
	VerbCount    Verb = "COUNT"
	VerbEOSE     Verb = "EOSE"
	VerbEvent    Verb = "EVENT"
	VerbFeed     Verb = "FEED"
	VerbNegClose Verb = "NEG-CLOSE"
	VerbNegErr   Verb = "NEG-ERR"
	VerbNegMsg   Verb = "NEG-MSG"
	VerbNegOpen  Verb = "NEG-OPEN"
	VerbNotice   Verb = "NOTICE"
	VerbOK       Verb = "OK"
	VerbPosition Verb = "POSITION"
	VerbReq      Verb = "REQ"
)

var verbs = [...]Verb{
	VerbEvent, VerbReq, VerbClose, VerbEOSE, VerbOK, VerbAuth, VerbClosed, VerbCount, VerbFeed,
	VerbNegClose, VerbNegErr, VerbNegMsg, VerbNegOpen, VerbNotice, VerbPosition,
}

// ClientMessage is a message to a relay. Its verb says which fields are set.
type ClientMessage struct {
	Verb    Verb
	Sub     string
	Event   *Event   // EVENT, AUTH
	EventID ID       // the id that the event claims, even if it is refused; zero if none
	Filters []Filter // REQ, COUNT; one for NEG-OPEN
	Payload []byte   // NEG-OPEN, NEG-MSG; decoded
	Cursor  string   // FEED
}

// ParseClientMessage reads a message to a relay. With an error, Verb, Sub and
// EventID still hold what could be read, so that the refusal can name them.
func ParseClientMessage(data []byte, limits Limits) (ClientMessage, error) {
	s := scanner{data: data}
	m := ClientMessage{Verb: s.readVerb()}
	switch m.Verb {
	case VerbEvent, VerbAuth:
		s.enterArgument("event")
		m.Event, m.EventID = s.readEvent()
	case VerbReq, VerbCount:
		m.Sub = s.readSubscriptionID()
		s.enterArgument("filter")
		m.Filters = s.readFilters(limits)
		s.expectEnd()
		return m, s.err
	case VerbClose, VerbNegClose:
		m.Sub = s.readSubscriptionID()
	case VerbNegOpen:
		m.Sub = s.readSubscriptionID()
		s.enterArgument("filter")
		m.Filters = []Filter{s.readFilter(limits)}
		m.Payload = s.readPayload()
	case VerbNegMsg:
		m.Sub, m.Payload = s.readSubscriptionID(), s.readPayload()
	case VerbFeed:
		m.Sub, m.Cursor = s.readSubscriptionID(), s.readStringArgument("cursor")
	default:
		s.fail("message: %q is not a verb that this relay takes", string(m.Verb))
	}
	s.finishMessage()
	return m, s.err
}

// RelayMessage is a message from a relay. Its verb says which fields are set.
type RelayMessage struct {
	Verb        Verb
	Sub         string
	Event       *Event  // EVENT
	EventID     ID      // OK
	Verdict     Verdict // OK
	Text        string  // the reason of CLOSED and NEG-ERR, a NOTICE, AUTH's challenge, POSITION's cursor
	ArchiveURL  string  // AUTH from an edge
	Hints       Hints   // EOSE
	Count       int64   // COUNT
	Approximate bool    // COUNT
	Payload     []byte  // NEG-MSG; decoded
}

// ParseRelayMessage reads a message from a relay. An unknown verb is no error.
// With an error, Verb and Sub still hold what could be read.
func ParseRelayMessage(data []byte) (RelayMessage, error) {
	s := scanner{data: data}
	m := RelayMessage{Verb: s.readVerb()}
	switch m.Verb {
	case VerbEvent:
		m.Sub = s.readSubscriptionID()
		s.enterArgument("event")
		m.Event, _ = s.readEvent()
	case VerbEOSE:
		m.Sub, m.Hints = s.readSubscriptionID(), s.readHints()
	case VerbOK:
		s.enterArgument("id")
		s.readHex("id", m.EventID[:])
		s.enterArgument("verdict")
		m.Verdict = Verdict{Accepted: s.readBool("verdict"), Message: s.readOptionalString()}
	case VerbClosed, VerbNegErr, VerbPosition:
		m.Sub, m.Text = s.readSubscriptionID(), s.readOptionalString()
	case VerbNotice, VerbAuth:
		m.Text, m.ArchiveURL = s.readStringArgument("text"), s.readOptionalString()
	case VerbCount:
		m.Sub = s.readSubscriptionID()
		m.Count, m.Approximate = s.readCount()
	case VerbNegMsg:
		m.Sub, m.Payload = s.readSubscriptionID(), s.readPayload()
	default:
	}
	s.finishMessage()
	return m, s.err
}

func (s *scanner) readVerb() Verb {
	if !s.enterArray("message") {
		s.fail("message: the array is empty")
	}
	word := s.readString("verb")
	for _, verb := range verbs {
		if string(verb) == string(word) {
			return verb
		}
	}
	return Verb(word[:min(len(word), 32)])
}

func (s *scanner) enterArgument(field string) {
	switch {
	case s.accept(','):
	case s.peek() == ']':
		s.fail("%s: is missing", field)
	default:
		s.failUnexpected(field, "a comma")
	}
}

func (s *scanner) readStringArgument(field string) string {
	s.enterArgument(field)
	return string(s.readString(field))
}

// enterOptional enters the next element if there is one and it begins with first.
func (s *scanner) enterOptional(first byte) bool {
	start := s.pos
	if s.accept(',') && s.peek() == first {
		return true
	}
	s.pos = start
	return false
}

func (s *scanner) readOptionalString() string {
	if !s.enterOptional('"') {
		return ""
	}
	return string(s.readString("message"))
}

// finishMessage skips elements that later NIPs may add, and the closing bracket.
func (s *scanner) finishMessage() {
	for s.next("message", ']') {
		s.readValue("message")
	}
	s.expectEnd()
}

func (s *scanner) readSubscriptionID() string {
	id := s.readStringArgument("subscription id")
	if id == "" || (len(id) > MaxSubscriptionID && utf8.RuneCountInString(id) > MaxSubscriptionID) {
		s.fail("subscription id: must have 1 to %d characters", MaxSubscriptionID)
		// The client can match a refusal only by the id that it sent.
		if len(id) > 16*MaxSubscriptionID {
			return ""
		}
	}
	return id
}

func (s *scanner) readPayload() []byte {
	s.enterArgument("payload")
	payload, err := hex.AppendDecode(nil, s.readString("payload"))
	if err != nil {
		s.fail("payload: is not hex")
	}
	return payload
}

func (s *scanner) readHints() (hints Hints) {
	if !s.enterOptional('[') {
		return 0
	}
	for more := s.enterArray("hints"); more; more = s.next("hints", ']') {
		if s.peek() != '"' {
			s.readValue("hints")
		} else if i := slices.Index(hintWords[:], string(s.readString("hints"))); i >= 0 {
			hints |= 1 << i
		}
	}
	return hints
}

func (s *scanner) readCount() (count int64, approximate bool) {
	s.enterArgument("count")
	count = -1
	for more := s.enterObject("count"); more; more = s.next("count", '}') {
		switch string(s.readKey("count")) {
		case "count":
			count = s.readInt("count", 0, math.MaxInt64)
		case "approximate", "limited": // strfry's name for a count that it truncated
			approximate = string(s.readValue("approximate")) == "true" || approximate
		default:
			s.readValue("count")
		}
	}
	if count < 0 {
		s.fail("count: is missing")
	}
	return count, approximate
}
