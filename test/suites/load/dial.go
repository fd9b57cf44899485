// Package load holds clients that put a relay on this machine under load and
// cost less than the relay does: they count and time answers without decoding them.
package load

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"time"
)

// ioTimeout is how long a client waits for a pending read or write.
const ioTimeout = 30 * time.Second

// CheckURL accepts only a ws URL on this machine's loopback interface.
func CheckURL(relay string) error {
	parsed, err := url.Parse(relay)
	if err != nil {
		return err
	}
	if parsed.Scheme != "ws" {
		return fmt.Errorf("%q does not begin with ws://", relay)
	}
	_, err = resolveLoopback(parsed.Hostname())
	return err
}

// resolveLoopback does no DNS lookup, so that no traffic leaves the machine.
func resolveLoopback(host string) (string, error) {
	if host == "localhost" {
		return "127.0.0.1", nil
	}
	if addr, err := netip.ParseAddr(host); err != nil || !addr.IsLoopback() {
		return "", fmt.Errorf("%q is not a loopback address, which the load generator requires", host)
	}
	return host, nil
}

// dial makes every connection of this package.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	if host, err = resolveLoopback(host); err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: ioTimeout, KeepAlive: -1}
	conn, err := dialer.DialContext(ctx, network, net.JoinHostPort(host, port))
	if err != nil {
		return nil, err
	}
	// Closing by reset frees the port at once; a run would otherwise exhaust the ephemeral ports.
	return conn, conn.(*net.TCPConn).SetLinger(0)
}
