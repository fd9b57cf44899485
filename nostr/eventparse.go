package nostr

import (
	"crypto/sha256"
	"errors"
	"math"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// eventFields are an event's members, in canonical order.
var eventFields = [...]string{"id", "pubkey", "created_at", "kind", "tags", "content", "sig"}

// eventParts holds an event's fields while it is parsed or signed.
type eventParts struct {
	id            ID
	pubKey        PubKey
	createdAt     int64
	kind          Kind
	tags, content []byte // canonical JSON
	sig           [64]byte
}

// ParseEvent reads an event in any JSON encoding and checks its id. It does not
// check the signature. Unknown fields are dropped: the signature does not cover them.
func ParseEvent(data []byte) (*Event, error) {
	s := scanner{data: data}
	e, _ := s.readEvent()
	if s.expectEnd(); s.err != nil {
		return nil, s.err
	}
	return e, nil
}

// readEvent reads an event, and returns the id that it claims even if it is refused.
func (s *scanner) readEvent() (*Event, ID) {
	var p eventParts
	var seen uint8
	start := s.pos
	for more := s.enterObject("event"); more; more = s.next("event", '}') {
		field := slices.Index(eventFields[:], string(s.readKey("event")))
		if field < 0 {
			s.readValue("event")
			continue
		}
		if seen&(1<<field) != 0 {
			s.fail("%s: appears twice", eventFields[field])
		}
		seen |= 1 << field
		s.readEventField(eventFields[field], &p)
	}
	if missing := bits.TrailingZeros8(^seen); missing < len(eventFields) {
		s.fail("%s: is missing", eventFields[missing])
	}
	if s.err != nil {
		return nil, findClaimedID(s.data[start:])
	}
	if p.computeID() != p.id {
		s.err, s.pos = errors.New("id: is not the hash of the event"), len(s.data)
		return nil, p.id
	}
	return p.toEvent(), p.id
}

func (s *scanner) readEventField(field string, p *eventParts) {
	switch field {
	case "id":
		s.readHex(field, p.id[:])
	case "pubkey":
		s.readHex(field, p.pubKey[:])
	case "created_at":
		p.createdAt = s.readInt(field, 0, MaxTimestamp)
	case "kind":
		p.kind = Kind(s.readInt(field, 0, math.MaxUint16))
	case "tags":
		p.tags = s.readTags()
	case "content":
		p.content = s.readCanonical(field)
	case "sig":
		s.readHex(field, p.sig[:])
	}
}

// findClaimedID finds the id in an invalid event, so that the refusal can name it
// even when the fault comes first. It returns zero if there is none.
func findClaimedID(data []byte) ID {
	_, rest, _ := strings.Cut(string(data), `"id"`)
	rest = strings.TrimLeft(rest, ": \t\r\n")
	if len(rest) < 66 || rest[0] != '"' || rest[65] != '"' {
		return ID{}
	}
	id, _ := ParseID(rest[1:65])
	return id
}

// readTags reads the tags and returns their canonical form. That is nearly always
// the input itself, which the first pass finds out without copying.
func (s *scanner) readTags() []byte {
	s.peek()
	start := s.pos
	length, isReencoded := 1, false
	s.walkTags(func(byte) { length++ }, func() {
		raw, escapes := s.readQuoted("tags")
		length += len(raw)
		isReencoded = isReencoded || escapes == nonCanonical
	})
	if s.err != nil || (!isReencoded && length == s.pos-start) {
		return s.data[start:s.pos]
	}
	out := append(make([]byte, 0, length), '[')
	s.pos = start
	s.walkTags(func(c byte) { out = append(out, c) }, func() { out = append(out, s.readCanonical("tags")...) })
	return out
}

// walkTags walks an array of arrays, reporting all punctuation after the first
// bracket, and calling item where a string is expected.
func (s *scanner) walkTags(punctuation func(byte), item func()) {
	for tags := s.enterArray("tags"); tags; {
		punctuation('[')
		for items := s.enterArray("tags"); items; {
			item()
			if items = s.next("tags", ']'); items {
				punctuation(',')
			}
		}
		punctuation(']')
		if tags = s.next("tags", ']'); tags {
			punctuation(',')
		}
	}
	punctuation(']')
}

// computeID computes the id, as NIP-01 defines it.
func (p *eventParts) computeID() (id ID) {
	head := appendHex(append(make([]byte, 0, 128), "[0,"...), p.pubKey[:])
	head = strconv.AppendInt(append(head, ','), p.createdAt, 10)
	head = append(appendKind(append(head, ','), p.kind), ',')
	h := sha256.New()
	h.Write(head)
	h.Write(p.tags)
	h.Write([]byte{','})
	h.Write(p.content)
	h.Write([]byte{']'})
	h.Sum(id[:0])
	return id
}

func (p *eventParts) toEvent() *Event {
	head := appendHex(append(make([]byte, 0, 256), `{"id":`...), p.id[:])
	head = appendHex(append(head, `,"pubkey":`...), p.pubKey[:])
	head = strconv.AppendInt(append(head, `,"created_at":`...), p.createdAt, 10)
	head = append(appendKind(append(head, `,"kind":`...), p.kind), `,"tags":`...)
	var json strings.Builder
	json.Grow(len(head) + len(p.tags) + len(contentSeparator) - 1 + len(p.content) + sigLength)
	json.Write(head)
	json.Write(p.tags)
	json.WriteString(contentSeparator[1:])
	json.Write(p.content)
	json.Write(append(appendHex(append(head[:0], `,"sig":`...), p.sig[:]), '}'))
	return &Event{ID: p.id, PubKey: p.pubKey, CreatedAt: p.createdAt, Kind: p.kind, JSON: json.String()}
}
