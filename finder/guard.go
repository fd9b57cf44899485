package finder

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"
)

const (
	maxRedirects   = 5
	maxHeaderBytes = 64 << 10
	maxDialTries   = 4
)

var errRefused = sourceError{"refused", errors.New("address refused")}

// guard makes every connection of the finder's. It sits below HTTP, so a
// redirect passes through it as the first request did, and it dials the
// addresses that it checked, which prevents DNS rebinding.
type guard struct {
	lookupIP func(ctx context.Context, network, host string) ([]netip.Addr, error) // returns an address or an error
	dialIP   func(ctx context.Context, network, address string) (net.Conn, error)
	// internalAddress is the one host:port that may lie in the operator's network, if any.
	internalAddress string
}

// newClient returns an HTTP client that connects through the guard, and never through a proxy.
func (g guard) newClient(connectTimeout Duration, insecure bool) *http.Client {
	return &http.Client{
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				return g.dial(ctx, address, time.Duration(connectTimeout))
			},
			TLSClientConfig:        &tls.Config{InsecureSkipVerify: insecure},
			TLSHandshakeTimeout:    time.Duration(connectTimeout),
			MaxResponseHeaderBytes: maxHeaderBytes,
			DisableKeepAlives:      true,
		},
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			next.Header.Del("Referer") // it would carry a token in the query to another host
			switch {
			case len(via) > maxRedirects:
				return fmt.Errorf("more than %d redirects", maxRedirects)
			case !insecure && via[len(via)-1].URL.Scheme == "https" && next.URL.Scheme != "https":
				return fmt.Errorf("%w: a redirect leaves TLS", errRefused)
			}
			return nil
		},
	}
}

func (g guard) dial(ctx context.Context, address string, timeout time.Duration) (net.Conn, error) {
	deadline := time.Now().Add(timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	host, port, _ := net.SplitHostPort(address) // http.Transport always passes both
	addrs, err := g.resolve(ctx, host, strings.EqualFold(address, g.internalAddress))
	if err != nil {
		return nil, err
	}
	addrs = addrs[:min(len(addrs), maxDialTries)]
	var conn net.Conn
	for i, a := range addrs {
		// An address that never answers must leave time for the others.
		try, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(addrs)-i))
		conn, err = g.dialIP(try, "tcp", net.JoinHostPort(a.Unmap().String(), port))
		cancel()
		if err == nil {
			break
		}
	}
	return conn, err
}

// resolve returns the host's addresses, provided that every one may be dialled.
func (g guard) resolve(ctx context.Context, host string, allowInternal bool) ([]netip.Addr, error) {
	literal, err := netip.ParseAddr(host)
	addrs := []netip.Addr{literal}
	switch {
	case err == nil:
	case getNetwork(host) != clearnet:
		return nil, fmt.Errorf("%w: %s is on the %s network", errRefused, host, getNetwork(host))
	case isPrivateName(host) && !allowInternal:
		return nil, fmt.Errorf("%w: %s is a private name", errRefused, host)
	default:
		if addrs, err = g.lookupIP(ctx, "ip", host); err != nil {
			return nil, err
		}
	}
	for _, a := range addrs {
		if isAllowed := isPublicAddress(a) || (allowInternal && isInternalAddress(a)); !isAllowed {
			return nil, fmt.Errorf("%w: %s is at %s, which is private or reserved", errRefused, host, a.Unmap())
		}
	}
	return addrs, nil
}
