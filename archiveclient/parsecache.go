package archiveclient

import (
	"bytes"
	"hash/maphash"
	"weak"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/perch/perch/nostr"
)

const parseCacheSize = 64

// parseCache shares a large event among the dedicated connections on which it arrives.
// A copy for each of them would be garbage faster than the collector frees it.
type parseCache struct {
	seed   maphash.Seed
	events *lru.Cache[uint64, weak.Pointer[nostr.Event]] // by the hash of their text
}

func newParseCache() parseCache {
	events, _ := lru.New[uint64, weak.Pointer[nostr.Event]](parseCacheSize) // fails only for a size below 1
	return parseCache{maphash.MakeSeed(), events}
}

// parseMessage is nostr.ParseRelayMessage for a message of at least headLength bytes.
func (c parseCache) parseMessage(message []byte) (nostr.RelayMessage, error) {
	_, eventText, _ := bytes.Cut(message, []byte("{"))
	key, m := maphash.Bytes(c.seed, eventText), parseHead(message)
	cached, _ := c.events.Get(key)
	if m.Event = cached.Value(); m.Event != nil && m.Verb == nostr.VerbEvent && m.Sub != "" {
		return m, nil
	}
	m, err := nostr.ParseRelayMessage(message)
	if err == nil && m.Event != nil {
		c.events.Add(key, weak.Make(m.Event))
	}
	return m, err
}
