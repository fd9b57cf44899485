package nostr

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// RelayInfo is a relay's NIP-11 document.
type RelayInfo struct {
	Name           string         `json:"name,omitempty"`
	Description    string         `json:"description,omitempty"`
	Banner         string         `json:"banner,omitempty"`
	Icon           string         `json:"icon,omitempty"`
	PubKey         string         `json:"pubkey,omitempty"`
	Self           string         `json:"self,omitempty"`
	Contact        string         `json:"contact,omitempty"`
	SupportedNIPs  NIPs           `json:"supported_nips,omitempty"`
	Software       string         `json:"software,omitempty"`
	Version        string         `json:"version,omitempty"`
	PrivacyPolicy  string         `json:"privacy_policy,omitempty"`
	TermsOfService string         `json:"terms_of_service,omitempty"`
	PostingPolicy  string         `json:"posting_policy,omitempty"`
	PaymentsURL    string         `json:"payments_url,omitempty"`
	Fees           jsontext.Value `json:"fees,omitempty"`
	Limitation     Limitation     `json:"limitation,omitzero"`
	Perch          PerchInfo      `json:"perch,omitzero"`
}

// UnmarshalJSON skips each field of the wrong type, which relays often send.
func (r *RelayInfo) UnmarshalJSON(data []byte) error {
	type fields RelayInfo // without this method
	skipMistyped := json.UnmarshalFromFunc(func(decoder *jsontext.Decoder, field any) error {
		if decoder.StackDepth() == 0 {
			return errors.ErrUnsupported // selects the default decoding
		}
		value, err := decoder.ReadValue()
		_ = json.Unmarshal(value, field, decoder.Options())
		return err
	})
	return json.Unmarshal(data, (*fields)(r), json.WithUnmarshalers(skipMistyped), json.MatchCaseInsensitiveNames(true),
		jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
}

// Limitation holds the limits that a relay states. Zero means not stated.
type Limitation struct {
	MaxMessageLength    int   `json:"max_message_length,omitzero"`
	MaxSubscriptions    int   `json:"max_subscriptions,omitzero"`
	MaxFilters          int   `json:"max_filters,omitzero"`
	MaxLimit            int   `json:"max_limit,omitzero"`
	DefaultLimit        int   `json:"default_limit,omitzero"`
	MaxSubIDLength      int   `json:"max_subid_length,omitzero"`
	MaxEventTags        int   `json:"max_event_tags,omitzero"`
	MaxContentLength    int   `json:"max_content_length,omitzero"`
	MinPowDifficulty    int   `json:"min_pow_difficulty,omitzero"`
	CreatedAtLowerLimit int64 `json:"created_at_lower_limit,omitzero"`
	CreatedAtUpperLimit int64 `json:"created_at_upper_limit,omitzero"`
	AuthRequired        bool  `json:"auth_required"`
	PaymentRequired     bool  `json:"payment_required"`
	RestrictedWrites    bool  `json:"restricted_writes"`
}

// PerchInfo is what a perch node adds to NIP-11.
type PerchInfo struct {
	// Node differs for every running node, so that an edge can tell that an archive is itself.
	Node string `json:"node,omitempty"`
	// Feed means that the node supports FEED.
	Feed bool `json:"feed,omitzero"`
	// AuthURLs are the archives' addresses, for which an aware client may sign AUTH.
	AuthURLs []string `json:"auth_urls,omitempty"`
}

// NIPs lists the NIPs that a relay supports.
type NIPs []int

// Has reports whether the NIP is listed.
func (n NIPs) Has(nip int) bool { return slices.Contains(n, nip) }

// UnmarshalJSONFrom accepts numbers with or without quotes, and skips other elements.
func (n *NIPs) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	var items []jsontext.Value
	err := json.UnmarshalDecode(decoder, &items)
	*n = nil
	for _, item := range items {
		if nip, err := strconv.Atoi(strings.Trim(string(item), `"`)); err == nil {
			*n = append(*n, nip)
		}
	}
	return err
}

// SameRelay reports whether two URLs name one relay: the same host, port and
// path, whatever their letter case, default port or trailing slash.
func SameRelay(a, b string) bool {
	identity := normalizeRelayURL(a)
	return identity != "" && identity == normalizeRelayURL(b)
}

func normalizeRelayURL(address string) string {
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Host == "" {
		return ""
	}
	port := u.Port()
	if secure := u.Scheme == "wss" || u.Scheme == "https"; (secure && port == "443") || (!secure && port == "80") {
		port = ""
	}
	return strings.ToLower(u.Hostname()) + " " + port + " " + strings.TrimRight(u.Path, "/")
}

// AuthDraft returns the answer to a relay's challenge (NIP-42).
func AuthDraft(relayURL, challenge string, now int64) Draft {
	return Draft{CreatedAt: now, Kind: KindAuth, Tags: [][]string{{"relay", relayURL}, {"challenge", challenge}}}
}
