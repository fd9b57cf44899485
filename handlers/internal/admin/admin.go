// Package admin serves the operator's port: the dashboard, metrics, profiles,
// the node's status, archive candidates, purge, and an account of why a filter
// hits or misses.
package admin

import (
	"cmp"
	"embed"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/gossip"
)

//go:embed dashboard
var dashboard embed.FS

// Config is what the admin port shows, and to whom.
type Config struct {
	Node *edge.Node
	// Gatherer has the node's metrics.
	Gatherer prometheus.Gatherer
	// Members is nil without a cluster.
	Members func() []gossip.Member
	// Candidates returns the finder's list, best first. It is nil without a finder.
	Candidates func() []finder.Candidate
	// Listen is the address that the port is bound to.
	Listen net.Addr
	// Hosts are the names that requests may use, besides localhost and IP addresses.
	Hosts []string
	// Token, if set, is needed for actions. Without one they work only while Listen is loopback.
	Token string
	Log   *slog.Logger
}

type server struct {
	Config
	actions access
}

// New returns the admin port's handler.
func New(cfg Config) (http.Handler, error) {
	if cfg.Node == nil || cfg.Gatherer == nil || cfg.Listen == nil {
		return nil, errors.New("the admin port needs a node, its metrics and the address that it is bound to")
	}
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if err := checkGuardConfig(cfg); err != nil {
		return nil, err
	}
	s := &server{Config: cfg, actions: selectAccess(cfg)}

	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(w, r, dashboard, "dashboard/index.html")
	})
	mux.Handle("GET /dashboard/{file}", http.FileServerFS(dashboard))
	mux.Handle("GET /metrics", Metrics(cfg.Gatherer))
	mux.HandleFunc("GET /status", s.serveStatus)
	mux.HandleFunc("GET /candidates", s.serveCandidates)
	mux.Handle("POST /purge", s.serveAction(s.purgeCache))
	mux.Handle("POST /explain", s.serveAction(s.explainFilter))
	mux.Handle("GET /debug/pprof/", s.protectAction(pprof.Index))
	mux.Handle("GET /debug/pprof/profile", s.protectAction(pprof.Profile))
	mux.Handle("GET /debug/pprof/trace", s.protectAction(pprof.Trace))
	mux.HandleFunc("GET /debug/pprof/cmdline", func(w http.ResponseWriter, _ *http.Request) {
		writeError(w, http.StatusNotFound, "the command line is not served, because flags may hold keys")
	})
	return s.protectPort(mux), nil
}

// Metrics serves metrics and nothing else, for a port that scrapers can reach.
func Metrics(gatherer prometheus.Gatherer) http.Handler {
	return promhttp.HandlerFor(gatherer, promhttp.HandlerOpts{})
}
