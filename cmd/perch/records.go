package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/perch/perch/nostr"
)

// record is the text of what should be one event.
type record struct {
	line  int          // where it starts
	text  []byte       // nil if err is set
	event *nostr.Event // set by batch.check; nil for a message with no event
	err   error
}

// recordReader splits an import file into records without holding more than one.
// JSON Lines are split at line ends, so that a broken line affects no other.
// Arrays and indented JSON are split by their brackets.
type recordReader struct {
	in         *bufio.Reader
	maxBytes   int
	line       int
	arrayDepth int // open around the records
}

func newRecordReader(r io.Reader, maxBytes int) *recordReader {
	return &recordReader{in: bufio.NewReaderSize(decodeText(r), 64<<10), maxBytes: maxBytes, line: 1}
}

// isDrained reports whether the next record has yet to arrive.
func (r *recordReader) isDrained() bool { return r.in.Buffered() == 0 }

// next returns io.EOF after the last record.
func (r *recordReader) next() (record, error) {
	for {
		separators := " \t\n" + byteOrderMark
		if r.arrayDepth > 0 {
			separators += ","
		}
		c, err := r.skip(separators)
		if errors.Is(err, io.EOF) && r.arrayDepth > 0 {
			r.arrayDepth = 0
			return record{line: r.line, err: errors.New("the file ends before its array does")}, nil
		} else if err != nil {
			return record{}, err
		}
		var after byte
		var lineEnds bool
		if c == '[' || c == '{' {
			after, lineEnds = r.peekAfterBracket()
		}
		switch {
		case r.line == 1 && r.isCompressed():
			return record{}, errors.New("the file is compressed; pipe it through zcat or zstdcat into 'perch import -'")
		case c == '[' && (after == '{' || after == '[' || after == ']'):
			r.arrayDepth++
		case c == ']' && r.arrayDepth > 0:
			r.arrayDepth--
		case r.arrayDepth > 0 || (lineEnds && after == '"'):
			return r.readValue()
		default:
			return r.readLine()
		}
		_, _ = r.in.Discard(1) // skip has seen it
	}
}

// isCompressed detects the magic bytes of gzip and of Zstandard.
func (r *recordReader) isCompressed() bool {
	start, _ := r.in.Peek(2)
	return string(start) == "\x1f\x8b" || string(start) == "\x28\xb5"
}

// peekAfterBracket looks past an opening bracket for the next byte that is not space.
func (r *recordReader) peekAfterBracket() (after byte, lineEnds bool) {
	for n := 2; ; n++ {
		ahead, err := r.in.Peek(n)
		if err != nil {
			return 0, lineEnds
		}
		switch after = ahead[n-1]; after {
		case '\n':
			lineEnds = true
		case ' ', '\t':
		default:
			return after, lineEnds
		}
	}
}

// skip reads past the given bytes, and returns the next without reading it.
func (r *recordReader) skip(chars string) (byte, error) {
	for {
		c, err := r.in.ReadByte()
		if err != nil {
			return 0, err
		}
		if strings.IndexByte(chars, c) < 0 {
			return c, r.in.UnreadByte()
		}
		if c == '\n' {
			r.line++
		}
	}
}

func (r *recordReader) readLine() (record, error) {
	var text []byte
	length, err := 0, bufio.ErrBufferFull
	for errors.Is(err, bufio.ErrBufferFull) {
		var part []byte
		part, err = r.in.ReadSlice('\n')
		part = bytes.TrimSuffix(part, []byte{'\n'})
		if length += len(part); length <= r.maxBytes {
			text = append(text, part...)
		}
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return record{}, err
	}
	r.line++
	return r.newRecord(r.line-1, text, length), nil
}

// readValue reads to the bracket that closes its first, or with none, to a comma or line end.
func (r *recordReader) readValue() (record, error) {
	var text []byte
	var inString, escaped bool
	start, length, depth := r.line, 0, 0
	for done := false; !done; {
		c, err := r.in.ReadByte()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return record{}, err
		}
		switch {
		case c == '\n':
			r.line++
			inString, escaped, done = false, false, depth == 0
		case inString:
			inString, escaped = escaped || c != '"', !escaped && c == '\\'
		case c == '"':
			inString = true
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			if depth--; depth < 0 && c == ']' && r.arrayDepth > 0 {
				r.arrayDepth--
			}
			done = depth <= 0
		case c == ',':
			done = depth == 0
		}
		if length++; length <= r.maxBytes {
			text = append(text, c)
		}
	}
	return r.newRecord(start, text, length), nil
}

func (r *recordReader) newRecord(line int, text []byte, length int) record {
	if length > r.maxBytes {
		return record{line: line, err: fmt.Errorf("%d bytes is over max-message, %d", length, r.maxBytes)}
	}
	return record{line: line, text: text}
}
