// Package authproxy holds clients' dedicated connections to archives. An archive's
// challenge goes down, the signed answer goes up, and what is read goes to that client
// alone. The edge never holds a user's key.
package authproxy

import (
	"context"
	"net/http"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/nostr"
)

// Archive is what this package needs of an archive.
type Archive interface {
	Profile() archiveclient.Profile
	RestrictedKinds() []nostr.Kind
	AuthURL() string
	Dial(ctx context.Context, header http.Header, onChallenge func(string)) (*archiveclient.Conn, error)
	// ReadEvents returns the matches that are not obsolete, from conn, or if that is nil under the edge's key.
	ReadEvents(ctx context.Context, conn *archiveclient.Conn, filter *nostr.Filter) ([]*nostr.Event, error)
}

// Pool is the state that the proxies to one set of archives share.
type Pool struct {
	env      *backend.Env
	archives []Archive // in order of preference
	isKeyed  bool      // the cache is filled under a key, and is for members only
	probes   accessProbes
	verified verifiedEventCache
}

// NewPool returns a pool with no connections.
func NewPool(env *backend.Env, archives []Archive, isKeyed bool) *Pool {
	return &Pool{env: env, archives: archives, isKeyed: isKeyed}
}

// SelectAuthArchive returns the archive that clients authenticate to, or nil if none uses
// AUTH. It is one archive only, since stock clients hold one challenge: the first that
// is connected, and of those the first that is known to restrict reads.
func (p *Pool) SelectAuthArchive() (selected Archive) {
	bestRank := 0
	for _, a := range p.archives {
		profile, rank := a.Profile(), 1
		if profile.Connected {
			rank += 2
		}
		if profile.Gated || profile.Groups || len(a.RestrictedKinds()) > 0 {
			rank++
		}
		if rank > bestRank && (p.isKeyed || profile.UsesAuth || profile.Groups) {
			selected, bestRank = a, rank
		}
	}
	return selected
}
