package disk

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"strconv"
	"strings"
	"unsafe"

	"github.com/perch/perch/varint"
)

const (
	eventKind = 'e'
	markKind  = 'm'
	stateKind = 's'

	sumLen   = 4
	checkLen = 2
)

// Record is one stored event.
type Record struct {
	Seq       uint64
	FirstSeen int64
	// JSON has no raw line feed. The database shares this string and never copies it.
	JSON string
}

// entry is a key with its value. No stored value is empty, so an empty one means deletion.
type entry struct{ key, value string }

func (e entry) isDeletion() bool { return e.value == "" }

// bytesOf views s as bytes, which must not be changed.
func bytesOf(s string) []byte {
	return unsafe.Slice(unsafe.StringData(s), len(s))
}

func checksum(head, payload []byte) uint32 {
	table := crc32.MakeTable(crc32.Castagnoli) // Built once by the library.
	return crc32.Update(crc32.Checksum(head, table), table, payload)
}

func computeKeyCheck(body []byte) uint16 {
	return uint16(checksum(body, nil) & 0xffff)
}

func appendKeyCheck(body []byte) string {
	return string(binary.BigEndian.AppendUint16(body, computeKeyCheck(body)))
}

// encodeSeqPrefix starts the key of the event at seq, and of no other.
func encodeSeqPrefix(seq uint64) []byte {
	width := (bits.Len64(seq) + 7) / 8
	prefix := append(make([]byte, 0, 32), eventKind, byte(width))
	return binary.BigEndian.AppendUint64(prefix, seq<<(64-8*width))[:len(prefix)+width]
}

func encodeEvent(r Record) entry {
	head := varint.AppendSigned(encodeSeqPrefix(r.Seq), r.FirstSeen)
	return entry{appendKeyCheck(binary.BigEndian.AppendUint32(head, checksum(head, bytesOf(r.JSON)))), r.JSON}
}

func parseEventKey(key []byte) (seq uint64, firstSeen int64, ok bool) {
	if len(key) < 2 || key[1] > 8 || len(key) < 2+int(key[1]) {
		return 0, 0, false
	}
	seqEnd := 2 + int(key[1])
	for _, b := range key[2:seqEnd] {
		seq = seq<<8 | uint64(b)
	}
	firstSeen, n, err := varint.DecodeSigned(key[seqEnd:])
	return seq, firstSeen, err == nil && len(key) == seqEnd+n+sumLen+checkLen
}

func encodeStatePrefix(name string) string { return string(stateKind) + escape(name) }
func encodeStateKey(name string) string    { return appendKeyCheck([]byte(encodeStatePrefix(name))) }
func decodeStateName(key string) string    { return unescape(key[1 : len(key)-checkLen]) }
func decodeStateText(value string) string  { return unescape(value[sumLen:]) }

func encodeText(key, text string) entry {
	text = escape(text)
	sum := binary.BigEndian.AppendUint32(nil, checksum(bytesOf(key), bytesOf(text)))
	return entry{key, string(sum) + text}
}

func encodeMark(lastSeq uint64) entry {
	return encodeText(appendKeyCheck([]byte{markKind}), strconv.FormatUint(lastSeq, 10))
}

func escape(s string) string {
	return strings.ReplaceAll(strings.ReplaceAll(s, "%", "%25"), "\n", "%0A")
}

func unescape(s string) string {
	return strings.ReplaceAll(strings.ReplaceAll(s, "%0A", "\n"), "%25", "%")
}

// verifyCommand reports whether the checksums of a command are valid, and returns the seq that it
// refers to, if any. A deletion has no value.
func verifyCommand(key, value []byte) (seq uint64, ok bool) {
	body := len(key) - checkLen
	if body < 1 || binary.BigEndian.Uint16(key[body:]) != computeKeyCheck(key[:body]) {
		return 0, false
	}
	switch key[0] {
	case eventKind:
		if seq, _, ok = parseEventKey(key); !ok || len(value) == 0 {
			return seq, ok
		}
		head := body - sumLen
		return seq, binary.BigEndian.Uint32(key[head:]) == checksum(key[:head], value)
	case markKind:
		if !isTextIntact(key, value) {
			return 0, false
		}
		seq, err := strconv.ParseUint(string(value[sumLen:]), 10, 64)
		return seq, err == nil
	case stateKind:
		return 0, len(value) == 0 || isTextIntact(key, value)
	}
	return 0, false
}

func isTextIntact(key, value []byte) bool {
	return len(value) >= sumLen && binary.BigEndian.Uint32(value) == checksum(key, value[sumLen:])
}
