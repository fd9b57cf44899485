// Package api is perch's HTTP and SSE interface, under /v1. It turns requests
// into calls on an edge.Session and decides nothing about access.
package api

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/wait"
)

// Peers reaches the other nodes of a cluster.
type Peers interface {
	// Name is this node's name.
	Name() string
	// Forward has the named node answer r. It is false if there is no such node.
	Forward(node string, w http.ResponseWriter, r *http.Request) bool
}

// Config configures an API. ClientAddr, MessageBudget and Log are required.
type Config struct {
	// ClientAddr returns the address that a request's limits count against.
	ClientAddr    func(*http.Request) netip.Addr
	Peers         Peers
	NoCompression bool
	// Heartbeat is the time between comments on an SSE connection.
	Heartbeat time.Duration
	// Grace is how long a stream or channel can be resumed after its connection drops.
	Grace time.Duration
	// MaxDetached bounds the streams and channels that wait to be resumed.
	MaxDetached int
	// MessageBudget bounds the bodies of requests.
	MessageBudget *inbound.Budget
	Log           *slog.Logger
	Metrics       prometheus.Registerer
}

// API serves /v1 and /openapi.json for one node.
type API struct {
	node         *edge.Node
	config       Config
	metrics      *metrics
	chunkWriters netconn.Pool[chunkWriter]
	outputBudget *budget.Budget  // of all backlogs
	ctx          context.Context // ends at shutdown, and every mailbox with it
	cancel       context.CancelFunc
	active       sync.WaitGroup // open mailboxes and running SSE handlers

	mu       sync.Mutex // taken before a mailbox's lock
	byToken  map[string]*mailbox
	detached []*mailbox // oldest first
}

// New returns the API of a node. Shutdown must be called before the node is closed.
func New(node *edge.Node, config Config) *API {
	config.Heartbeat = cmp.Or(config.Heartbeat, 20*time.Second)
	config.Grace = cmp.Or(config.Grace, 30*time.Second)
	config.MaxDetached = cmp.Or(config.MaxDetached, 1024)
	a := &API{node: node, config: config, metrics: newMetrics(config.Metrics), byToken: map[string]*mailbox{}}
	a.outputBudget = netconn.NewOutputBudget(node.Memory().Root())
	a.ctx, a.cancel = context.WithCancel(context.Background())
	return a
}

// Shutdown ends every stream and channel, refuses new ones, and waits until
// their handlers have returned or ctx ends.
func (a *API) Shutdown(ctx context.Context) error {
	a.mu.Lock() // orders addActive before Wait
	a.cancel()
	a.mu.Unlock()
	return wait.UntilReturn(ctx, a.active.Wait)
}
