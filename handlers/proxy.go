package handlers

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/handlers/internal/watched"
)

const (
	// proxyTimeout is how long the site may take to begin an answer, and a
	// client to read one write.
	proxyTimeout = time.Minute
	// uploadTimeout replaces the server's timeout, which suits events, not media.
	uploadTimeout = 10 * time.Minute
	// One request is passed on at a time for each memoryPerRequest, and the rest wait.
	memoryPerRequest               = 384 << 10
	minConcurrency, maxConcurrency = 256, 1024
)

// proxy passes requests to the site behind the relay.
type proxy struct {
	node      *edge.Node
	open      atomic.Int64 // requests
	reverse   httputil.ReverseProxy
	transport *http.Transport
	via       string // marks requests that have been here
	closing   context.Context
	cancel    context.CancelFunc
}

func newProxy(node *edge.Node, site *url.URL, setForwardingHeaders func(in *http.Request, out http.Header), log *slog.Logger) *proxy {
	dialer := &net.Dialer{Timeout: 10 * time.Second, Control: func(_, _ string, socket syscall.RawConn) error {
		netconn.LimitReceiveBuffer(socket, node.Memory().Limit())
		return nil
	}}
	p := &proxy{node: node, via: "1.1 perch-" + rand.Text(), transport: &http.Transport{
		DialContext:           dialer.DialContext,
		TLSHandshakeTimeout:   10 * time.Second,
		ResponseHeaderTimeout: proxyTimeout,
		IdleConnTimeout:       time.Minute,
		MaxIdleConnsPerHost:   32,
		MaxConnsPerHost:       int(min(max(node.Memory().Limit()/memoryPerRequest, minConcurrency), maxConcurrency)),
		DisableCompression:    true,
	}}
	p.closing, p.cancel = context.WithCancel(context.Background())
	warning := rate.Sometimes{Interval: time.Minute}
	p.reverse = httputil.ReverseProxy{
		Transport: p.transport,
		ErrorLog:  slog.NewLogLogger(log.Handler(), slog.LevelDebug),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(site)
			r.Out.Header.Add("Via", p.via)
			setForwardingHeaders(r.In, r.Out.Header)
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() == nil {
				warning.Do(func() { log.Warn("the proxied site does not answer", "site", site.Host, "error", err) })
			}
			http.Error(w, "The site behind this relay does not answer.", http.StatusBadGateway)
		},
	}
	return p
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if strings.Contains(strings.Join(r.Header.Values("Via"), ","), p.via) {
		http.Error(w, "The relay's proxy-http setting leads back to the relay.", http.StatusLoopDetected)
		return
	}
	defer p.open.Add(-1)
	if p.node.Memory().AdmitLongLived(p.open.Add(1)) != nil {
		w.Header().Set("Retry-After", "2")
		w.Header().Set("Connection", "close")
		http.Error(w, "The relay is short of memory; try again.", http.StatusServiceUnavailable)
		return
	}
	watched.Serve(p.node, w, func(w http.ResponseWriter) { p.forward(w, r) })
}

func (p *proxy) forward(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(p.closing, cancel)()

	writer := deadlineWriter{w, http.NewResponseController(w)}
	if r.ContentLength != 0 {
		_ = writer.control.SetReadDeadline(time.Now().Add(uploadTimeout))
	}
	defer writer.extend() // for what the server writes after a stream that ends in silence
	p.reverse.ServeHTTP(writer, r.WithContext(ctx))
}

// close ends requests in flight, since any of them may be an endless stream.
func (p *proxy) close() {
	p.cancel()
	p.transport.CloseIdleConnections()
}

// deadlineWriter gives each write its own deadline, which drops a client that
// stops reading and leaves an idle stream alone.
type deadlineWriter struct {
	http.ResponseWriter
	control *http.ResponseController
}

func (w deadlineWriter) Write(p []byte) (int, error) {
	w.extend()
	return w.ResponseWriter.Write(p)
}

func (w deadlineWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// extend does nothing in a host without deadlines.
func (w deadlineWriter) extend() { _ = w.control.SetWriteDeadline(time.Now().Add(proxyTimeout)) }

// setForwardingHeaders sets the forwarding headers of a proxied request. The site
// trusts them, so none may keep a value that the client chose.
func (h *Handler) setForwardingHeaders(in *http.Request, out http.Header) {
	for _, name := range []string{"CF-Connecting-IP", "Fly-Client-IP", "True-Client-IP"} {
		out.Del(name)
	}
	client := h.clientAddr(in)
	for _, name := range []string{"X-Forwarded-For", "X-Real-IP", h.config.ClientIPHeader} {
		out.Del(name)
		if client.IsValid() {
			out.Set(name, client.String())
		}
	}
	host, scheme := in.Host, "http"
	if in.TLS != nil || h.parsePublicURL().Scheme == "wss" {
		scheme = "https"
	}
	if peer, _ := parseHop(in.RemoteAddr); h.isTrustedProxy(peer) {
		host = cmp.Or(in.Header.Get("X-Forwarded-Host"), host)
		scheme = cmp.Or(in.Header.Get("X-Forwarded-Proto"), scheme)
	}
	out.Set("X-Forwarded-Host", host)
	out.Set("X-Forwarded-Proto", scheme)
}
