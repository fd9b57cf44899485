package nostr

import (
	"encoding/binary"
	"encoding/json/jsontext"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
	"unsafe"
)

const (
	hexDigits = "0123456789abcdef"
	// The characters that have a short escape, and the letter of each.
	shortEscaped  = "\n\"\\\r\t\b\f"
	escapeLetters = `n"\rtbf`
)

// AppendString appends s as JavaScript's JSON.stringify writes it, which is the
// form that event ids are hashed over. Invalid UTF-8 becomes U+FFFD.
func AppendString(dst []byte, s string) []byte {
	dst, _ = jsontext.AppendQuote(dst, s) // the error only reports the replacement
	return dst
}

// unquote decodes a string that the scanner has already found valid.
func unquote(quoted string) string {
	if strings.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, quoted)
	return unsafe.String(unsafe.SliceData(text), len(text)) // a conversion would allocate again
}

// escaping classifies the escapes in a JSON string.
type escaping uint8

const (
	verbatim     escaping = iota // no escapes
	escaped                      // only the escapes that AppendString writes
	nonCanonical                 // others too, such as \/ or \u00E9
)

// readQuoted reads a string and returns it as written, quotes included.
func (s *scanner) readQuoted(field string) ([]byte, escaping) {
	if !s.accept('"') {
		s.failUnexpected(field, "a string")
		return []byte(`""`), verbatim
	}
	start, escapes := s.pos-1, verbatim
	for s.pos += countPlainBytes(s.data[s.pos:]); s.pos < len(s.data); s.pos += countPlainBytes(s.data[s.pos:]) {
		switch c := s.data[s.pos]; {
		case c == '\\':
			escapes = max(escapes, s.readEscape(field))
		case c != '"':
			s.fail("%s: unescaped control character at byte %d", field, s.pos)
		case !utf8.Valid(s.data[start:s.pos]):
			s.fail("%s: not valid UTF-8", field)
		default:
			s.pos++
			return s.data[start:s.pos], escapes
		}
	}
	s.fail("%s: the JSON ends inside a string", field)
	return []byte(`""`), verbatim
}

// countPlainBytes counts the bytes before the first quote, backslash or control
// character, eight at a time.
func countPlainBytes(b []byte) int {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	n := 0
	for ; n+8 <= len(b); n += 8 {
		w := binary.LittleEndian.Uint64(b[n:])
		if ((w-ones*' ')|((w^(ones*'"'))-ones)|((w^(ones*'\\'))-ones))&^w&highs != 0 {
			break
		}
	}
	for n < len(b) && b[n] >= ' ' && b[n] != '"' && b[n] != '\\' {
		n++
	}
	return n
}

// readEscape skips the escape sequence at the scanner's position.
func (s *scanner) readEscape(field string) escaping {
	rest := s.data[s.pos:]
	if len(rest) > 1 && strings.IndexByte(escapeLetters+"/", rest[1]) >= 0 {
		s.pos += 2
		if rest[1] == '/' {
			return nonCanonical
		}
		return escaped
	}
	r, ok := parseCodeUnit(rest)
	if !ok {
		s.fail("%s: bad escape sequence at byte %d", field, s.pos)
		return escaped
	}
	s.pos += 6
	if utf16.IsSurrogate(r) {
		// Decoders turn a lone surrogate into U+FFFD, which is not what was signed.
		if low, _ := parseCodeUnit(rest[6:]); utf16.DecodeRune(r, low) == utf8.RuneError {
			s.fail("%s: lone surrogate at byte %d", field, s.pos-6)
			return escaped
		}
		s.pos += 6
	}
	if r < ' ' && strings.IndexByte(shortEscaped, byte(r)) < 0 && rest[5] == hexDigits[r&15] {
		return escaped
	}
	return nonCanonical
}

// parseCodeUnit reads a leading \uXXXX.
func parseCodeUnit[T string | []byte](b T) (rune, bool) {
	if len(b) < 6 || b[0] != '\\' || b[1] != 'u' {
		return 0, false
	}
	n, err := strconv.ParseUint(string(b[2:6]), 16, 16)
	return rune(n), err == nil
}

// readString reads and decodes a string. The result may alias the input.
func (s *scanner) readString(field string) []byte {
	raw, escapes := s.readQuoted(field)
	if escapes == verbatim {
		return raw[1 : len(raw)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, raw) // readQuoted has reported any error
	return text
}

// readCanonical reads a string and returns it as AppendString would write it.
func (s *scanner) readCanonical(field string) []byte {
	raw, escapes := s.readQuoted(field)
	if escapes == nonCanonical {
		return AppendString(nil, unquote(string(raw)))
	}
	return raw
}
