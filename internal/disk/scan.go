package disk

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	setHeader = "*3\r\n$3\r\nset\r\n"
	delHeader = "*2\r\n$3\r\ndel\r\n"

	// maxField bounds a key or value, and so what a damaged length can make a scan allocate.
	maxField   = 128 << 20
	maxCommand = 2*maxField + 64
	scanBuffer = 256 << 10
)

var (
	errIncomplete = errors.New("incomplete command")
	errMalformed  = errors.New("malformed command")
)

// command is one intact command of the log. Its slices point into the scan's buffer.
type command struct {
	raw, key, value []byte
	seq             uint64
}

// parseCommand reads the command at the start of data. It fails with
// errIncomplete if more data could still make one of it.
func parseCommand(data []byte) (c command, err error) {
	isSet := len(data) > 1 && data[1] == setHeader[1]
	header := delHeader
	if isSet {
		header = setHeader
	}
	rest, err := skipLiteral(data, header)
	if err != nil {
		return c, err
	}
	if c.key, rest, err = parseField(rest); err != nil {
		return c, err
	}
	if isSet {
		if c.value, rest, err = parseField(rest); err != nil {
			return c, err
		}
	}
	var intact bool
	if c.seq, intact = verifyCommand(c.key, c.value); !intact {
		return c, errMalformed
	}
	c.raw = data[:len(data)-len(rest)]
	return c, nil
}

func parseField(data []byte) (field, rest []byte, err error) {
	if rest, err = skipLiteral(data, "$"); err != nil {
		return nil, nil, err
	}
	size := 0
	for ; len(rest) > 0 && '0' <= rest[0] && rest[0] <= '9'; rest = rest[1:] {
		if size = size*10 + int(rest[0]-'0'); size == 0 || size > maxField {
			return nil, nil, errMalformed
		}
	}
	if rest, err = skipLiteral(rest, "\r\n"); err != nil {
		return nil, nil, err
	}
	if size == 0 {
		return nil, nil, errMalformed
	}
	if len(rest) < size {
		return nil, nil, errIncomplete
	}
	field = rest[:size]
	rest, err = skipLiteral(rest[size:], "\r\n")
	return field, rest, err
}

func skipLiteral(data []byte, literal string) ([]byte, error) {
	n := min(len(data), len(literal))
	if string(data[:n]) != literal[:n] {
		return nil, errMalformed
	}
	if n < len(literal) {
		return nil, errIncomplete
	}
	return data[n:], nil
}

// scanResult summarizes a scanned log.
type scanResult struct {
	size     int64
	commands int
	lastSeq  uint64

	gaps       int   // ranges of unreadable bytes
	gapBytes   int64 // their total length
	firstGap   int64 // where the first one starts
	intactEnd  int64 // where the last intact command ends
	nonZeroEnd int64 // where the last unreadable byte other than zero ends
	torn       bool  // the only gap is at the end, and is what an interrupted write leaves
}

func (s *scanResult) isCorrupt() bool { return s.gaps > 0 && !s.torn }

// getLogAttrs returns the gaps as log attributes.
func (s *scanResult) getLogAttrs() []any {
	return []any{"lost_bytes", s.gapBytes, "gap_count", s.gaps, "first_offset", s.firstGap, "intact_records", s.commands}
}

func (s *scanResult) addCommand(c command) {
	s.size += int64(len(c.raw))
	s.intactEnd = s.size
	s.commands++
	s.lastSeq = max(s.lastSeq, c.seq)
}

func (s *scanResult) addUnreadable(unreadable []byte) {
	if s.gaps == 0 {
		s.firstGap = s.size
	}
	if s.size == s.intactEnd {
		s.gaps++
	}
	if n := len(bytes.TrimRight(unreadable, "\x00")); n > 0 {
		s.nonZeroEnd = s.size + int64(n)
	}
	s.gapBytes += int64(len(unreadable))
	s.size += int64(len(unreadable))
}

// scan reads a log up to its size at the time of the call, and passes each intact command to
// visit, which may be nil.
func scan(file *os.File, visit func(command) error) (scanResult, error) {
	var result scanResult
	info, err := file.Stat()
	if err != nil {
		return result, err
	}
	var (
		current command
		intact  bool
	)
	scanner := bufio.NewScanner(io.NewSectionReader(file, 0, info.Size()))
	scanner.Buffer(make([]byte, min(scanBuffer, info.Size()+1)), maxCommand)
	scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		c, failure := parseCommand(data)
		if len(data) == 0 || !atEOF && errors.Is(failure, errIncomplete) {
			return 0, nil, nil
		}
		if current, intact = c, failure == nil; intact {
			return len(c.raw), c.raw, nil
		}
		// No length can be trusted here: try each offset where a command could start.
		if next := bytes.IndexByte(data[1:], setHeader[0]); next >= 0 {
			data = data[:1+next]
		}
		return len(data), data, nil
	})
	for scanner.Scan() {
		if !intact {
			result.addUnreadable(scanner.Bytes())
			continue
		}
		result.addCommand(current)
		if visit != nil {
			if err := visit(current); err != nil {
				return result, err
			}
		}
	}
	if err := scanner.Err(); err != nil {
		return result, fmt.Errorf("reading the log: %w", err)
	}
	result.torn, err = hasTornTail(file, &result)
	return result, err
}

// hasTornTail reports whether all unreadable bytes are at the end of the log, and are an incomplete
// command, zeros, or an incomplete command followed by zeros.
func hasTornTail(file *os.File, result *scanResult) (bool, error) {
	size := max(0, result.nonZeroEnd-result.intactEnd)
	if result.gaps != 1 || result.firstGap != result.intactEnd || size > maxCommand {
		return false, nil
	}
	tail, err := io.ReadAll(io.NewSectionReader(file, result.intactEnd, size))
	if err != nil {
		return false, err
	}
	_, err = parseCommand(tail)
	// If another process is writing, the command may be complete by now.
	return !errors.Is(err, errMalformed), nil
}
