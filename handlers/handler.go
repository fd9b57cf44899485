// Package handlers is a node's public interface: one http.Handler that serves the
// Nostr WebSocket, NIP-11, health checks and the HTTP API, and passes other
// paths to the site behind it. Any Go host can mount it.
package handlers

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/labstack/echo/v4"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/handlers/internal/socket"
)

// Config adjusts a Handler. The zero value is ready to use.
type Config struct {
	// TrustedProxies are the peers that may report a client's address.
	TrustedProxies []netip.Prefix
	// ClientIPHeader is the header that they use; X-Forwarded-For if empty.
	ClientIPHeader string
	// ProxyHTTP is where requests go that are not the relay's own.
	ProxyHTTP *url.URL
	// Peers is nil outside a cluster.
	Peers Peers
	// NoCompression turns off permessage-deflate and compressed HTTP answers.
	NoCompression bool
	Log           *slog.Logger
	Metrics       prometheus.Registerer
}

// Peers carries a request to the member of the cluster that holds its channel.
type Peers = api.Peers

// Handler serves a node. Its owner must call Shutdown.
type Handler struct {
	node    *edge.Node
	config  Config
	echo    *echo.Echo
	sockets *socket.Server
	api     *api.API
	proxy   *proxy // nil without Config.ProxyHTTP
}

// New returns the handler for node.
func New(node *edge.Node, cfg Config) *Handler {
	cfg.ClientIPHeader = cmp.Or(cfg.ClientIPHeader, "X-Forwarded-For")
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	h := &Handler{node: node, config: cfg, echo: echo.New()}
	messageBudget := inbound.NewForMessages(node)
	h.sockets = socket.New(node, socket.Config{
		MessageBudget: messageBudget, NoCompression: cfg.NoCompression, Log: cfg.Log, Metrics: cfg.Metrics,
	})
	h.api = api.New(node, api.Config{
		ClientAddr: h.clientAddr, Peers: cfg.Peers, MessageBudget: messageBudget,
		NoCompression: cfg.NoCompression, Log: cfg.Log, Metrics: cfg.Metrics,
	})
	if cfg.ProxyHTTP != nil {
		h.proxy = newProxy(node, cfg.ProxyHTTP, h.setForwardingHeaders, cfg.Log)
	}

	// Echo's own logger would write to standard output, and only of clients that left.
	h.echo.Logger.SetOutput(io.Discard)
	getOrHead := []string{http.MethodGet, http.MethodHead}
	h.echo.Match(getOrHead, "/healthz", serveHealth)
	h.echo.Match(getOrHead, "/readyz", h.serveReadiness)
	h.api.Mount(h.echo)
	h.echo.Any("/", h.serveRelay)
	h.echo.RouteNotFound("/*", h.serveOther)
	return h
}

// ServeHTTP implements http.Handler.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) { h.echo.ServeHTTP(w, r) }

// Forwarded is the handler for requests that other members pass to this one.
func (h *Handler) Forwarded() http.Handler { return h.api.Forwarded(h) }

// Shutdown ends WebSockets and streams, which http.Server.Shutdown does not,
// and refuses new ones. When ctx ends, it aborts those that remain.
func (h *Handler) Shutdown(ctx context.Context) error {
	if h.proxy != nil {
		h.proxy.close()
	}
	var both errgroup.Group
	both.Go(func() error { return h.sockets.Shutdown(ctx) })
	both.Go(func() error { return h.api.Shutdown(ctx) })
	return both.Wait()
}

// serveRelay answers at the relay's own URL, which several protocols share.
func (h *Handler) serveRelay(c echo.Context) error {
	r := c.Request()
	if isWebSocketUpgrade(r) {
		return h.serveWebSocket(c)
	}
	c.Response().Header().Add("Vary", "Accept")
	reads := r.Method == http.MethodGet || r.Method == http.MethodHead
	switch {
	case r.Method == http.MethodOptions:
		return servePreflight(c)
	case reads && acceptsRelayInfo(r):
		return h.serveRelayInfo(c)
	case h.proxy != nil: // the site's front page, and NIP-86
		h.proxy.ServeHTTP(c.Response(), r)
		return nil
	case reads:
		return h.serveFrontPage(c)
	default:
		c.Response().Header().Set("Allow", "GET, HEAD, OPTIONS")
		return c.String(http.StatusMethodNotAllowed, "This relay has no management API. To publish over HTTP, POST to /v1/events.\n")
	}
}

// serveOther answers for paths that have no route.
func (h *Handler) serveOther(c echo.Context) error {
	r := c.Request()
	switch {
	case strings.TrimSuffix(r.URL.Path, "/") == strings.TrimSuffix(h.parsePublicURL().Path, "/"):
		return h.serveRelay(c)
	case h.proxy != nil:
		h.proxy.ServeHTTP(c.Response(), r)
		return nil
	case isWebSocketUpgrade(r): // common relays ignore the path, so relay lists contain arbitrary ones
		return h.serveWebSocket(c)
	default:
		return echo.ErrNotFound
	}
}

func (h *Handler) serveWebSocket(c echo.Context) error {
	h.sockets.Accept(c.Response(), c.Request(), h.clientAddr(c.Request()))
	return nil
}

func (h *Handler) parsePublicURL() *url.URL {
	u, err := url.Parse(h.node.PublicURL())
	if err != nil {
		return &url.URL{}
	}
	return u
}

func isWebSocketUpgrade(r *http.Request) bool {
	return strings.EqualFold(r.Header.Get("Upgrade"), "websocket")
}

func serveHealth(c echo.Context) error {
	c.Response().Header().Set("Cache-Control", "no-store")
	return c.String(http.StatusOK, "ok\n")
}

func (h *Handler) serveReadiness(c echo.Context) error {
	if err := h.node.Ready(); err != nil {
		c.Response().Header().Set("Cache-Control", "no-store")
		return c.String(http.StatusServiceUnavailable, err.Error()+"\n")
	}
	return serveHealth(c)
}
