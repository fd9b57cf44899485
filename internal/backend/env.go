package backend

import (
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/policy"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// ErrShuttingDown refuses work that comes after Env.Workers has stopped.
var ErrShuttingDown = nostr.Refuse(nostr.PrefixError, "the node is shutting down")

// Env is what a node shares with its backend.
type Env struct {
	NodeID   string // differs for each process
	Started  time.Time
	Now      func() time.Time
	Log      *slog.Logger
	Settings atomic.Pointer[Settings]

	Store    *cache.Store
	Verifier *verify.Verifier
	Hub      *live.Hub
	Peers    peer.Sender
	Memory   *budget.Monitor
	Refusals *refusal.Recorder
	Workers  *wait.Group

	DedicatedConnections budget.Budget
}

// Settings are the parts of edge.Config that backends use, with defaults applied.
type Settings struct {
	Rules                  policy.Rules
	CacheSize              int64
	DefaultLimit, MaxLimit int
	ForwardClientIP        string
	HasPrivateKinds        bool // Rules.Private was configured, and is not the default

	// CacheIdentity is the same for two edges exactly when one's cache would do for the other.
	CacheIdentity string
	Archives      []Archive
	ArchiveKey    *nostr.SecretKey
	Timing
}

// Archive names an archive.
type Archive struct{ URL, AuthURL string }

// Timing is the durations of edge.Config.
type Timing struct{ MaxAge, ArchiveTimeout, FeedCheck time.Duration }

// GetFetchTimeout returns how long a fetch may go on after its query was answered incomplete.
func (t Timing) GetFetchTimeout() time.Duration { return max(4*t.ArchiveTimeout, 10*time.Second) }

// RefuseUnanswered returns the refusal for a request that no archive answered. It
// hides the archives' addresses, which network errors contain, from the client.
func (env *Env) RefuseUnanswered(err error) nostr.Refusal {
	if refused, ok := errors.AsType[nostr.Refusal](err); ok {
		return refused
	}
	if errors.Is(err, archiveclient.ErrTooLarge) {
		return env.Refusals.Refuse(refusal.MessageTooLarge, nostr.PrefixInvalid, "the message is larger than the archive takes")
	}
	env.Log.Debug("no archive answered", "error", err)
	return env.Refusals.Refuse(refusal.ArchiveUnavailable, nostr.PrefixError, "no archive answered; try again")
}

// FormatCursor returns a feed's cursor: a sequence number that is valid within an epoch.
func FormatCursor(epoch string, seq uint64) string { return epoch + "." + strconv.FormatUint(seq, 10) }

// ParseCursor returns the sequence number of a cursor, if it is of that epoch.
func ParseCursor(cursor, epoch string) (seq uint64, ok bool) {
	number, hasEpoch := strings.CutPrefix(cursor, epoch+".")
	seq, err := strconv.ParseUint(number, 10, 64)
	return seq, hasEpoch && err == nil
}
