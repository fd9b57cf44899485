package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime/debug"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/handlers"
)

// shutdownTimeout is how long requests in progress may take once a node stops. With
// the default drain delay it fits in the five seconds that some hosts allow.
const shutdownTimeout = 2 * time.Second

// service is a node with its ports, its cluster and its finder.
type service struct {
	*process
	settings     *settings
	startupFlags map[string]*kong.Flag
	finderConfig finder.Config
	log          *slog.Logger
	level        *slog.LevelVar
	registry     *prometheus.Registry

	ports   listeners
	node    *edge.Node
	cluster *gossip.Cluster // nil outside a cluster
}

// run leaves the data directory untouched unless the settings are valid and the ports are free.
func (s *service) run(stop <-chan struct{}, reloads <-chan os.Signal) (err error) {
	s.log, s.level = s.settings.newLogger(s.stderr)
	s.registry = prometheus.NewRegistry()
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if err := s.ports.bind(s.settings); err != nil {
		return err
	}
	cfg, err := s.buildNodeConfig(s.settings)
	if err != nil {
		return err
	}
	if s.node, err = edge.Start(cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.node.Close()) }()
	if s.settings.Cluster.GossipListen != "" {
		if s.cluster, err = s.startCluster(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, s.cluster.Close()) }()
		s.node.SetPeers(s.cluster)
	}
	return s.serve(stop, reloads)
}

func (s *service) buildNodeConfig(set *settings) (edge.Config, error) {
	host, _, _ := net.SplitHostPort(string(set.Listen))
	_, boundPort, _ := net.SplitHostPort(s.ports.public.Addr().String())
	cfg, err := set.buildNodeConfig(net.JoinHostPort(host, boundPort))
	cfg.Log, cfg.Metrics, cfg.SocketMemory = s.log, s.registry, newSocketMemoryReader("/")
	if limit, err := memlimit.FromCgroup(); err != nil || int64(limit) != s.memory {
		cfg.SocketMemory = nil // the cgroup may be shared
	}
	return cfg, err
}

func (s *service) startCluster() (*gossip.Cluster, error) {
	set := &s.settings.Cluster
	if s.ports.gossip != nil {
		_ = s.ports.gossip.Close() // if it stays bound, Start reports it
	}
	return gossip.Start(gossip.Config{
		Listen: set.GossipListen, Advertise: set.GossipAdvertise, Join: set.Join, Key: set.ClusterKey,
		// The store's ID lasts as long as its events do. A node that lost them must
		// be new to its peers, or they would resume their feeds where it left off.
		Name:    s.node.Catalog().ID(),
		Replica: s.node.Replica(), LogBytes: int(set.GossipLogSize), Memory: s.node.Memory().Root(),
		Log: s.log, Metrics: s.registry,
	})
}

// serve runs the finder and the HTTP servers until the node stops or a server fails.
func (s *service) serve(stop <-chan struct{}, reloads <-chan os.Signal) error {
	relayFinder, err := finder.New(s.finderConfig, finder.Options{Store: s.node.Catalog(), Archives: s.listArchives, Log: s.log, Metrics: s.registry})
	if err != nil {
		return err
	}
	public, admin, err := s.newHandlers(relayFinder)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	workers, ctx := errgroup.WithContext(ctx)
	workers.Go(func() error { relayFinder.Run(ctx); return nil })
	workers.Go(func() error { return s.serveHTTP(ctx, public.Guard(s.ports.public), public) })
	workers.Go(func() error { return s.serveHTTP(ctx, handlers.GuardPrivate(s.ports.admin, s.node), admin) })
	if s.ports.metrics != nil {
		metrics := http.NewServeMux()
		metrics.Handle("GET /metrics", promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{}))
		workers.Go(func() error { return s.serveHTTP(ctx, handlers.GuardPrivate(s.ports.metrics, s.node), metrics) })
	}
	s.logServing()
	go debug.FreeOSMemory() // loading leaves garbage that an idle node would keep

	s.handleSignals(ctx, stop, reloads)
	cancel()
	shutDownGracefully(public.Shutdown)
	return workers.Wait()
}

func (s *service) listArchives() (archives []finder.Archive) {
	for _, a := range s.node.Status().Archives {
		archives = append(archives, finder.Archive{Name: a.Name, Mark: a.Mark})
	}
	return archives
}

func (s *service) newHandlers(relayFinder *finder.Finder) (public *handlers.Handler, admin http.Handler, err error) {
	set := s.settings
	publicConfig := handlers.Config{
		ClientIPHeader: string(set.ClientIPHeader), ProxyHTTP: set.ProxyHTTP, TrustedProxies: set.TrustedProxy,
		NoCompression: !set.Compression.on, Log: s.log, Metrics: s.registry,
	}
	adminConfig := handlers.AdminConfig{
		Node: s.node, Gatherer: s.registry, Candidates: relayFinder.Candidates, Listen: s.ports.admin.Addr(),
		Token: string(set.Admin.AdminToken), Hosts: toStrings(set.Admin.AdminHost), Log: s.log,
	}
	if s.cluster != nil {
		publicConfig.Peers, adminConfig.Members = s.cluster, s.cluster.Members
	}
	if admin, err = handlers.NewAdmin(adminConfig); err != nil {
		return nil, nil, err
	}
	public = handlers.New(s.node, publicConfig)
	if s.cluster != nil {
		s.cluster.ServeForwarded(public.Forwarded())
	}
	return public, admin, nil
}

// serveHTTP serves until ctx ends or listener fails.
func (s *service) serveHTTP(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := handlers.NewServer(handler)
	server.ErrorLog = slog.NewLogLogger(s.log.Handler(), slog.LevelWarn)
	defer server.Close() // closes the connections that outlast shutdownTimeout
	defer shutDownGracefully(server.Shutdown)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serving %s: %w", listener.Addr(), err)
	case <-ctx.Done():
		return nil
	}
}

func shutDownGracefully(shutdown func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	_ = shutdown(ctx) // a timeout is not a failure of the node
}

// logServing logs the one line that scripts read the bound addresses from.
func (s *service) logServing() {
	set := s.settings
	attrs := []any{"listen", s.ports.public.Addr().String(), "admin", s.ports.admin.Addr().String()}
	if s.ports.metrics != nil {
		attrs = append(attrs, "metrics", s.ports.metrics.Addr().String())
	}
	if s.cluster != nil {
		attrs = append(attrs, "gossip", s.cluster.Addr(), "node", s.cluster.Name())
	}
	s.log.Info("serving", append(attrs,
		"public_url", s.node.PublicURL(), "archives", len(set.Archives.Archive), "events", s.node.Status().Store.Events,
		"cache_size", humanize.IBytes(uint64(set.CacheSize)), "version", buildVersion())...)

	if host, _, _ := net.SplitHostPort(string(set.Listen)); isWildcard(host) && set.PublicURL == "" {
		s.log.Warn("without --public-url, only clients on this machine can authenticate")
	}
	if s.cluster == nil && set.Cluster.ClusterKey != (clusterKey{}) {
		s.log.Warn("there is a cluster key but no --gossip-listen, so this node is in no cluster")
	}
	if int64(set.CacheSize) > s.memory/3*2 {
		s.log.Warn("--cache-size leaves little of the memory allowed", "allowed", humanize.IBytes(uint64(s.memory)))
	}
}

// listeners are a node's bound ports. Those not configured are nil.
// Each stays bound until its server closes it or the process exits.
type listeners struct {
	public, admin, metrics net.Listener
	// gossip only reserves the port until the cluster binds it for itself.
	gossip net.Listener
}

func (l *listeners) bind(s *settings) (err error) {
	listen := func(setting, at string) net.Listener {
		if at == "" {
			return nil
		}
		listener, listenErr := net.Listen("tcp", at)
		if listenErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", setting, listenErr))
		}
		return listener
	}
	l.public = listen("listen", string(s.Listen))
	l.admin = listen("admin-listen", string(s.Admin.AdminListen))
	l.metrics = listen("metrics-listen", string(s.Admin.MetricsListen))
	if _, _, noPort := net.SplitHostPort(s.Cluster.GossipListen); noPort == nil {
		l.gossip = listen("gossip-listen", s.Cluster.GossipListen)
	}
	return err
}
