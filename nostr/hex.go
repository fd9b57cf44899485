package nostr

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
)

// ID is an event's id: the SHA-256 of its serialisation.
type ID [32]byte

// PubKey is an author's BIP-340 public key.
type PubKey [32]byte

func (id ID) String() string    { return hex.EncodeToString(id[:]) }
func (k PubKey) String() string { return hex.EncodeToString(k[:]) }

// Compare orders ids as their hex forms sort.
func (id ID) Compare(other ID) int { return bytes.Compare(id[:], other[:]) }

// Compare orders keys as their hex forms sort.
func (k PubKey) Compare(other PubKey) int { return bytes.Compare(k[:], other[:]) }

// MarshalText writes the id in hex.
func (id ID) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, id[:]), nil }

// MarshalText writes the key in hex.
func (k PubKey) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, k[:]), nil }

// UnmarshalText reads an id in hex.
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

// UnmarshalText reads a key in hex.
func (k *PubKey) UnmarshalText(text []byte) (err error) {
	*k, err = ParsePubKey(string(text))
	return err
}

// ParseID reads 64 lowercase hex digits.
func ParseID(s string) (id ID, err error) {
	if !decodeHex(id[:], s) {
		return ID{}, fmt.Errorf("%.80q is not 64 lowercase hex digits", s)
	}
	return id, nil
}

// ParsePubKey reads 64 lowercase hex digits.
func ParsePubKey(s string) (PubKey, error) {
	id, err := ParseID(s)
	return PubKey(id), err
}

// decodeHex fills dst, whose length is a multiple of four, eight digits at a time.
// encoding/hex would let upper case through, which the protocol forbids.
func decodeHex[T string | []byte](dst []byte, src T) bool {
	if len(src) != 2*len(dst) {
		return false
	}
	const ones = 0x0101010101010101
	var mismatch uint64
	for ; len(dst) >= 4 && len(src) >= 8; dst, src = dst[4:], src[8:] {
		digits := uint64(src[0])<<56 | uint64(src[1])<<48 | uint64(src[2])<<40 | uint64(src[3])<<32 |
			uint64(src[4])<<24 | uint64(src[5])<<16 | uint64(src[6])<<8 | uint64(src[7])
		// A letter has bit 6 set, and is worth 9 more than its low four bits.
		values := (digits&(ones*15) + (digits>>6&ones)*9) & (ones * 15)
		// A byte is a digit if its value encodes to that byte.
		letters := (values + ones*6) >> 4 & ones
		mismatch |= digits ^ (values + ones*'0' + letters*('a'-'0'-10))
		values = (values | values>>4) & 0x00ff00ff00ff00ff
		values = (values | values>>8) & 0x0000ffff0000ffff
		binary.BigEndian.PutUint32(dst, uint32(values|values>>16))
	}
	return mismatch == 0 && len(dst) == 0
}

// readHex reads a string of lowercase hex digits that fills dst.
func (s *scanner) readHex(field string, dst []byte) {
	end := 2*len(dst) + 1
	if s.peek() == '"' {
		if rest := s.data[s.pos:]; len(rest) > end && rest[end] == '"' && decodeHex(dst, rest[1:end]) {
			s.pos += end + 1
			return
		}
	}
	if text := s.readString(field); !decodeHex(dst, text) {
		s.fail("%s: %.80q is not %d lowercase hex digits", field, string(text), 2*len(dst))
	}
}

func appendHex(dst, value []byte) []byte {
	return append(hex.AppendEncode(append(dst, '"'), value), '"')
}
