package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"strings"

	"github.com/perch/perch/edge"
)

// minCacheSize catches a size whose unit was left out.
const minCacheSize = 16 << 10

// buildNodeConfig checks the settings against each other, reads the files that they
// name, and describes a node that listens at the given address.
func (s *settings) buildNodeConfig(listen string) (cfg edge.Config, err error) {
	cfg = edge.Config{
		PublicURL:       cmp.Or(string(s.PublicURL), "ws://"+toDialAddress(listen)),
		CacheSize:       int64(s.CacheSize),
		MaxAge:          s.Archives.MaxAge,
		ArchiveTimeout:  s.Archives.ArchiveTimeout,
		FeedCheck:       s.Archives.FeedCheck,
		ForwardClientIP: string(s.Archives.ForwardClientIP),
		PrivateKinds:    s.Access.PrivateKinds,
		AcceptAuthFor:   toStrings(s.Access.AcceptAuthFor),
		AlwaysSendHints: s.EOSEHints == "always",
		Limits:          edge.Limits{MaxMessage: int(s.MaxMessage), NoRateLimit: !s.Limits.RateLimit.on},
		Version:         buildVersion(),
	}
	copyFields(&cfg.Limits, s.Limits)
	copyFields(&cfg.Identity, s.Identity)
	var archivesErr, keyErr, membersErr error
	cfg.Archives, archivesErr = s.Archives.list()
	if s.Archives.ArchiveKey != "" {
		cfg.ArchiveKey, keyErr = readArchiveKey(s.Archives.ArchiveKey)
	}
	if s.Access.Members != "" {
		cfg.Members, membersErr = readMembers(s.Access.Members)
	}
	if !s.isInMemory() {
		cfg.DataDir = string(s.Data)
	} else if len(s.Archives.Archive) == 0 {
		err = errors.New("data: none needs an --archive: a standalone node holds the only copy of what it accepts")
	}
	return cfg, errors.Join(err, archivesErr, keyErr, membersErr, s.checkCacheSize(), s.Cluster.check(), cfg.Validate())
}

func (s *storeSettings) checkCacheSize() error {
	if s.CacheSize < minCacheSize {
		return fmt.Errorf("cache-size: %d bytes is under the minimum of %dKiB; give a unit, as in 512MB", s.CacheSize, minCacheSize>>10)
	}
	return nil
}

// toDialAddress is where a client on this machine reaches a listener.
func toDialAddress(listen string) string {
	host, port, _ := net.SplitHostPort(listen)
	if isWildcard(host) {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port)
}

func isWildcard(host string) bool {
	addr, _ := netip.ParseAddr(host)
	return host == "" || addr.IsUnspecified()
}

func (a *archiveSettings) list() (archives []edge.ArchiveConfig, err error) {
	if n := len(a.ArchiveAuthURL); n != 0 && n != len(a.Archive) {
		return nil, fmt.Errorf("archive-auth-url: %d given for %d archives; give one for each, in the same order", n, len(a.Archive))
	}
	for i, url := range a.Archive {
		archives = append(archives, edge.ArchiveConfig{URL: string(url)})
		if len(a.ArchiveAuthURL) > 0 {
			archives[i].AuthURL = string(a.ArchiveAuthURL[i])
		}
	}
	return archives, nil
}

func (c *clusterSettings) check() error {
	for _, peer := range c.Join {
		if strings.Contains(peer, "/") {
			return fmt.Errorf("join: %q is not a host and port; give the other node's --gossip-listen, not its URL", peer)
		}
	}
	switch isClustered := c.GossipListen != "" || c.GossipAdvertise != "" || len(c.Join) > 0; {
	case isClustered && c.ClusterKey == clusterKey{}:
		return errors.New("cluster-key: a cluster needs one, the same on every node; make it with 'openssl rand -hex 32'")
	case isClustered && c.GossipListen == "":
		return errors.New("gossip-listen: a node in a cluster needs an address to listen at, such as 10.0.0.1:7946")
	}
	return nil
}

// copyFields sets each field of the struct that target points to from the field of source with the same name, if any.
func copyFields(target, source any) {
	for field, value := range reflect.ValueOf(target).Elem().Fields() {
		if setting := reflect.ValueOf(source).FieldByName(field.Name); setting.IsValid() {
			value.Set(setting.Convert(field.Type))
		}
	}
}

func toStrings[T ~string](values []T) (texts []string) {
	for _, value := range values {
		texts = append(texts, string(value))
	}
	return texts
}
