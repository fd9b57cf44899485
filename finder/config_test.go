package finder

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

func decode(text string) (Config, error) {
	cfg := DefaultConfig()
	decoder := yaml.NewDecoder(strings.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&cfg); err != nil {
		return cfg, err
	}
	return cfg, cfg.Validate()
}

func TestTheDefaultsAreTheDocumentedOnes(t *testing.T) {
	got, err := decode(`
interval: 300
events: {enabled: true, batch_size: 100, parallel_relays: 50, max_relay_time: null, max_duration: 86400}
api: {enabled: true, cooldown: 24h, request_delay: 1.0, max_response_size: 5242880}
checks: {enabled: false}`)
	if err != nil || !reflect.DeepEqual(got, DefaultConfig()) {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestSettingsTakeSecondsOrUnits(t *testing.T) {
	cfg, err := decode("interval: 2m\napi: {sources: [{url: 'https://a.org', timeout: 0.25, enabled: false}]}")
	if err != nil {
		t.Fatal(err)
	}
	s := cfg.API.Sources[0].withDefaults()
	if cfg.Interval != Duration(2*time.Minute) || s.ConnectTimeout != Duration(250*time.Millisecond) || s.Expression != "[*]" || s.isEnabled() {
		t.Fatalf("got %+v and %+v", cfg, s)
	}
}

func TestABadSettingIsRefusedByName(t *testing.T) {
	for text, expected := range map[string]string{
		"interval: soon":               `"soon" is neither`,
		"interval: .inf":               `".inf" is neither`,
		"interval: 0":                  "finder.interval is 0s",
		"events: {batch_size: 0}":      "finder.events.batch_size is 0",
		"events: {max_relay_time: -1}": "finder.events.max_relay_time is -1s",

		"api: {sources: [{url: 'ftp://a.org'}]}":                                  "url must be",
		"api: {sources: [{url: 'http://a.org', selector: x}]}":                    "selector not found",
		"api: {sources: [{url: 'http://a.org', timeout: 1, connect_timeout: 2}]}": "longer than timeout",

		"api: {sources: [{url: 'http://a.org'}, {url: 'http://b.org/v1?key=secret', expression: 'a['}]}": `sources[1] (http://b.org/v1): expression "a["`,
	} {
		if _, err := decode(text); err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v, expected %q", text, err, expected)
		}
	}
}
