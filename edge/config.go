package edge

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"reflect"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

// Defaults of the settings that are not limits.
const (
	DefaultPublicURL      = "ws://127.0.0.1:7447"
	DefaultCacheSize      = 256 << 20
	DefaultMaxAge         = 15 * time.Minute
	DefaultArchiveTimeout = 4 * time.Second
	DefaultFeedCheck      = 30 * time.Second
)

// maxArchives is the number of bits in a cache.ArchiveSet.
const maxArchives = 32

// Config describes a node. Zero values mean the defaults.
type Config struct {
	// DataDir is the data directory; "" keeps everything in memory.
	DataDir string
	// PublicURL is the address that clients dial and sign for.
	PublicURL string
	// Archives makes the node an edge. With none it is its own archive.
	Archives []ArchiveConfig
	// ArchiveKey reads a members-only archive, whose events the edge then shows
	// only to clients that the archive admits.
	ArchiveKey *nostr.SecretKey
	// CacheSize bounds events, indexes and coverage together, in bytes.
	CacheSize int64
	// MaxAge is how long coverage and a member's admission are trusted.
	MaxAge time.Duration
	// ArchiveTimeout is how long a client waits for the archives.
	ArchiveTimeout time.Duration
	// FeedCheck is how often each archive's feed is checked against a fetch.
	FeedCheck time.Duration
	// PrivateKinds are shown only to their author and recipients.
	PrivateKinds *nostr.KindSet
	// Members, if not nil, are the only keys that may use a standalone node.
	Members []nostr.PubKey
	// AcceptAuthFor lists the URLs of edges whose clients may authenticate here.
	AcceptAuthFor []string
	// ForwardClientIP names the header that tells archives a client's address.
	ForwardClientIP string
	// AlwaysSendHints adds the third element of EOSE and AUTH on every WebSocket,
	// including those whose URL lacks hints=1.
	AlwaysSendHints bool
	// Identity's fields, where set, replace the archive's in NIP-11.
	Identity nostr.RelayInfo
	Version  string
	Limits   Limits

	// Memory returns the bytes in use and their limit, near which the node sheds
	// work. The default is the Go runtime's, which GOMEMLIMIT sets.
	Memory func() (used, limit int64)
	// SocketMemory, if not nil, returns the bytes of socket buffers that count as in use too.
	SocketMemory func() int64

	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// ArchiveConfig names an archive.
type ArchiveConfig struct {
	URL string
	// AuthURL is what the archive expects in AUTH, if that is not URL.
	AuthURL string
}

// Limits bounds what clients may ask. A zero number means its default.
type Limits struct {
	MaxMessage        int // bytes
	MaxFilterValues   int
	MaxFilters        int // in one request
	MaxSubscriptions  int // on one connection
	MaxLiveQueue      int // bytes of live events waiting for one reader
	DefaultLimit      int
	MaxLimit          int
	MaxFuture         time.Duration // how far ahead a write's created_at may be
	MaxConnections    int
	MaxOwnConnections int // to archives, on behalf of single clients
	MaxSyncItems      int // events in all open NIP-77 reconciliations together
	MaxSyncs          int // open NIP-77 reconciliations

	// NoRateLimit lifts the limits below, which count for each client address.
	NoRateLimit           bool
	ConnectionsPerAddress int
	RequestsPerSecond     float64
	WritesPerSecond       float64
}

// DefaultLimits returns limits set above what real clients do.
func DefaultLimits() Limits {
	return Limits{
		MaxMessage: 1 << 20, MaxFilterValues: 10_000, MaxFilters: 200, MaxSubscriptions: 200,
		MaxLiveQueue: 8 << 20, DefaultLimit: 500, MaxLimit: 5000, MaxFuture: 15 * time.Minute,
		MaxConnections: 50_000, MaxOwnConnections: 20_000, MaxSyncItems: 5_000_000, MaxSyncs: 64,
		ConnectionsPerAddress: 1024, RequestsPerSecond: 500, WritesPerSecond: 100,
	}
}

// Parsing returns the limits that apply while a request is read.
func (l Limits) Parsing() nostr.Limits {
	return nostr.Limits{MaxFilters: l.MaxFilters, MaxFilterValues: l.MaxFilterValues}
}

func (l Limits) withDefaults() Limits {
	fields, defaults := reflect.ValueOf(&l).Elem(), reflect.ValueOf(DefaultLimits())
	for i := range fields.NumField() {
		if fields.Field(i).IsZero() {
			fields.Field(i).Set(defaults.Field(i))
		}
	}
	l.DefaultLimit = min(l.DefaultLimit, l.MaxLimit)
	return l
}

func (c Config) withDefaults() Config {
	c.PublicURL = cmp.Or(c.PublicURL, DefaultPublicURL)
	c.CacheSize = cmp.Or(c.CacheSize, DefaultCacheSize)
	c.MaxAge = cmp.Or(c.MaxAge, DefaultMaxAge)
	c.ArchiveTimeout = cmp.Or(c.ArchiveTimeout, DefaultArchiveTimeout)
	c.FeedCheck = cmp.Or(c.FeedCheck, DefaultFeedCheck)
	c.Limits = c.Limits.withDefaults()
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	if c.Now == nil {
		c.Now = time.Now
	}
	if c.Memory == nil {
		c.Memory = budget.ReadRuntimeMemory
	}
	return c
}

// Validate reports a setting that is wrong, or two that cannot go together.
func (c Config) Validate() error {
	c = c.withDefaults()
	err := checkRelayURL("public-url", c.PublicURL)
	for _, edge := range c.AcceptAuthFor {
		err = errors.Join(err, checkRelayURL("accept-auth-for", edge))
	}
	for i, a := range c.Archives {
		err = errors.Join(err, checkRelayURL("archive", a.URL))
		if a.AuthURL != "" {
			err = errors.Join(err, checkRelayURL("archive-auth-url", a.AuthURL))
		}
		switch name := archiveclient.Redact(a.URL); {
		case nostr.SameRelay(a.URL, c.PublicURL):
			err = errors.Join(err, fmt.Errorf("archive: %q is this node's own public-url; give the address that reaches the archive itself", name))
		case slices.ContainsFunc(c.Archives[:i], func(b ArchiveConfig) bool { return a.URL == b.URL }):
			err = errors.Join(err, fmt.Errorf("archive: %q is given twice", name))
		}
	}
	switch n := len(c.Archives); {
	case n > maxArchives:
		err = errors.Join(err, fmt.Errorf("archive: %d are given, and at most %d can be", n, maxArchives))
	case c.ArchiveKey != nil && n != 1:
		err = errors.Join(err, fmt.Errorf("archive-key: needs exactly one archive, which decides who is a member, and %d are given", n))
	case c.Members != nil && n > 0:
		err = errors.Join(err, errors.New("members: only a standalone node has a member list; an edge lets its archive decide"))
	}
	return err
}

func checkRelayURL(setting, address string) error {
	if u, err := url.Parse(address); err != nil || u.Hostname() == "" || (u.Scheme != "ws" && u.Scheme != "wss") {
		return fmt.Errorf("%s: %q is not a ws:// or wss:// URL", setting, archiveclient.Redact(address))
	}
	return nil
}

func (c *Config) getRole() cache.Role {
	if len(c.Archives) > 0 {
		return cache.RoleCache
	}
	return cache.RoleArchive
}

func (c *Config) getPrivateKinds() nostr.KindSet {
	if c.PrivateKinds != nil {
		return *c.PrivateKinds
	}
	return nostr.KindSet{Kinds: []nostr.Kind{4, nostr.KindGiftWrap, 21059}}
}

// getCacheIdentity is the same for two edges exactly when one's cache would do for the other.
func (c *Config) getCacheIdentity() string {
	if len(c.Archives) == 0 {
		return ""
	}
	var parts []string
	for _, a := range c.Archives {
		parts = append(parts, a.URL)
	}
	slices.Sort(parts)
	if parts = append(parts, c.getPrivateKinds().String()); c.ArchiveKey != nil {
		parts = append(parts, c.ArchiveKey.PubKey().String())
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:16])
}

// listRelayURLs lists the URLs that mean this node: its own, its edges' and its archives'.
func (c *Config) listRelayURLs() []string {
	names := append([]string{c.PublicURL}, c.AcceptAuthFor...)
	for _, a := range c.Archives {
		names = append(names, cmp.Or(a.AuthURL, a.URL))
	}
	return names
}
