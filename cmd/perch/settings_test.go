package main

import (
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/btcsuite/btcd/btcutil/bech32"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func parseSettings(t *testing.T, p *process) (*commands, edge.Config) {
	t.Helper()
	cli, _, err := p.parse()
	if err != nil {
		t.Fatal(err)
	}
	cfg, err := cli.Serve.buildNodeConfig(string(cli.Serve.Listen))
	if err != nil {
		t.Fatal(err)
	}
	return cli, cfg
}

func TestAFlagBeatsAVariableWhichBeatsTheFile(t *testing.T) {
	file := newFile(t, "perch.yaml", "max-limit: 1001\nmax-filters: 11\nmax-syncs: 21\narchive: [ws://127.0.0.1:1]\n")
	_, cfg := parseSettings(t, invocation{env: map[string]string{
		"PERCH_CONFIG": file, "PERCH_MAX_LIMIT": "1002", "PERCH_MAX_FILTERS": "12", "PERCH_MAX_SYNCS": "",
		"PERCH_ARCHIVE": "ws://127.0.0.1:2, ws://127.0.0.1:3",
	}}.process("serve", "--max-limit", "1003"))
	if l := cfg.Limits; l.MaxLimit != 1003 || l.MaxFilters != 12 || l.MaxSyncs != 21 {
		t.Errorf("limits are %+v", l)
	}
	if expected := []edge.ArchiveConfig{{URL: "ws://127.0.0.1:2"}, {URL: "ws://127.0.0.1:3"}}; !slices.Equal(cfg.Archives, expected) {
		t.Errorf("archives are %v", cfg.Archives)
	}
}

func TestDefaultsAreTheNodesOwnUntilMemoryIsShort(t *testing.T) {
	p := invocation{}.process("serve")
	_, cfg := parseSettings(t, p)
	if cfg.Limits != edge.DefaultLimits() || cfg.PublicURL != edge.DefaultPublicURL || cfg.MaxAge != edge.DefaultMaxAge {
		t.Errorf("defaults are %+v", cfg)
	}
	p.memory = 256 << 20
	cli, cfg := parseSettings(t, p)
	if l := cfg.Limits; cfg.CacheSize != 85<<20 || l.MaxConnections != 4096 || l.MaxSyncItems != 419_430 || cli.Serve.Cluster.GossipLogSize != 8<<20 {
		t.Errorf("in 256 MiB, the cache has %d, the peers' log %d, and the limits are %+v", cfg.CacheSize, cli.Serve.Cluster.GossipLogSize, l)
	}
}

func TestEveryLimitHasAFlagThatSetsItAlone(t *testing.T) {
	for field := range reflect.TypeFor[edge.Limits]().Fields() {
		var flag strings.Builder
		for _, r := range strings.TrimPrefix(field.Name, "No") {
			if r < 'a' {
				flag.WriteByte('-')
			}
			flag.WriteString(strings.ToLower(string(r)))
		}
		expected := edge.DefaultLimits()
		text, value := "7", any(7)
		switch field.Type {
		case reflect.TypeFor[bool](): // NoRateLimit
			text, value = "off", true
		case reflect.TypeFor[time.Duration]():
			text = "7ns"
		}
		reflect.ValueOf(&expected).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(value).Convert(field.Type))
		for _, args := range [][]string{{"serve", "-" + flag.String(), text}, {"serve", "-" + flag.String() + "=" + text}} {
			if _, cfg := parseSettings(t, invocation{}.process(args...)); cfg.Limits != expected {
				t.Errorf("%v gives %+v", args, cfg.Limits)
			}
		}
	}
}

func TestTheFileIsReadHoweverItWasSaved(t *testing.T) {
	const text = `---
Name: Café # a comment
cache_size: 64 MiB
rate-limit: Off
private-kinds: [1059, 4]
admin-token: 0123e5
trusted-proxy:
  - 10.1.2.3/8
  - ::1
join:
finder:
  interval: 1.5
  events:
    batch-size: 7
`
	expectedFinder := finder.DefaultConfig()
	expectedFinder.Interval, expectedFinder.Events.BatchSize = finder.Duration(1500*time.Millisecond), 7
	expectedProxies := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("::1/128")}
	for how, saved := range encodeVariants(text) {
		cli, cfg := parseSettings(t, invocation{}.process("serve", "--config", newFile(t, "perch.yaml", saved)))
		if cfg.Identity.Name != "Café" || cfg.CacheSize != 64<<20 || !cfg.Limits.NoRateLimit || cfg.PrivateKinds.String() != "4,1059" ||
			cli.Serve.Admin.AdminToken != "0123e5" || !slices.Equal(cli.Serve.TrustedProxy, expectedProxies) || !reflect.DeepEqual(cli.file.finder, expectedFinder) {
			t.Errorf("%s: read as %+v", how, cli)
		}
	}
}

func TestAMistakeInTheFileIsNamedWithItsLine(t *testing.T) {
	for text, expected := range map[string]string{
		"name: x\ncache-sise: 1GB":                      `perch.yaml:2: unknown key "cache-sise"; did you mean "cache-size"?`,
		"archives: [ws://127.0.0.1:1]":                  `did you mean "archive"?`,
		"\n\nmax-age: 15":                               `perch.yaml:3: "15" is not a duration`,
		"max-age: 1m\nmax_age: 2m":                      "perch.yaml:2: max-age is given again, after line 1",
		"members:":                                      "perch.yaml:1: members has no value",
		"listen: [a, b]":                                "listen takes one value",
		"listen:\n  port: 1":                            "listen takes a value, not keys",
		"archive:\n  - url: ws://127.0.0.1:1":           "the one on line 2",
		"name: a\n---\nname: b":                         "perch.yaml:3: a second YAML document",
		"just words":                                    `"key: value"`,
		"config: other.yaml":                            "cannot name another",
		"finder:\n\tinterval: 1":                        "this file has tabs",
		"finder:\n  events:\n    batch_sise: 1":         `perch.yaml:3: unknown key "batch_sise"; did you mean "batch_size"?`,
		"finder:\n  api:\n    sources:\n      - ulr: x": `perch.yaml:4: unknown key "ulr"; did you mean "url"?`,
		"finder:\n  interval: -1":                       "finder.interval is -1s",
	} {
		perch("check", "--config", newFile(t, "perch.yaml", text)).expect(t, exitUsage, expected)
	}
	perch("check", "--config", newDataDir(t)).expect(t, exitUsage, "--config", "no such file")
}

func TestAWrongSettingIsNamedWithItsValue(t *testing.T) {
	for flag, value := range map[string]string{
		"cache-size": "1,5GB", "max-message": "0", "max-limit": "-1", "max-age": "0s", "drain-delay": "soon", "rate-limit": "maybe",
		"requests-per-second": "NaN", "listen": "7447", "trusted-proxy": "10.0.0.0/33", "archive": "relay.example.com",
		"proxy-http": "ws://127.0.0.1", "admin-host": "http://ops", "log-level": "loud", "log-format": "xml", "private-kinds": "70000", "client-ip-header": "X Real",
	} {
		perch("check", "--"+flag+"="+value).expect(t, exitUsage, "--"+flag, `"`+value+`"`)
		invocation{env: map[string]string{toVariableName(flag): value}}.run("check").expect(t, exitUsage, toVariableName(flag), `"`+value+`"`)
	}
	perch("check", "--archive", "").expect(t, exitUsage, "--archive", "empty")
	invocation{env: map[string]string{"PERCH_MEMBERS": ""}}.run("check").expect(t, exitUsage, "PERCH_MEMBERS", "empty")
}

func TestSettingsThatCannotGoTogetherAreRefused(t *testing.T) {
	for args, expected := range map[string]string{
		"--data none":                                     "data: none needs an --archive",
		"--join ws://127.0.0.1:1":                         "not its URL",
		"--cache-size 512":                                "give a unit",
		"--join 127.0.0.1:1":                              "cluster-key: a cluster needs one",
		"--gossip-listen 127.0.0.1:0":                     "cluster-key: a cluster needs one",
		"--archive-auth-url ws://127.0.0.1:1":             "1 given for 0 archives",
		"--listen 127.0.0.1:1 --archive ws://127.0.0.1:1": "own public-url",
		"--join 127.0.0.1:1 --cluster-key " + testKey:     "gossip-listen:",
	} {
		perch(strings.Fields("check "+args)...).expect(t, exitFailure, expected)
	}
}

func encodeBech32(t *testing.T, prefix string, key [32]byte) string {
	t.Helper()
	text, err := bech32.EncodeFromBase256(prefix, key[:])
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestNoErrorQuotesASecret(t *testing.T) {
	nsec := encodeBech32(t, "nsec", fixture.Scalar(1))
	secret := nsec[10:30]
	for i, r := range []result{
		perch("check", "--cluster-key", nsec),
		perch("check", "--admin-token", "--"+nsec),
		invocation{env: map[string]string{"PERCH_CLUSTER_KEY": nsec}}.run("check"),
		perch("check", "--config", newFile(t, "a.yaml", "cluster-key: "+nsec)),
		perch("check", "--config", newFile(t, "b.yaml", "cluster-key:"+nsec)),
		perch("check", "--config", newFile(t, "c.yaml", "cluster-key="+nsec+": x")),
		perch("check", "--archive", "https://me:"+nsec+"@127.0.0.1:1"),
		perch("check", "--archive-key", nsec),
		perch("check", "--archive-key", newFile(t, "key", nsec[:50])),
		perch("check", "--members", newFile(t, "members", nsec)),
		perch("check", "--admin-token", nsec+" é"),
		perch("check", "--pubkey", nsec),
	} {
		if r.status == 0 || strings.Contains(r.stdout+r.stderr, secret) {
			t.Errorf("case %d: status %d: %s", i, r.status, r.stderr)
		}
	}
}

func TestKeyFilesAreReadHoweverTheyWereSaved(t *testing.T) {
	expected := []nostr.PubKey{fixture.Key(1).PubKey(), fixture.Key(2).PubKey()}
	for how, saved := range encodeVariants("# members\n  " + strings.ToUpper(expected[0].String()) + "\t# Ann\n" + encodeBech32(t, "npub", expected[1]) + "\n") {
		if got, err := readMembers(path(newFile(t, "members", saved))); err != nil || !slices.Equal(got, expected) {
			t.Errorf("%s: members are %v: %v", how, got, err)
		}
	}
	scalar := fixture.Scalar(1)
	for _, text := range []string{encodeBech32(t, "nsec", scalar), hex.EncodeToString(scalar[:])} {
		for how, saved := range encodeVariants("# the edge's key\n" + text + "\n") {
			if key, err := readArchiveKey(path(newFile(t, "key", saved))); err != nil || key.PubKey() != expected[0] {
				t.Errorf("%s: the key is %v: %v", how, key, err)
			}
		}
	}
	perch("check", "--members", newFile(t, "members", "# nobody yet\n")).expect(t, 0, "for 0 members")
	perch("check", "--members", newFile(t, "members", "\r\n\r\nAnn\r\n")).expect(t, exitFailure, "members:3: expected 64 hex digits")
	perch("check", "--archive-key", newFile(t, "key", "\n")).expect(t, exitFailure, "holds no key")
	perch("check", "--archive-key", newFile(t, "key", testKey+"\n"+testKey)).expect(t, exitFailure, "key:2:", "more than its one key")
}

func TestASmallHeapGetsAHigherGCPercent(t *testing.T) {
	for live, expected := range map[uint64]int{0: 400, 1 << 20: 400, 16 << 20: 100, 40 << 20: 40, 8 << 30: 25} {
		if got := computeGCPercent(live); got != expected {
			t.Errorf("with %d bytes live, the percent is %d, expected %d", live, got, expected)
		}
	}
}

func TestPrivateKindsAreLeftToTheNodeUnlessSet(t *testing.T) {
	if _, cfg := parseSettings(t, invocation{}.process("serve")); cfg.PrivateKinds != nil {
		t.Errorf("unset, they are %v", cfg.PrivateKinds)
	}
}

func TestFeesAreTakenAsAJSONObject(t *testing.T) {
	const schedule = `{"admission":[{"amount":21,"unit":"sats"}]}`
	if _, cfg := parseSettings(t, invocation{}.process("serve", "--fees", schedule)); string(cfg.Identity.Fees) != schedule {
		t.Errorf("fees: %s", cfg.Identity.Fees)
	}
	const spaced = `{"admission": [], "publication": []}`
	if _, cfg := parseSettings(t, invocation{env: map[string]string{"PERCH_FEES": spaced}}.process("serve")); string(cfg.Identity.Fees) != spaced {
		t.Errorf("PERCH_FEES: %s", cfg.Identity.Fees)
	}
	perch("check", "--fees", "21").expect(t, exitUsage, "--fees", "not a JSON object")
}

func TestEveryIdentitySettingSetsItsNIP11Field(t *testing.T) {
	key := fixture.Key(1).PubKey().String()
	for name, flag := range indexSettings(parseModel(t, 1<<30)) {
		if flag.Group == nil || !strings.HasPrefix(flag.Group.Title, "NIP-11") || name == "fees" {
			continue
		}
		_, cfg := parseSettings(t, invocation{}.process("serve", "--"+name, key))
		expectText(t, string(fixture.Must(json.Marshal(cfg.Identity))), `{"`+strings.ReplaceAll(name, "-", "_")+`":"`+key+`"}`)
	}
}
