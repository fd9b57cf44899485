package gossip

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/internal/budget"
)

const (
	// MaxMessage is the largest entry, catch-up request or catch-up answer.
	MaxMessage = 32 << 20
	// DefaultLogBytes is the size of the log unless Config.LogBytes is set.
	DefaultLogBytes = 64 << 20

	defaultListenPort = 7946
)

var isValidName = regexp.MustCompile(`^[!-~]{1,128}$`).MatchString

// Replica is the data that a cluster replicates.
type Replica interface {
	// Group names the nodes that may exchange data with this one, in printable ASCII that all
	// members see. It may change at run time. Share calls it, so it must be cheap and take no lock.
	Group() string
	// Receive applies one entry, in order per peer, and may retain payload. The peer
	// learned it no earlier than learnedAt, by this node's clock. After an error the
	// entry is not acknowledged, and is delivered again.
	Receive(ctx context.Context, payload []byte, learnedAt time.Time) error
	// CatchUp reconciles with a peer whose entries may have been missed. It is
	// retried until it succeeds, one call at a time, while the feeds flow.
	CatchUp(ctx context.Context, ask func(ctx context.Context, request []byte) ([]byte, error)) error
	// Reconcile is one anti-entropy round with a connected peer. It runs when the
	// peer's feed opens and each Timing.AntiEntropy, unless CatchUp runs instead.
	// Rounds with different peers may overlap.
	Reconcile(ctx context.Context, ask func(ctx context.Context, request []byte) ([]byte, error)) error
	// Answer handles a request that a peer passed to ask.
	Answer(ctx context.Context, request []byte) ([]byte, error)
}

// Config describes one node. Listen, Key, Name and Replica are required.
type Config struct {
	// Listen is the one address, TCP and UDP, that carries all cluster traffic.
	// Its host may be an IP address, a name or a wildcard; port 0 picks a port.
	Listen string
	// Advertise is where peers reach this node, if not at Listen.
	Advertise string
	// Join lists other nodes. Names are resolved again at every attempt. Here
	// and in Advertise the port defaults to that of Listen.
	Join []string
	Key  [32]byte
	// Name is unique in the cluster. Peers resume the feed of a name they know,
	// so it must stay with the node's data, and change when the data is lost.
	Name    string
	Replica Replica
	// LogBytes bounds the entries kept for peers that are behind. The newest
	// entry is kept whatever its size.
	LogBytes int
	// Memory is the node's budget, which is charged for the log and for the
	// entries and requests being processed. It may be nil.
	Memory  *budget.Budget
	Log     *slog.Logger
	Metrics prometheus.Registerer
	Timing  Timing
	Network Network
}

// Timing holds the cluster's intervals. Zero values mean the defaults.
type Timing struct {
	// Probe is the interval of failure detection (1 s). A silent node is
	// declared dead after about six of them.
	Probe time.Duration
	// Heartbeat is the longest that a healthy feed stays silent (2 s).
	Heartbeat time.Duration
	// Timeout is the silence after which a link counts as broken (10 s).
	Timeout time.Duration
	// Retry is the longest delay before joining, connecting or catching up
	// again, and the longest wait at each step of leaving (1 s).
	Retry time.Duration
	// AntiEntropy is the interval between two rounds with one peer (5 s).
	AntiEntropy time.Duration
	// Ack is the acknowledgement delay above which AwaitApplied treats a peer as lagging (250 ms).
	Ack time.Duration
}

// Network holds the functions that reach other nodes. Nil fields mean the real network.
type Network struct {
	// Dial opens every TCP connection.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Drops reports whether a UDP packet for address is to be discarded.
	Drops func(address string) bool
	// Lookup resolves a host name or a literal IP address.
	Lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

func (c *Config) validate() error {
	switch {
	case c.Key == [32]byte{}:
		return errors.New("the cluster key is missing or all zeros")
	case c.Listen == "":
		return errors.New("the listen address is missing")
	case c.Replica == nil:
		return errors.New("the replica is missing")
	case !isValidName(c.Name):
		return fmt.Errorf("node name %q: expected 1 to 128 printable ASCII characters and no spaces", c.Name)
	case c.LogBytes < 0:
		return fmt.Errorf("log size %d is negative", c.LogBytes)
	}
	for _, address := range c.Join {
		if host, _, err := splitAddress(address, defaultListenPort); err != nil {
			return fmt.Errorf("join address %q: %w", address, err)
		} else if host == "" {
			return fmt.Errorf("join address %q has no host", address)
		}
	}
	return nil
}

func (c *Config) setDefaults() {
	c.Join = slices.Clone(c.Join)
	c.LogBytes = cmp.Or(c.LogBytes, DefaultLogBytes)
	c.Timing.Probe = cmp.Or(c.Timing.Probe, time.Second)
	c.Timing.Heartbeat = cmp.Or(c.Timing.Heartbeat, 2*time.Second)
	c.Timing.Timeout = cmp.Or(c.Timing.Timeout, 10*time.Second)
	c.Timing.Retry = cmp.Or(c.Timing.Retry, time.Second)
	c.Timing.AntiEntropy = cmp.Or(c.Timing.AntiEntropy, 5*time.Second)
	c.Timing.Ack = cmp.Or(c.Timing.Ack, 250*time.Millisecond)
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	c.Metrics = cmp.Or[prometheus.Registerer](c.Metrics, prometheus.NewRegistry())
	if c.Network.Dial == nil {
		// A short timeout, since a new attempt finds a restored route sooner than
		// the kernel's SYN retransmissions, which back off.
		c.Network.Dial = (&net.Dialer{Timeout: 3 * time.Second}).DialContext
	}
	if c.Network.Lookup == nil {
		c.Network.Lookup = net.DefaultResolver.LookupNetIP
	}
}

func (t Timing) newBackoff() *backoff.ExponentialBackOff {
	retryDelays := backoff.NewExponentialBackOff()
	retryDelays.InitialInterval = t.Retry / 20
	retryDelays.MaxInterval = t.Retry * 2 / 3 // jitter adds up to a half
	return retryDelays
}
