package nostr

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"math"
)

// maxDepth bounds nesting inside values that the protocol does not define.
const maxDepth = 32

// scanner reads JSON left to right. Its first error is retained and ends every
// loop, so callers check once, when they are done.
type scanner struct {
	data []byte
	pos  int
	err  error
}

func (s *scanner) fail(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf(format, args...)
	}
	s.pos = len(s.data)
}

// failUnexpected records that the next token is not the expected one.
func (s *scanner) failUnexpected(field, expected string) {
	if s.peek(); s.pos == len(s.data) {
		s.fail("%s: the JSON ends where %s should be", field, expected)
		return
	}
	s.fail("%s: expected %s at byte %d", field, expected, s.pos)
}

// peek returns the next byte that is not white space, or 0 at the end.
func (s *scanner) peek() byte {
	for ; s.pos < len(s.data); s.pos++ {
		if c := s.data[s.pos]; c > ' ' || (c != ' ' && c != '\n' && c != '\r' && c != '\t') {
			return c
		}
	}
	return 0
}

func (s *scanner) accept(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.pos++
	return true
}

func (s *scanner) acceptLiteral(word string) bool {
	if s.peek() != word[0] || !bytes.HasPrefix(s.data[s.pos:], []byte(word)) {
		return false
	}
	s.pos += len(word)
	return true
}

// enterArray enters an array and reports whether it has an element.
func (s *scanner) enterArray(field string) bool {
	if !s.accept('[') {
		s.failUnexpected(field, "an array")
		return false
	}
	return !s.accept(']')
}

// enterObject enters an object and reports whether it has a member.
func (s *scanner) enterObject(field string) bool {
	if !s.accept('{') {
		s.failUnexpected(field, "an object")
		return false
	}
	return !s.accept('}')
}

// next reports whether another element follows, or else consumes the closer.
func (s *scanner) next(field string, delimiter byte) bool {
	if s.accept(',') {
		return true
	}
	if !s.accept(delimiter) {
		s.failUnexpected(field, "a comma or "+string(delimiter))
	}
	return false
}

// readKey reads a member's name and its colon.
func (s *scanner) readKey(field string) []byte {
	name := s.readString(field)
	if !s.accept(':') {
		s.failUnexpected(field, "a colon")
	}
	return name
}

func (s *scanner) expectEnd() {
	if s.peek(); s.pos < len(s.data) {
		s.fail("unexpected text after the JSON, at byte %d", s.pos)
	}
}

func (s *scanner) readBool(field string) bool {
	if s.acceptLiteral("true") {
		return true
	}
	if !s.acceptLiteral("false") {
		s.failUnexpected(field, "true or false")
	}
	return false
}

// readInt reads a whole number from lowest to highest.
func (s *scanner) readInt(field string, minimum, maximum int64) int64 {
	negative := s.accept('-')
	start := s.pos
	var n int64
	for ; s.pos < len(s.data) && s.data[s.pos]-'0' <= 9; s.pos++ {
		if digit := int64(s.data[s.pos] - '0'); n > (math.MaxInt64-digit)/10 {
			n = math.MaxInt64
		} else {
			n = n*10 + digit
		}
	}
	if negative {
		n = -n
	}
	switch rest := s.data[s.pos:]; {
	case s.pos == start:
		s.failUnexpected(field, "a whole number")
	case s.data[start] == '0' && s.pos > start+1:
		s.fail("%s: a number cannot begin with 0", field)
	case len(rest) > 0 && (rest[0] == '.' || rest[0]|0x20 == 'e'):
		s.fail("%s: must be a whole number, with no fraction or exponent", field)
	case n < minimum:
		s.fail("%s: must be at least %d", field, minimum)
	case n > maximum:
		s.fail("%s: must be at most %d", field, maximum)
	}
	return n
}

// readValue skips any JSON value and returns it as written.
func (s *scanner) readValue(field string) []byte {
	s.peek()
	start := s.pos
	s.skip(field, 0)
	return s.data[start:s.pos]
}

func (s *scanner) skip(field string, depth int) {
	if depth > maxDepth {
		s.fail("%s: nested more than %d deep", field, maxDepth)
		return
	}
	switch s.peek() {
	case '"':
		s.readQuoted(field)
	case '[':
		for more := s.enterArray(field); more; more = s.next(field, ']') {
			s.skip(field, depth+1)
		}
	case '{':
		for more := s.enterObject(field); more; more = s.next(field, '}') {
			s.readKey(field)
			s.skip(field, depth+1)
		}
	default:
		scalar := s.data[s.pos:]
		if n := bytes.IndexAny(scalar, ",]} \t\r\n"); n >= 0 {
			scalar = scalar[:n]
		}
		if !jsontext.Value(scalar).IsValid() {
			s.failUnexpected(field, "a value")
			return
		}
		s.pos += len(scalar)
	}
}
