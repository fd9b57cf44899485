package refusal

// The node is at a limit.
const (
	MaxConnections          Reason = "max_connections"
	MaxDedicatedConnections Reason = "max_own_connections"
	MaxSyncs                Reason = "max_syncs"
	Overload                Reason = "overload"
	NoMemory                Reason = "no_memory"
	NoRoomForMessage        Reason = "no_room_for_message"
	NoRoomForHeaders        Reason = "no_room_for_headers"
	TooManyWaiting          Reason = "too_many_waiting"
	TooManyDetached         Reason = "too_many_detached"
	Full                    Reason = "full"
	Disk                    Reason = "disk"
)

// A client is at a limit.
const (
	ConnectionsPerAddress Reason = "connections_per_address"
	RequestsPerSecond     Reason = "requests_per_second"
	WritesPerSecond       Reason = "writes_per_second"
	MaxSubscriptions      Reason = "max_subscriptions"
	FilterMemory          Reason = "filter_memory"
	MaxKeys               Reason = "max_keys"
	MaxSyncItems          Reason = "max_sync_items"
	MessageTooLarge       Reason = "message_too_large"
)

// A client was dropped.
const (
	SlowReader              Reason = "slow_reader"
	StaleAnswer             Reason = "stale_answer"
	HoldingMemory           Reason = "holding_memory"
	WriteTimeout            Reason = "write_timeout"
	PingTimeout             Reason = "ping_timeout"
	SlowBody                Reason = "slow_body"
	BadHandshake            Reason = "bad_handshake"
	WebSocketProtocol       Reason = "websocket_protocol"
	DedicatedConnectionLost Reason = "own_connection_lost"
)

// A request was wrong.
const (
	Malformed         Reason = "malformed"
	UnsupportedFilter Reason = "unsupported_filter"
	UnknownSync       Reason = "unknown_sync"
	UnknownToken      Reason = "unknown_token"
	AuthRequired      Reason = "auth_required"
	BadCredential     Reason = "bad_credential"
	NotAMember        Reason = "not_a_member"
)

// An event was refused.
const (
	BadSignature Reason = "bad_signature"
	MaxFuture    Reason = "max_future"
	Expired      Reason = "expired"
	Superseded   Reason = "superseded"
	Deleted      Reason = "deleted"
	Protected    Reason = "protected"
	AuthEvent    Reason = "auth_event"
)

// Archives and peers.
const (
	ArchiveRefused       Reason = "archive_refused"
	ArchiveUnavailable   Reason = "archive_unavailable"
	MissedTooMuch        Reason = "missed_too_much"
	NoFeed               Reason = "no_feed"
	MalformedPeerMessage Reason = "malformed_peer_message"
)

// The admin port.
const (
	AdminForeignHost Reason = "admin_foreign_host"
	AdminCrossSite   Reason = "admin_cross_site"
	AdminBadToken    Reason = "admin_bad_token"
	AdminActionsOff  Reason = "admin_actions_off"
)
