package api

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/netip"

	"github.com/perch/perch/handlers/internal/watched"
)

// clientHeader carries a client's address from one node to another. It is
// trusted only behind Forwarded, which nothing but a peer can reach.
const clientHeader = "Perch-Client-Address"

// forwardedFor is the context key of that address.
type forwardedFor struct{}

// Forwarded wraps the handler that this API is mounted in, for the requests
// that other nodes pass on. They count against their client's address, and are
// never passed on again.
func (a *API) Forwarded(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// A client on a Unix socket has no address, which the zero value stands for.
		addr, _ := netip.ParseAddr(r.Header.Get(clientHeader))
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), forwardedFor{}, addr)))
	})
}

func (a *API) clientAddr(r *http.Request) netip.Addr {
	if addr, forwarded := r.Context().Value(forwardedFor{}).(netip.Addr); forwarded {
		return addr
	}
	return a.config.ClientAddr(r)
}

// findOwner returns the other node that a token or a message's id names, if r may go there.
func (a *API) findOwner(r *http.Request, token string) (string, bool) {
	if a.config.Peers == nil || r.Context().Value(forwardedFor{}) != nil {
		return "", false
	}
	node, ok := parseNodeName(token)
	return node, ok && node != a.config.Peers.Name()
}

// forward has another node answer r, until conn's context ends. It has written
// nothing unless that node is both a member and reachable.
func (a *API) forward(node string, conn clientConn, r *http.Request) (isMember, isReachable bool) {
	out := r.Clone(conn.ctx)
	out.Header.Set(clientHeader, a.clientAddr(r).String())
	out.Header.Del("Connection") // or a client could name clientHeader in it, and have it dropped
	relay := &relayWriter{conn: conn, header: http.Header{}}
	isMember = a.config.Peers.Forward(node, relay, out)
	return isMember, isMember && !relay.failed()
}

// forwardToChannel answers a request whose token names another node. It is
// false if the request is for this node to answer.
func (a *API) forwardToChannel(w http.ResponseWriter, r *http.Request) bool {
	token, hasToken := getCredentials(r, "Bearer")
	node, isRemote := a.findOwner(r, token)
	if !hasToken || !isRemote {
		return false
	}
	isMember, isReachable := a.forward(node, clientConn{r.Context(), w}, r)
	if isMember && !isReachable {
		setCommonHeaders(w.Header())
		asProblem(errors.New("the node that holds this channel cannot be reached")).write(w)
	}
	return isMember
}

// forwardResumption relays a channel that another node holds. It is false, with
// nothing written, if that node is gone or cannot be reached: the client is
// better off with a reset from this one.
func (a *API) forwardResumption(w http.ResponseWriter, r *http.Request) (forwarded bool) {
	node, ok := a.findOwner(r, r.Header.Get("Last-Event-ID"))
	if !ok || a.addActive() != nil {
		return false
	}
	defer a.active.Done()
	ctx, cancel := context.WithCancel(r.Context())
	defer context.AfterFunc(a.ctx, cancel)()
	watched.Serve(a.node, w, func(w http.ResponseWriter) {
		conn := clientConn{ctx, w}
		defer conn.interruptOnEnd(cancel)()
		_, forwarded = a.forward(node, conn, r)
	})
	return forwarded
}

// A relayWriter passes another node's answer to the client, and discards an
// error of the link between the nodes, which a browser could not read.
type relayWriter struct {
	conn   clientConn
	header http.Header
	status int
}

func (w *relayWriter) failed() bool {
	return w.status >= http.StatusInternalServerError && w.header.Get("Content-Type") != problemType
}

func (w *relayWriter) Header() http.Header { return w.header }

func (w *relayWriter) WriteHeader(status int) {
	if w.status != 0 || status < http.StatusOK {
		return
	}
	if w.status = status; !w.failed() {
		maps.Copy(w.conn.w.Header(), w.header)
		w.conn.w.WriteHeader(status)
	}
}

func (w *relayWriter) Write(data []byte) (int, error) {
	if w.WriteHeader(http.StatusOK); w.failed() {
		return len(data), nil
	}
	return len(data), w.conn.write(data)
}

// Flush sends the headers. Write flushes by itself.
func (w *relayWriter) Flush() { _, _ = w.Write(nil) }
