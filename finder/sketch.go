package finder

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/perch/perch/nostr"
)

// sketchSize is how many authors are counted exactly. Beyond it the standard error is 6%.
const sketchSize = 256

// author is a keyed hash of a public key. With the salt secret, nobody can
// search for keys whose small hashes would inflate an estimate.
type author uint32

// anonymous stands for the authors of all private events together.
const anonymous author = math.MaxUint32

func hashAuthor(salt uint64, key *nostr.PubKey) author {
	var input [8 + len(key)]byte
	binary.BigEndian.PutUint64(input[:], salt)
	copy(input[8:], key[:])
	sum := sha256.Sum256(input[:])
	return author(binary.BigEndian.Uint32(sum[:]))
}

// sketch counts distinct authors by keeping the smallest hashes, in order.
// Neither the order of additions nor their repetition changes it.
type sketch []author

// add reports whether the sketch changed.
func (s *sketch) add(a author) bool {
	at, found := slices.BinarySearch(*s, a)
	if found || at == sketchSize {
		return false
	}
	*s = slices.Insert((*s)[:min(len(*s), sketchSize-1)], at, a)
	return true
}

func (s sketch) count() int {
	if len(s) < sketchSize {
		return len(s)
	}
	return max(sketchSize, int((sketchSize-1)<<32/uint64(s[sketchSize-1])))
}

func (s sketch) MarshalText() ([]byte, error) {
	raw := make([]byte, 0, 4*len(s))
	for _, a := range s {
		raw = binary.BigEndian.AppendUint32(raw, uint32(a))
	}
	return base64.StdEncoding.AppendEncode(nil, raw), nil
}

func (s *sketch) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil || len(raw)%4 != 0 {
		return errors.New("not a sketch of authors")
	}
	for hash := range slices.Chunk(raw, 4) {
		s.add(author(binary.BigEndian.Uint32(hash)))
	}
	return nil
}
