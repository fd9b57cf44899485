package main

import (
	"encoding/json/jsontext"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/nostr"
)

// settings declares everything that configures a node. Each field is a flag, a
// variable and a key of the configuration file. A reload does not change those
// tagged restart.
type settings struct {
	commonSettings
	storeSettings
	Listen         address        `default:"127.0.0.1:7447" restart:"" placeholder:"ADDR" help:"Where to serve the WebSocket, the HTTP API and NIP-11."`
	DrainDelay     delay          `default:"1s" placeholder:"DURATION" help:"How long /readyz fails before a stopping node closes its connections."`
	Compression    toggle         `default:"on" restart:"" placeholder:"on|off" help:"Compress for clients that ask."`
	EOSEHints      hintsMode      `name:"eose-hints" default:"on-request" placeholder:"on-request|always" help:"When EOSE and AUTH have a third element: for clients that dial with ?hints=1, or for all."`
	TrustedProxy   []netip.Prefix `restart:"" placeholder:"CIDR" help:"A proxy that is trusted to report a client's address. Repeatable."`
	ClientIPHeader header         `name:"client-ip-header" default:"X-Forwarded-For" restart:"" placeholder:"HEADER" help:"Where trusted proxies give a client's address."`
	ProxyHTTP      *url.URL       `name:"proxy-http" restart:"" placeholder:"URL" help:"Where other HTTP paths go."`

	Archives archiveSettings  `embed:"" group:"Archives"`
	Access   accessSettings   `embed:"" group:"Access"`
	Admin    adminSettings    `embed:"" group:"Administration"`
	Cluster  clusterSettings  `embed:"" group:"Cluster"`
	Limits   limitSettings    `embed:"" group:"Limits"`
	Identity identitySettings `embed:"" group:"NIP-11 (each replaces the archive's)"`
}

// commonSettings holds the settings of every command that opens a data directory.
type commonSettings struct {
	Config    path       `restart:"" placeholder:"FILE" help:"A YAML file of settings."`
	Data      path       `default:"perch-data" restart:"" placeholder:"DIR" help:"The data directory; none keeps an edge wholly in memory."`
	LogLevel  slog.Level `default:"info" placeholder:"LEVEL" help:"One of debug, info, warn and error."`
	LogFormat logFormat  `default:"text" restart:"" placeholder:"text|json" help:"How logs are written to standard error."`
}

// storeSettings decide which events a store accepts.
type storeSettings struct {
	PublicURL  relayURL `name:"public-url" placeholder:"URL" help:"The address that clients dial and sign for; from --listen if not given."`
	CacheSize  byteSize `default:"${CacheSize}" restart:"" placeholder:"SIZE" help:"Memory for events and their indexes; a third of the memory allowed if not given."`
	MaxMessage byteSize `default:"${MaxMessage}" placeholder:"SIZE" help:"The longest message, request body or imported line."`
}

type archiveSettings struct {
	Archive         []relayURL    `placeholder:"URL" help:"A relay to cache. Repeatable. With none the node is standalone."`
	ArchiveAuthURL  []relayURL    `name:"archive-auth-url" placeholder:"URL" help:"What the archive expects in AUTH, if it is dialled under another name. One for each --archive."`
	ArchiveKey      path          `placeholder:"FILE" help:"A file with a secret key, hex or nsec, for a members-only archive."`
	ArchiveTimeout  time.Duration `default:"${ArchiveTimeout}" placeholder:"DURATION" help:"How long a client waits for the archives."`
	MaxAge          time.Duration `default:"${MaxAge}" placeholder:"DURATION" help:"How long a cached answer is trusted without revalidation."`
	FeedCheck       time.Duration `default:"${FeedCheck}" placeholder:"DURATION" help:"How often each archive's feed is checked against a fetch."`
	ForwardClientIP header        `name:"forward-client-ip" placeholder:"HEADER" help:"Tell archives a client's address in this header, and write on the client's own connection."`
}

type accessSettings struct {
	PrivateKinds *nostr.KindSet `placeholder:"LIST" help:"Kinds shown only to their author and recipients; or all, or none. Unless set: 4,1059,21059, and all at a NIP-29 archive."`
	// An empty PERCH_MEMBERS is an error, since ignoring it would admit everyone.
	Members       path       `notempty:"" placeholder:"FILE" help:"A file of the only public keys that may use a standalone node."`
	AcceptAuthFor []relayURL `placeholder:"URL" help:"The public URL of an edge that may proxy AUTH to this node. Repeatable."`
}

type adminAddress struct {
	AdminListen address `default:"127.0.0.1:7448" restart:"" placeholder:"ADDR" help:"Where to serve the dashboard, /metrics, purge and candidates."`
}

type adminSettings struct {
	adminAddress
	AdminToken    secret     `restart:"" placeholder:"TOKEN" help:"The bearer token for admin actions, which need one beyond loopback."`
	AdminHost     []hostName `restart:"" placeholder:"NAME" help:"A further host name under which the admin port answers. Repeatable."`
	MetricsListen address    `restart:"" placeholder:"ADDR" help:"Where to serve /metrics alone, for scrapers beyond loopback."`
}

type clusterSettings struct {
	GossipListen    string     `restart:"" placeholder:"ADDR" help:"Where to listen for other nodes, on TCP and UDP."`
	GossipAdvertise string     `restart:"" placeholder:"ADDR" help:"Where other nodes reach this one, if not at --gossip-listen."`
	Join            []string   `restart:"" placeholder:"ADDR" help:"Another node, or a name with several. Repeatable."`
	ClusterKey      clusterKey `restart:"" placeholder:"HEX" help:"The cluster's secret: 32 bytes, as from 'openssl rand -hex 32'."`
	GossipLogSize   byteSize   `default:"${GossipLogSize}" restart:"" placeholder:"SIZE" help:"Memory for what peers have yet to read."`
}

// limitSettings has the field names of edge.Limits.
type limitSettings struct {
	MaxFilterValues       int           `default:"${MaxFilterValues}" placeholder:"N" help:"Values in one filter."`
	MaxFilters            int           `default:"${MaxFilters}" placeholder:"N" help:"Filters in one request."`
	MaxSubscriptions      int           `default:"${MaxSubscriptions}" placeholder:"N" help:"Subscriptions on one connection."`
	MaxLiveQueue          byteSize      `default:"${MaxLiveQueue}" placeholder:"SIZE" help:"Live events queued for one reader, past which it is disconnected."`
	DefaultLimit          int           `default:"${DefaultLimit}" placeholder:"N" help:"The limit of a filter that has none."`
	MaxLimit              int           `default:"${MaxLimit}" placeholder:"N" help:"The highest limit of a filter."`
	MaxFuture             time.Duration `default:"${MaxFuture}" placeholder:"DURATION" help:"How far ahead a write's created_at may be."`
	MaxConnections        int           `default:"${MaxConnections}" placeholder:"N" help:"Clients' connections in all."`
	MaxOwnConnections     int           `default:"${MaxOwnConnections}" placeholder:"N" help:"Connections to archives on behalf of single clients."`
	MaxSyncItems          int           `default:"${MaxSyncItems}" placeholder:"N" help:"Events in all open NIP-77 reconciliations together."`
	MaxSyncs              int           `default:"${MaxSyncs}" placeholder:"N" help:"Open NIP-77 reconciliations."`
	RateLimit             toggle        `default:"on" placeholder:"on|off" help:"Apply the three limits below to each client address."`
	ConnectionsPerAddress int           `default:"${ConnectionsPerAddress}" placeholder:"N" help:"Connections from one address."`
	RequestsPerSecond     float64       `default:"${RequestsPerSecond}" placeholder:"N" help:"Requests a second from one address."`
	WritesPerSecond       float64       `default:"${WritesPerSecond}" placeholder:"N" help:"Writes a second from one address."`
}

// identitySettings has the field names of nostr.RelayInfo.
type identitySettings struct {
	Name           string         `placeholder:"TEXT" help:"The relay's name."`
	Description    string         `placeholder:"TEXT" help:"What the relay is for."`
	Contact        string         `placeholder:"URI" help:"How to reach the operator."`
	PubKey         pubKey         `name:"pubkey" placeholder:"KEY" help:"The operator's public key, hex or npub."`
	Self           pubKey         `placeholder:"KEY" help:"The relay's own public key, hex or npub."`
	Icon           string         `placeholder:"URL" help:"A square picture."`
	Banner         string         `placeholder:"URL" help:"A wide picture."`
	PrivacyPolicy  string         `placeholder:"URL" help:"The privacy policy."`
	TermsOfService string         `placeholder:"URL" help:"The terms of service."`
	PostingPolicy  string         `placeholder:"URL" help:"The posting policy."`
	PaymentsURL    string         `name:"payments-url" placeholder:"URL" help:"Where to pay."`
	Fees           jsontext.Value `placeholder:"JSON" help:"What to pay, as the fees object of NIP-11."`
}

// computeDefaults returns the defaults that other packages define, and lowers those that
// would not fit together in the memory allowed.
// Each field of edge.Limits gives the variable of the same name.
func computeDefaults(memory int64) kong.Vars {
	scaleToMemory := func(maximum int, bytesEach int64) int64 { return max(1, min(int64(maximum), memory/bytesEach)) }
	formatMiB := func(n int64) string { return strconv.FormatInt(max(1, n>>20), 10) + "MiB" }
	formatDuration := func(d time.Duration) string { return strings.Replace(d.String(), "m0s", "m", 1) }
	limits, vars := edge.DefaultLimits(), kong.Vars{}
	for field, value := range reflect.ValueOf(limits).Fields() {
		vars[field.Name] = fmt.Sprint(value)
	}
	return vars.CloneWith(kong.Vars{
		"CacheSize":      formatMiB(memory / 3),
		"GossipLogSize":  formatMiB(scaleToMemory(gossip.DefaultLogBytes, 32)),
		"MaxConnections": fmt.Sprint(scaleToMemory(limits.MaxConnections, 64<<10)),
		"MaxSyncItems":   fmt.Sprint(scaleToMemory(limits.MaxSyncItems, 640)), // a sixteenth of memory, at 40 bytes each

		"ArchiveTimeout": formatDuration(edge.DefaultArchiveTimeout),
		"MaxAge":         formatDuration(edge.DefaultMaxAge),
		"FeedCheck":      formatDuration(edge.DefaultFeedCheck),
		"MaxFuture":      formatDuration(limits.MaxFuture),
		"MaxMessage":     formatMiB(int64(limits.MaxMessage)),
		"MaxLiveQueue":   formatMiB(int64(limits.MaxLiveQueue)),
	})
}

// newLogger returns the logger and its adjustable level.
func (c *commonSettings) newLogger(w io.Writer) (*slog.Logger, *slog.LevelVar) {
	level := new(slog.LevelVar)
	level.Set(c.LogLevel)
	options := &slog.HandlerOptions{Level: level}
	if c.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(w, options)), level
	}
	return slog.New(slog.NewTextHandler(w, options)), level
}
