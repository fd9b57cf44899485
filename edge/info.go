package edge

import (
	"cmp"
	"slices"

	"github.com/perch/perch/nostr"
)

const software = "https://github.com/perch/perch"

// Info returns the node's NIP-11 document. hasHTTPProxy says that other HTTP paths are proxied to the archive.
func (n *Node) Info(hasHTTPProxy bool) nostr.RelayInfo {
	cfg, info := n.config.Load(), n.backend.Describe(hasHTTPProxy)
	info.SupportedNIPs = append(info.SupportedNIPs, 1, 11, 40, 45, 67, 70, 77) // those that need nothing of the backend
	slices.Sort(info.SupportedNIPs)
	info.SupportedNIPs = slices.Compact(info.SupportedNIPs)
	info.Perch.Node, info.Perch.Feed, info.Software, info.Version = n.env.NodeID, true, software, cfg.Version
	overrideIdentity(&info, &cfg.Identity)

	stated, limits := &info.Limitation, &cfg.Limits
	stated.MaxMessageLength = cmp.Or(stated.MaxMessageLength, limits.MaxMessage)
	stated.MaxSubscriptions, stated.MaxFilters = limits.MaxSubscriptions, limits.MaxFilters
	stated.MaxLimit, stated.DefaultLimit, stated.MaxSubIDLength = limits.MaxLimit, limits.DefaultLimit, nostr.MaxSubscriptionID
	maxFuture := int64(limits.MaxFuture.Seconds())
	stated.CreatedAtUpperLimit = min(maxFuture, cmp.Or(stated.CreatedAtUpperLimit, maxFuture))
	return info
}

func overrideIdentity(info, with *nostr.RelayInfo) {
	for field, value := range map[*string]string{
		&info.Name: with.Name, &info.Description: with.Description, &info.Banner: with.Banner, &info.Icon: with.Icon,
		&info.PubKey: with.PubKey, &info.Self: with.Self, &info.Contact: with.Contact,
		&info.PrivacyPolicy: with.PrivacyPolicy, &info.TermsOfService: with.TermsOfService,
		&info.PostingPolicy: with.PostingPolicy, &info.PaymentsURL: with.PaymentsURL,
	} {
		*field = cmp.Or(value, *field)
	}
	if len(with.Fees) > 0 {
		info.Fees = with.Fees
	}
}
