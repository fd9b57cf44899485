package nostr_test

import (
	"encoding/json"
	"testing"

	"github.com/perch/perch/nostr"
)

func TestARelayIsTheSameHoweverItsURLIsWritten(t *testing.T) {
	for url, expected := range map[string]bool{
		"wss://R.Example.org:443/a/": true, "https://r.example.org/a": true,
		"wss://r.example.org": false, "wss://r.example.org/A": false, "wss://r.example.org:80/a": false,
		"wss://r.example.org@other.example/a": false, "r.example.org/a": false,
	} {
		equal(t, url, nostr.SameRelay(" wss://r.example.org/a", url), expected)
	}
	equal(t, "two that name nothing", nostr.SameRelay("", ""), false)
}

func TestSupportedNIPsAreReadLeniently(t *testing.T) {
	info := decode[nostr.RelayInfo](t, []byte(`{"supported_nips":[1,"77","7D",null]}`))
	equal(t, "NIPs", info.SupportedNIPs, nostr.NIPs{1, 77})
	equal(t, "name", decode[nostr.RelayInfo](t, []byte(`{"supported_nips":"all","name":"n"}`)).Name, "n")
}

func TestAMistypedFieldOfARelayDocumentIsSkipped(t *testing.T) {
	const document = `{"name":7,"icon":[{"a":1}],"Software":"s","version":"0","version":"1","contact":"` + "\xff" + `","perch":"no",
		"limitation":{"max_limit":"500","max_filters":1.5,"max_subscriptions":20,"auth_required":true},"fees":{"a":[1]}}`
	expected := nostr.RelayInfo{
		Software: "s", Version: "1", Contact: "\uFFFD", Fees: []byte(`{"a":[1]}`),
		Limitation: nostr.Limitation{MaxSubscriptions: 20, AuthRequired: true},
	}
	var info nostr.RelayInfo
	equal(t, "error", json.Unmarshal([]byte(document), &info), nil)
	equal(t, "document", info, expected)
	for _, invalid := range []string{`[]`, `"text"`, `{"name":}`} {
		if new(nostr.RelayInfo).UnmarshalJSON([]byte(invalid)) == nil {
			t.Errorf("%s was accepted", invalid)
		}
	}
}

func TestKindSetsAreReadAsPeopleWriteThem(t *testing.T) {
	var set nostr.KindSet
	for text, expected := range map[string]string{" ALL": "all", "none": "none", "1059, 4,4": "4,1059"} {
		equal(t, "error", set.UnmarshalText([]byte(text)), nil)
		equal(t, text, []any{set.String(), set.Has(4)}, []any{expected, expected != "none"})
	}
	expectError(t, "4,65536", set.UnmarshalText([]byte("4,65536")), `"65536" is not a kind`)
}
