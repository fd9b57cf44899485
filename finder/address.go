package finder

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
)

// Network says how a candidate is reached.
type Network string

// The networks. Only clearnet is ever dialled.
const (
	clearnet Network = "clearnet"
	tor      Network = "tor"
	i2p      Network = "i2p"
	lokinet  Network = "loki"
)

var (
	overlayNetworks = map[string]Network{"onion": tor, "i2p": i2p, "loki": lokinet, "snode": lokinet} // by top-level domain

	carrierNAT    = netip.MustParsePrefix("100.64.0.0/10")
	globalUnicast = netip.MustParsePrefix("2000::/3")

	// reserved holds the special-purpose ranges that netip has no method for.
	reserved = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),
		netip.MustParsePrefix("192.0.0.0/24"),    // protocol assignments
		netip.MustParsePrefix("192.0.2.0/24"),    // documentation
		netip.MustParsePrefix("192.88.99.0/24"),  // 6to4 relays
		netip.MustParsePrefix("198.18.0.0/15"),   // benchmarking
		netip.MustParsePrefix("198.51.100.0/24"), // documentation
		netip.MustParsePrefix("203.0.113.0/24"),  // documentation
		netip.MustParsePrefix("240.0.0.0/4"),
		netip.MustParsePrefix("2001::/23"),     // protocol assignments, Teredo among them
		netip.MustParsePrefix("2001:db8::/32"), // documentation
		netip.MustParsePrefix("2002::/16"),     // 6to4, which can wrap any IPv4 address
		netip.MustParsePrefix("3fff::/20"),     // documentation
	}
)

// isInternalAddress reports whether an operator could run an internal service at
// a. Link-local addresses, where clouds serve credentials, do not count.
func isInternalAddress(a netip.Addr) bool {
	a = a.Unmap()
	return a.IsLoopback() || a.IsPrivate() || carrierNAT.Contains(a)
}

// isPublicAddress reports whether a is an ordinary address on the internet.
func isPublicAddress(a netip.Addr) bool {
	a = a.Unmap()
	if !a.IsGlobalUnicast() || isInternalAddress(a) || (a.Is6() && !globalUnicast.Contains(a)) {
		return false
	}
	return !slices.ContainsFunc(reserved, func(p netip.Prefix) bool { return p.Contains(a) })
}

func getTopLevelDomain(host string) string {
	host = strings.TrimRight(host, ".")
	return strings.ToLower(host[strings.LastIndexByte(host, '.')+1:])
}

func getNetwork(host string) Network {
	return cmp.Or(overlayNetworks[getTopLevelDomain(host)], clearnet)
}

// isPrivateName reports whether a host name can only mean something on a local network.
func isPrivateName(host string) bool {
	switch getTopLevelDomain(host) {
	case "local", "localhost", "localdomain", "internal", "intranet", "private", "lan", "home", "corp", "arpa":
		return true
	}
	return !strings.Contains(host, ".")
}
