package mockrelay

import (
	"fmt"
	"slices"
	"time"

	"github.com/perch/perch/nostr"
)

// kindChannelMetadata is a regular kind in NIP-01, which three of the relays treat as replaceable.
const kindChannelMetadata nostr.Kind = 41

// Strfry returns the behaviour of hoytech/strfry at commit 1d71b84, with the default
// strfry.conf and relay.auth.serviceUrl set. Paths are relative to src.
//
// Not simulated: the expiry of ephemeral events after 300 s, the bounds on created_at and
// event size, and the refusal of an authenticated COUNT of other users' restricted events.
// For events that strfry accepts and NIP-01 does not, see [Relay.AddRaw].
func Strfry() Options {
	return Options{
		// apps/relay/RelayWebsocket.cpp
		Info: nostr.RelayInfo{
			Name: "strfry default", Software: "git+https://github.com/hoytech/strfry.git",
			SupportedNIPs: nostr.NIPs{1, 2, 4, 9, 11, 28, 40, 42, 45, 59, 70, 77},
			Limitation:    nostr.Limitation{MaxMessageLength: 131072, MaxSubscriptions: 200, MaxLimit: 500},
		},
		// strfry.conf
		MaxFrame: 131072, MaxPendingBytes: 32 << 20, MaxSubscriptions: 200, MaxFilters: 200, Sync: true,
		// filters.h
		PageCap: 500, RefuseUnknownFields: true, CountAppliesLimit: true,
		// DBQuery.h
		TiesByArrival: true,
		// ReadRestrictor.h, apps/relay/RelayReqWorker.cpp
		PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4, nostr.KindGiftWrap}}, CountsHidden: true, RefusePrivateCounts: true,
		// apps/relay/RelayReqMonitor.cpp
		FeedDelay: 100 * time.Millisecond, FeedSkipsAfterDrop: true,
		// events.cpp, EventUtils.h
		KeepEphemeral: true, MissingDIsEmpty: true, ReplaceableKinds: []nostr.Kind{kindChannelMetadata},
		// apps/relay/RelayIngester.cpp; apps/relay/RelayServer.h adds "ERROR: " to every CLOSED.
		Wording: Wording{
			AuthRequired: "ERROR: auth-required: requested filter requires authentication",
			Duplicate:    "duplicate: have this event",
			// apps/relay/RelayWriter.cpp
			Replaced: "replaced: have newer event",
			Deleted:  "deleted: user requested deletion",
		},
	}
}

// Khatru returns the behaviour of fiatjaf/khatru at commit 9f99b98 with no policies, on the
// sqlite3 store of fiatjaf/eventstore at commit 4607df8 with its query, count and delete hooks.
//
// Not simulated: OK false for an ephemeral event that has no subscriber.
func Khatru() Options {
	return Options{
		// relay.go, nip11.go. NIP-77 is off unless Relay.Negentropy is set.
		Info: nostr.RelayInfo{
			Software:      "https://github.com/fiatjaf/khatru",
			SupportedNIPs: nostr.NIPs{1, 9, 11, 40, 42, 45, 70, 86},
		},
		MaxFrame: 512000,
		// eventstore's sqlite3/init.go and sqlite3/query.go. responding.go turns a store
		// error into a NOTICE and a plain EOSE.
		PageCap: 100, MaxIDs: 500, MaxAuthors: 500, MaxKinds: 10, MaxTagValues: 100, SubstringTagMatch: true,
		// responding.go
		ZeroLimitSkipsPolicy: true,
		// handlers.go
		Wording: Wording{UnknownVerb: "failed to parse envelope: unknown envelope label"},
	}
}

// NostrRsRelay returns the behaviour of scsibug/nostr-rs-relay at commit dbf922f, with the
// default settings and SQLite. Paths are relative to src. For limits.limit_scrapers, set
// LimitScrapers. For releases that do not acknowledge ephemeral events, set NoOKForEphemeral.
func NostrRsRelay() Options {
	return Options{
		// info.rs, config.rs
		Info: nostr.RelayInfo{
			Name: "Unnamed nostr-rs-relay", Software: "https://git.sr.ht/~gheartsfield/nostr-rs-relay",
			SupportedNIPs: nostr.NIPs{1, 2, 9, 11, 12, 15, 16, 20, 22, 33, 40},
			Limitation:    nostr.Limitation{MaxMessageLength: 262144},
		},
		MaxFrame: 262144,
		// conn.rs. NIP-11 does not state this limit.
		MaxSubscriptions: 32,
		// server.rs, subscription.rs
		NoCount: true, NoEOSEForZeroLimit: true,
		// repo/sqlite.rs: no page cap, and no tie-break on id.
		TiesByArrival: true, OldestFirstWithoutLimit: true, IgnoreAddressDeletions: true,
		// event.rs
		ReplaceableKinds: []nostr.Kind{kindChannelMetadata},
		// server.rs, error.rs
		Wording: Wording{
			UnknownVerb:          "could not parse command",
			TooManySubscriptions: "Subscription error: Maximum concurrent subscription count reached",
		},
	}
}

// resources/default-settings.yaml of nostream.
const (
	nostreamMaxSubscriptions = 10
	nostreamMaxFilters       = 10
	nostreamMaxFilterValues  = 2500
	nostreamMaxLimit         = 5000
)

// Nostream returns the behaviour of cameri/nostream at commit 35918bf4, with the default
// settings. Paths are relative to src. For older releases, set LoseEarlyMessages and clear
// RateLimitPerVerb.
//
// Not simulated: the rate limits on connections and on events of each kind.
func Nostream() Options {
	return Options{
		// handlers/request-handlers/root-request-handler.ts, ../package.json
		Info: nostr.RelayInfo{
			Software:      "git+https://github.com/cameri/nostream.git",
			SupportedNIPs: nostr.NIPs{1, 2, 3, 4, 9, 11, 12, 13, 14, 15, 16, 17, 20, 22, 25, 28, 33, 40, 42, 44, 45, 65},
			Limitation: nostr.Limitation{
				MaxMessageLength: 524288, MaxSubscriptions: nostreamMaxSubscriptions, MaxFilters: nostreamMaxFilters,
				MaxLimit: nostreamMaxLimit, MaxSubIDLength: 256, MaxEventTags: 2500, MaxContentLength: 102400,
			},
		},
		MaxFrame: 524288,
		// adapters/web-socket-adapter.ts
		ChallengeOnConnect: true, MaxMessages: 240, RateLimitPerVerb: true,
		// handlers/subscribe-message-handler.ts, which drops deleted rows after the SQL LIMIT.
		MaxSubscriptions: nostreamMaxSubscriptions, RefuseByNotice: validateNostreamRequest, SoftDelete: true,
		Wording: Wording{
			TooManySubscriptions: fmt.Sprint(
				"Subscription rejected: Too many subscriptions: Number of subscriptions must be less than or equal to ", nostreamMaxSubscriptions),
			Duplicate: "duplicate:",
		},
		// repositories/event-repository.ts
		OldestFirstWithoutLimit: true, DefaultLimit: 500, CountAppliesLimit: true,
		// handlers/event-strategies/delete-event-strategy.ts
		IgnoreAddressDeletions: true,
		// utils/event.ts
		ReplaceableKinds: []nostr.Kind{kindChannelMetadata},
	}
}

// validateNostreamRequest follows schemas/filter-schema.ts and handlers/subscribe-message-handler.ts.
func validateNostreamRequest(request Request) string {
	const prefix = "Subscription rejected: "
	if len(request.Filters) > nostreamMaxFilters {
		return fmt.Sprint(prefix, "Too many filters: Number of filters per susbscription must be less then or equal to ", nostreamMaxFilters)
	}
	for _, f := range request.Filters {
		unknown := slices.DeleteFunc(listExtensionFields(&f), func(name string) bool { return name == "search" })
		switch {
		case len(unknown) > 0:
			return "invalid: Unknown key: " + unknown[0]
		case f.Values() > nostreamMaxFilterValues:
			return fmt.Sprint(prefix, "Too many filter values: Number of values per filter must be less than or equal to ", nostreamMaxFilterValues)
		case f.Limit > nostreamMaxLimit:
			return fmt.Sprint(prefix, "Limit too high: Filter limit must be less than or equal to ", nostreamMaxLimit)
		}
	}
	return ""
}
