package handlers

import (
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

// clientAddr returns the address that r's limits count against. Each proxy
// appends the address of its own client to the header, so the chain is read
// from the right, and accepted only as far as its hops are trusted.
func (h *Handler) clientAddr(r *http.Request) netip.Addr {
	addr, _ := parseHop(r.RemoteAddr)
	if !h.isTrustedProxy(addr) {
		return addr
	}
	chain := strings.Join(r.Header.Values(h.config.ClientIPHeader), ",")
	for chain != "" && h.isTrustedProxy(addr) {
		comma := strings.LastIndexByte(chain, ',')
		hop, ok := parseHop(chain[comma+1:])
		if !ok {
			break
		}
		addr, chain = hop, chain[:max(comma, 0)]
	}
	return addr
}

func (h *Handler) isTrustedProxy(addr netip.Addr) bool {
	return slices.ContainsFunc(h.config.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// parseHop reads an address, with or without a port and brackets.
func parseHop(s string) (netip.Addr, bool) {
	s = strings.TrimSpace(s)
	withPort, err := netip.ParseAddrPort(s)
	addr := withPort.Addr()
	if err != nil {
		addr, err = netip.ParseAddr(strings.Trim(s, "[]"))
	}
	return addr.Unmap().WithZone(""), err == nil
}
