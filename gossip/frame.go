package gossip

import (
	"bytes"
	"encoding/base64"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/r3labs/sse/v2"
)

// A frame is one server-sent event:
//
//	data: <base64>
//	id: <seq> <clock>
//	event: <kind>
//
// The kind comes last and none is a prefix of another, because the SSE reader
// returns its buffer when a connection breaks: no truncated frame parses.
type frame struct {
	kind  frameKind
	seq   uint64
	clock time.Duration // the source's monotonic clock
	data  []byte
}

type frameKind string

const (
	// kindResume opens a feed and follows each gap: entries continue after its data, a position in JSON.
	kindResume frameKind = "resume"
	// kindPart is a leading piece of a large entry.
	kindPart frameKind = "part"
	// kindEntry is an entry, or its last piece.
	kindEntry     frameKind = "entry"
	kindHeartbeat frameKind = "beat"
)

const (
	// partSize keeps frames small: the SSE reader scans an unfinished event anew
	// after every read, which is quadratic in its size.
	partSize     = 24 << 10
	maxFrameSize = 64 << 10
)

var errBadFrame = errors.New("malformed or truncated feed frame")

func (f *frame) appendTo(dst []byte) []byte {
	return f.appendTrailer(appendData(dst, f.data))
}

func appendData(dst, data []byte) []byte {
	return base64.StdEncoding.AppendEncode(append(dst, "data: "...), data)
}

func (f *frame) appendTrailer(dst []byte) []byte {
	dst = strconv.AppendUint(append(dst, "\nid: "...), f.seq, 10)
	dst = strconv.AppendInt(append(dst, ' '), int64(f.clock), 10)
	return append(append(append(dst, "\nevent: "...), f.kind...), "\n\n"...)
}

// encodeBody does the costly part of encoding an entry, which needs no number
// and so no lock: all of it but the last frame's trailer, for which it leaves room.
func encodeBody(payload []byte) []byte {
	const partOverhead, trailer = 32, 64
	body := make([]byte, 0, base64.StdEncoding.EncodedLen(len(payload))+len(payload)/partSize*partOverhead+trailer)
	for ; len(payload) > partSize; payload = payload[partSize:] {
		body = (&frame{kind: kindPart, data: payload[:partSize]}).appendTo(body)
	}
	return appendData(body, payload)
}

func parseFrame(event []byte) (frame, error) {
	rest, hasData := bytes.CutPrefix(event, []byte("data: "))
	encoded, rest, _ := bytes.Cut(rest, []byte("\nid: "))
	id, kind, _ := strings.Cut(string(rest), "\nevent: ")
	seqText, clockText, _ := strings.Cut(id, " ")

	data, dataErr := base64.StdEncoding.AppendDecode(nil, encoded)
	seq, seqErr := strconv.ParseUint(seqText, 10, 64)
	clock, clockErr := strconv.ParseUint(clockText, 10, 63)
	if !hasData || errors.Join(dataErr, seqErr, clockErr) != nil {
		return frame{}, errBadFrame
	}
	return frame{kind: frameKind(kind), seq: seq, clock: time.Duration(clock), data: data}, nil
}

// readFrame reassembles large entries, so it never returns kindPart. It adds the bytes read to byteCount.
func readFrame(events *sse.EventStreamReader, byteCount *atomic.Int64) (frame, error) {
	var parts [][]byte
	for size := 0; ; {
		event, err := events.ReadEvent()
		if err != nil {
			return frame{}, err
		}
		byteCount.Add(int64(len(event) + len("\n\n")))
		f, err := parseFrame(event)
		switch size += len(f.data); {
		case err != nil:
			return frame{}, err
		case size > MaxMessage:
			return frame{}, errTooLarge
		case f.kind == kindPart && len(f.data) == partSize:
			parts = append(parts, f.data)
		case f.kind == kindEntry && parts != nil:
			f.data = bytes.Join(append(parts, f.data), nil)
			return f, nil
		case parts == nil && (f.kind == kindEntry || f.kind == kindResume || f.kind == kindHeartbeat):
			return f, nil
		default:
			return frame{}, errBadFrame
		}
	}
}
