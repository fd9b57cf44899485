package api

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"

	"github.com/klauspost/compress/gzhttp"
	"github.com/klauspost/compress/gzip"
	"github.com/labstack/echo/v4"

	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/handlers/internal/watched"
	"github.com/perch/perch/nostr"
)

// A handler writes its answer, or writes nothing and returns why.
type handler func(call) error

// A route is one operation: how it is served, and what OpenAPI says of it.
type route struct {
	id, method, path, summary string
	handle                    handler

	needsToken bool
	urlFilter  bool           // it takes a filter as query parameters
	body       any            // a value of the request body's type
	answer     any            // a value of the answer's type; nil for 204
	messages   map[string]any // on an SSE route, the data of each type of message
}

func (a *API) routes() []route {
	return []route{{
		id: "query", method: http.MethodPost, path: "/v1/query", handle: a.serveQuery,
		summary: "Find the stored events that match one filter or any of several",
		body:    filterList{}, answer: queryAnswer{},
	}, {
		id: "queryByURL", method: http.MethodGet, path: "/v1/query", handle: a.serveQuery,
		summary:   "Find stored events, in a form that HTTP caches can keep",
		urlFilter: true, answer: queryAnswer{},
	}, {
		id: "getEvent", method: http.MethodGet, path: "/v1/events/{id}", handle: a.serveEvent,
		summary: "Get one event: 404 if it is known to be absent, 503 if that is not known",
		answer:  nostr.Event{},
	}, {
		id: "publish", method: http.MethodPost, path: "/v1/events", handle: a.publish,
		summary: "Publish a signed event",
		body:    nostr.Event{}, answer: verdict{},
	}, {
		id: "stream", method: http.MethodGet, path: "/v1/stream", handle: a.serveStream,
		summary:   "Follow a filter: stored matches, eose, then live matches",
		urlFilter: true,
		messages: map[string]any{
			"message": nostr.Event{}, "eose": eoseMessage{}, "closed": closedMessage{},
			"reset": resetMessage{}, "unavailable": problem{},
		},
	}, {
		id: "openChannel", method: http.MethodGet, path: "/v1/channel", handle: a.serveChannel,
		summary: "Open the one connection that carries all of a client's filters",
		messages: map[string]any{
			"token": tokenMessage{}, "message": eventMessage{}, "eose": eoseMessage{}, "closed": closedMessage{},
			"auth": authMessage{}, "reset": resetMessage{}, "unavailable": problem{},
		},
	}, {
		id: "queryChannel", method: http.MethodPost, path: "/v1/channel/query", handle: a.serveChannelQuery,
		summary:    "Get what the cache holds now, and the rest on the channel",
		needsToken: true, body: filterList{}, answer: channelAnswer{},
	}, {
		id: "endFilter", method: http.MethodDelete, path: "/v1/channel/filters/{filter_id}", handle: a.endFilter,
		summary:    "End one of a channel's filters",
		needsToken: true,
	}, {
		id: "authenticateChannel", method: http.MethodPost, path: "/v1/channel/auth", handle: a.serveChannelAuth,
		summary:    "Answer a channel's challenge with a NIP-42 event",
		needsToken: true, body: nostr.Event{}, answer: verdict{},
	}}
}

// Mount adds /v1 and /openapi.json to e. The routes bring their own CORS,
// compression, limits and deadlines, and need no middleware for those.
func (a *API) Mount(e *echo.Echo) {
	routes := a.routes()
	allowed := map[string]string{} // the Allow header of each path
	add := func(method, path string, h http.HandlerFunc) {
		path = strings.NewReplacer("{", ":", "}", "").Replace(path)
		if allowed[path] == "" { // Add then replaces this handler for its method
			e.Any(path, onEcho(func(w http.ResponseWriter, r *http.Request) { serveOtherMethod(w, r, allowed[path]) }))
		}
		allowed[path] = cmp.Or(allowed[path], http.MethodOptions) + ", " + method
		e.Add(method, path, onEcho(h))
	}
	addUnary := func(r route, handle handler) {
		serve := a.wrapUnary(a.newEndpoint(r, handle))
		add(r.method, r.path, serve)
		if r.method == http.MethodGet {
			add(http.MethodHead, r.path, serve)
		}
	}
	for _, r := range routes {
		if r.messages != nil {
			add(r.method, r.path, a.newEndpoint(r, r.handle))
		} else {
			addUnary(r, a.withSession(r))
		}
	}
	addUnary(route{id: "openapi", method: http.MethodGet, path: "/openapi.json"}, serveOpenAPI(routes))
	e.Any("/v1/*", onEcho(func(w http.ResponseWriter, _ *http.Request) {
		setCommonHeaders(w.Header())
		newNotFound("path", "no such route; /openapi.json lists them").write(w)
	}))
}

// onEcho bypasses Echo's own ResponseWriter, which hides the errors of a flush.
func onEcho(h http.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		r := c.Request()
		for _, name := range c.ParamNames() {
			r.SetPathValue(name, c.Param(name))
		}
		limitBodyTime(c.Response().Writer, r)
		h(c.Response().Writer, r)
		return nil
	}
}

// wrapUnary adds compression, load shedding and forwarding to a handler that writes one response.
func (a *API) wrapUnary(local http.Handler) http.HandlerFunc {
	if !a.config.NoCompression {
		compress, _ := gzhttp.NewWrapper(gzhttp.CompressionLevel(gzip.BestSpeed)) // fails only for an invalid level
		local = compress(local)
	}
	local = netconn.Cork(local)
	return func(w http.ResponseWriter, r *http.Request) {
		watched.Serve(a.node, w, func(w http.ResponseWriter) {
			if !a.forwardToChannel(w, r) {
				local.ServeHTTP(w, r)
			}
		})
	}
}

// newEndpoint runs a route's handler, writes its refusal, and counts the outcome.
func (a *API) newEndpoint(route route, handle handler) http.HandlerFunc {
	succeeded := a.metrics.requests.WithLabelValues(route.id, "ok")
	return func(w http.ResponseWriter, r *http.Request) {
		setCommonHeaders(w.Header())
		err := handle(call{w: w, r: r})
		if err == nil {
			succeeded.Inc()
			return
		}
		p := asProblem(err)
		a.metrics.requests.WithLabelValues(route.id, strconv.Itoa(p.Status)).Inc()
		if route.messages != nil {
			writeSSEProblem(w, r, p)
		} else {
			p.write(w)
		}
	}
}

// setCommonHeaders allows every origin. No cookie counts for anything here, and
// an answer that does not depend on Origin is one that a CDN can share.
func setCommonHeaders(header http.Header) {
	header["Access-Control-Allow-Origin"] = []string{"*"}
	header["Access-Control-Expose-Headers"] = []string{"Cache-Status, ETag, Retry-After, WWW-Authenticate"}
	header["X-Content-Type-Options"] = []string{"nosniff"}
}

// serveOtherMethod answers a CORS preflight, and refuses any other method that is not in allow.
func serveOtherMethod(w http.ResponseWriter, r *http.Request, allow string) {
	header := w.Header()
	setCommonHeaders(header)
	header.Set("Allow", allow)
	if r.Method != http.MethodOptions {
		newInvalid(http.StatusMethodNotAllowed, "method", "must be one of "+allow).write(w)
		return
	}
	header.Set("Access-Control-Allow-Methods", allow)
	// The wildcard does not stand for Authorization.
	header.Set("Access-Control-Allow-Headers", "Authorization, Content-Type, If-None-Match, Last-Event-ID, *")
	header.Set("Access-Control-Max-Age", "86400")
	w.WriteHeader(http.StatusNoContent)
}
