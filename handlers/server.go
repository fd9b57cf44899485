package handlers

import (
	"net/http"
	"time"
)

// NewServer returns a server for h that drops clients who are slow to send a
// request. Streams are not affected: net/http lifts the read deadline once a
// request has arrived whole, and there is no deadline on a whole response.
// Give it a listener from Guard, which bounds how many such clients there are.
func NewServer(h http.Handler) *http.Server {
	return &http.Server{
		Handler:           h,
		ConnState:         trackConnState,
		ConnContext:       addCorkable,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		// Longer than common proxies keep an idle connection, so that they close first.
		IdleTimeout: 2 * time.Minute,
		// A follow list of 6,000 keys fits in a query string.
		MaxHeaderBytes: 512 << 10,
	}
}
