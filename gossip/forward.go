package gossip

import (
	"context"
	"errors"
	"net/http"
	"net/http/httputil"
)

// Forward proxies a client's request, streams included, to the member called
// node, whose handler sees the original host, URL, headers and RemoteAddr. It
// reports false, having written nothing, if node is no other member of this
// group. A member that cannot be reached is a 502.
func (c *Cluster) Forward(node string, w http.ResponseWriter, r *http.Request) bool {
	target := route{c.registry.getMembers()[node], c.feed.getGeneration()}
	if target.endpoint == nil || target.peer.inbox.Load().refusedIn == target.generation {
		return false
	}
	isHandled := true
	proxy := httputil.ReverseProxy{
		Transport:     c.transport,
		FlushInterval: -1,
		ErrorLog:      c.libraryLog,
		Rewrite: func(request *httputil.ProxyRequest) {
			out := request.Out
			out.URL.Scheme, out.URL.Host, out.URL.RawQuery = "https", target.address, r.URL.RawQuery
			// The proxy strips these, but the peer evaluates them against the same RemoteAddr.
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values, ok := r.Header[name]; ok {
					out.Header[name] = values
				}
			}
			target.setCallHeader(out, callHeader{Call: callForward, RemoteAddr: r.RemoteAddr})
		},
		ModifyResponse: parseRefusal,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errOtherGroup) || errors.Is(err, errOtherNode) {
				isHandled = false
				return
			}
			c.metrics.recordDrop(dropForwardFailed)
			c.cfg.Log.Debug("forwarding to a cluster member failed", "peer", node, "error", err)
			http.Error(w, "the cluster member that serves this request cannot be reached", http.StatusBadGateway)
		},
	}
	// The request ends if the member fails without closing its connections.
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(target.ctx, cancel)()
	proxy.ServeHTTP(w, r.WithContext(ctx))
	return isHandled
}

// ServeForwarded sets the handler of the requests that peers forward to this node.
func (c *Cluster) ServeForwarded(h http.Handler) { c.forwarded.Store(&h) }

func (c *Cluster) serveForward(w http.ResponseWriter, r *http.Request, remoteAddr string) {
	handler := c.forwarded.Load()
	if handler == nil {
		http.Error(w, "this cluster member is not serving yet", http.StatusServiceUnavailable)
		return
	}
	r = r.Clone(r.Context())
	r.RemoteAddr, r.TLS = remoteAddr, nil
	r.Header.Del(headerCall)
	(*handler).ServeHTTP(w, r)
}
