package cache

import (
	"encoding/binary"
	"encoding/hex"
	"hash/maphash"
	"slices"

	"github.com/perch/perch/nostr"
)

// allEventsKey is the key that all events are indexed under.
const allEventsKey = 1

// hasher computes the lookup keys of events, which are never 0.
//
// Its seeds are secret and new at each start, so collisions cannot be constructed. Ids, of which
// 32 bits are kept, are compared in full. Postings and tombstones use only the 64-bit hash: among
// 20 million keys, one lookup in 10^12 collides.
type hasher struct{ ids, authors, names, values maphash.Seed }

func newHasher() hasher {
	return hasher{maphash.MakeSeed(), maphash.MakeSeed(), maphash.MakeSeed(), maphash.MakeSeed()}
}

func (h *hasher) getIDKey(id *nostr.ID) uint32 { return max(1, uint32(maphash.Bytes(h.ids, id[:]))) }

func (h *hasher) getAuthorKey(key *nostr.PubKey) uint64 {
	return max(1, maphash.Bytes(h.authors, key[:]))
}

func (h *hasher) getTagKey(name, value string) uint64 {
	return max(1, maphash.String(h.names, name)^maphash.String(h.values, value))
}

func (h *hasher) getAddressKey(a nostr.Address) uint64 {
	var owner [len(a.PubKey) + 2]byte
	binary.BigEndian.PutUint16(owner[copy(owner[:], a.PubKey[:]):], uint16(a.Kind))
	return max(1, maphash.Bytes(h.authors, owner[:])^maphash.String(h.values, a.D))
}

// getDeletionKey returns the key of id together with the author of a deletion that names it.
func (h *hasher) getDeletionKey(id nostr.ID, deleter nostr.PubKey) uint64 {
	return max(1, maphash.Comparable(h.ids, [2][32]byte{id, deleter}))
}

// appendKeys appends the distinct keys that the event is indexed under.
func (h *hasher) appendKeys(dst []uint64, e *nostr.Event) []uint64 {
	dst = append(dst, allEventsKey, h.getAuthorKey(&e.PubKey))
	for name, value := range e.Tags() {
		dst = append(dst, h.getTagKey(name, value))
	}
	slices.Sort(dst)
	return slices.Compact(dst)
}

// getRecipientKey returns the key of the p tag that names a public key.
func (h *hasher) getRecipientKey(key *nostr.PubKey) uint64 {
	var text [2 * len(key)]byte
	hex.Encode(text[:], key[:])
	return max(1, maphash.String(h.names, "p")^maphash.Bytes(h.values, text[:]))
}
