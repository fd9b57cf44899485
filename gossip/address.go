package gossip

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// splitAddress accepts host:port, a bare host, and IPv6 with or without brackets.
func splitAddress(address string, defaultPort uint16) (host string, port uint16, err error) {
	bare := strings.TrimSuffix(strings.TrimPrefix(address, "["), "]")
	if _, err := netip.ParseAddr(bare); err == nil || !strings.Contains(address, ":") {
		return bare, defaultPort, nil
	}
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, err
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("port %q is not a number from 0 to 65535", digits)
	}
	return host, uint16(number), nil
}

// resolve returns at least one address, IPv4 first.
func (c *Cluster) resolve(ctx context.Context, address string, defaultPort uint16) ([]netip.AddrPort, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.Timing.Timeout)
	defer cancel()
	host, port, err := splitAddress(address, defaultPort)
	if err != nil {
		return nil, err
	}
	ips, err := c.cfg.Network.Lookup(ctx, "ip", cmp.Or(host, "0.0.0.0")) // Go binds both families for that wildcard
	if len(ips) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("%s has no address", host))
	}
	found := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		found[i] = netip.AddrPortFrom(ip.Unmap(), port)
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	return found, nil
}

// resolveAdvertised returns the address at which peers reach this node.
func (c *Cluster) resolveAdvertised() (netip.AddrPort, error) {
	address := c.port.boundAddress
	if advertise := c.cfg.Advertise; advertise != "" {
		found, err := c.resolve(context.Background(), advertise, address.Port())
		if err != nil {
			return address, fmt.Errorf("advertise address %q: %w", advertise, err)
		}
		if address = found[0]; address.Addr().IsUnspecified() || address.Port() == 0 {
			return address, fmt.Errorf("advertise address %q: peers cannot dial a wildcard or port 0", advertise)
		}
	}
	if !address.Addr().IsUnspecified() {
		return address, nil
	}
	ips, err := listInterfaceAddresses()
	if len(ips) == 0 {
		return address, fmt.Errorf("choose an address to advertise: %w", cmp.Or(err, errors.New("no network interface has one")))
	}
	return netip.AddrPortFrom(selectMostReachable(ips, address.Addr().Is6()), address.Port()), nil
}

// listInterfaceAddresses returns those that it could read, and the errors for the rest.
func listInterfaceAddresses() (ips []netip.Addr, err error) {
	interfaces, err := net.Interfaces()
	for _, each := range interfaces {
		if each.Flags&net.FlagRunning == 0 {
			continue
		}
		addresses, readErr := each.Addrs()
		err = errors.Join(err, readErr)
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil {
				ips = append(ips, prefix.Addr())
			}
		}
	}
	return ips, err
}

// selectMostReachable prefers routable to loopback addresses, then the wildcard's own
// family, then private to public addresses, then the system's order.
func selectMostReachable(ips []netip.Addr, preferIPv6 bool) netip.Addr {
	rank := func(ip netip.Addr) (score int) {
		for _, isPreferred := range []bool{ip.IsGlobalUnicast(), ip.IsLoopback(), ip.Is6() == preferIPv6, ip.IsPrivate()} {
			score = 2*score + toBit(isPreferred)
		}
		return score
	}
	return slices.MaxFunc(ips, func(a, b netip.Addr) int { return rank(a) - rank(b) })
}
