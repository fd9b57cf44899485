package policy

import (
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/nostr"
)

// Challenger is the part of a transport that sends NIP-42 challenges.
type Challenger interface {
	Challenge(challenge, archiveURL string)
}

// Identity is the keys that one client has proved, and the node's challenge to it.
type Identity struct {
	Challenger Challenger // nil if the transport cannot send a challenge

	keys      atomic.Pointer[[]nostr.PubKey]
	mu        sync.Mutex
	challenge string
}

// Keys returns the keys that the client has authenticated as.
func (id *Identity) Keys() []nostr.PubKey {
	if keys := id.keys.Load(); keys != nil {
		return *keys
	}
	return nil
}

// AddKey records an authentication.
func (id *Identity) AddKey(key nostr.PubKey) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if keys := id.Keys(); !slices.Contains(keys, key) {
		id.keys.Store(new(append(slices.Clip(keys), key)))
	}
}

// SendChallenge sends the node's own challenge, once. An open node does not send it
// unless a request needs it, since clients would prompt their users for nothing.
func (id *Identity) SendChallenge() {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.challenge == "" && id.Challenger != nil {
		id.challenge = rand.Text()
		id.Challenger.Challenge(id.challenge, "")
	}
}

// IsOwnChallenge reports whether the AUTH event answers the challenge of SendChallenge.
func (id *Identity) IsOwnChallenge(e *nostr.Event) bool {
	challenge, _ := e.Tag("challenge")
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.challenge != "" && challenge == id.challenge
}
