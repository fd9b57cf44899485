// Package archiveclient talks to an archive, which may be any NIP-01 relay. It
// keeps inside the relay's limits, stated or learnt, and never lets a fault pass
// for an empty answer.
//
// An Archive holds three connections, so that none can hold up another: the
// feed, reads, and writes. It opens more to retry queries in isolation.
// Events that it hands over are parsed, have their true id and match what was
// asked. Config.Environment checks the signatures of a page; those of a feed or
// a subscription are left to the listener. Pages reads a filter to its limit, with proofs.
// A relay's refusal is an error that wraps a nostr.Refusal.
package archiveclient

import (
	"cmp"
	"errors"
	"log/slog"
	"math"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

// Environment is what the client needs from the owner of the events. It must be safe for concurrent use.
type Environment interface {
	// Verify returns the events whose signature is valid.
	Verify([]*nostr.Event) []*nostr.Event
	// IsObsolete reports whether the event is known to be replaced or deleted.
	IsObsolete(*nostr.Event) bool
	// Now returns a monotonic time in nanoseconds, above zero.
	Now() int64
}

// defaultEnvironment accepts every event.
type defaultEnvironment struct{ epoch time.Time }

func (defaultEnvironment) Verify(events []*nostr.Event) []*nostr.Event { return events }
func (defaultEnvironment) IsObsolete(*nostr.Event) bool                { return false }
func (e defaultEnvironment) Now() int64                                { return int64(time.Since(e.epoch)) + 1 }

// Config describes an archive. Only URL is required.
type Config struct {
	URL string
	// AuthURL is what the archive expects in AUTH. The default is URL, less its user and query.
	AuthURL string
	// Key authenticates reads and the feed when the archive demands it. It is never used for writes.
	Key *nostr.SecretKey
	// Timeout bounds each request whose context has no deadline of its own. It also
	// bounds dials and pongs, which get two seconds at least. The default is 4 s.
	Timeout time.Duration
	// MaxMessage is the longest message read, in bytes. The default is 1 MiB.
	MaxMessage int
	// PageBytes bounds the events of one page, which is truncated and marked
	// Incomplete past it. The default is 64 MiB.
	PageBytes int64
	// ReadBytes bounds the pages that are read side by side, which fail with ErrBusy
	// past it. Half of it bounds the feed's queue. The default is twice PageBytes.
	ReadBytes int64
	// Intake bounds the bytes of pages that are being verified, or processed by the caller.
	// While it is exhausted, a connection is not read past the end of a page. The default has no limit.
	Intake *budget.Budget
	// Memory supplies the parent of the client's budgets. While it is full, fetches fail with ErrBusy.
	Memory *budget.Monitor
	// Environment verifies fetched events. The default checks no signature.
	Environment Environment
	// PrivateKinds are assumed to be hidden from anonymous readers.
	PrivateKinds nostr.KindSet
	// ObservationTTL is how long a failed shape probe or an accepted kind probe is remembered. The default is an hour.
	ObservationTTL time.Duration
	// NodeID is this node's perch.node in NIP-11. An archive that shows the same is refused.
	NodeID string
	// PingInterval is how often the feed's connection is checked. The default is 5 s.
	// Other connections are checked a fifth as often, and whenever a request times out.
	PingInterval time.Duration
	// HTTPClient makes every connection. Its transport must allow upgrades, as http.Transport does.
	HTTPClient *http.Client
	Log        *slog.Logger
	Metrics    *Metrics
}

func (c Config) withDefaults() Config {
	c.AuthURL = cmp.Or(c.AuthURL, Redact(c.URL))
	c.Timeout = cmp.Or(c.Timeout, 4*time.Second)
	c.MaxMessage = cmp.Or(c.MaxMessage, 1<<20)
	c.PageBytes = cmp.Or(c.PageBytes, defaultPageBytes)
	c.ReadBytes = cmp.Or(c.ReadBytes, 2*c.PageBytes)
	c.PingInterval = cmp.Or(c.PingInterval, 5*time.Second)
	c.HTTPClient = cmp.Or(c.HTTPClient, http.DefaultClient)
	c.Intake = cmp.Or(c.Intake, budget.New(nil, math.MaxInt64))
	c.Environment = cmp.Or[Environment](c.Environment, defaultEnvironment{epoch: time.Now()})
	c.ObservationTTL = cmp.Or(c.ObservationTTL, time.Hour)
	if c.Memory == nil { // a monitor that does not run is never short
		c.Memory = budget.NewMonitor(budget.Config{ReadMemory: budget.ReadRuntimeMemory})
	}
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	c.Metrics = cmp.Or(c.Metrics, NewMetrics(nil))
	return c
}

// getStepTimeout returns the timeout of a step that needs no work from the
// archive. It has a minimum, so that a short Timeout does not close a healthy connection.
func (c *Config) getStepTimeout() time.Duration { return max(c.Timeout, 2*time.Second) }

// Redact returns the URL without the parts that carry credentials: user, query and fragment.
func Redact(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" {
		return "(malformed URL)"
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}).String()
}

// addHintsParameter adds hints=1 to the query of address, without which a perch archive does not
// mark incomplete answers. It is added for every archive, because a proxy can replace NIP-11.
// strfry, khatru, nostr-rs-relay and nostream ignore the query, also when they check AUTH.
func addHintsParameter(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Query().Get("hints") == "1" {
		return address
	}
	u.RawQuery = strings.TrimSuffix("hints=1&"+u.RawQuery, "&")
	return u.String()
}

// stripURL drops the part of an HTTP error that quotes the URL, credentials and all.
func stripURL(err error) error {
	urlErr, ok := errors.AsType[*url.Error](err)
	switch {
	case !ok:
		return err
	case urlErr.Op == "parse":
		return errors.New("the URL is malformed") // its reason may quote a password, taken for a port
	default:
		return stripURL(urlErr.Err)
	}
}
