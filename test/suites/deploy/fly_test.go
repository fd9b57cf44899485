package deploy

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/BurntSushi/toml"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// flyConfig has the keys of Fly's configuration reference that perch uses.
type flyConfig struct {
	App           string
	PrimaryRegion string `toml:"primary_region"`
	KillSignal    string `toml:"kill_signal"`
	KillTimeout   int    `toml:"kill_timeout"`
	Build         struct{ Dockerfile string }
	Deploy        struct {
		Strategy       string
		MaxUnavailable int `toml:"max_unavailable"`
	}
	Env     map[string]string
	Service struct {
		Port        int    `toml:"internal_port"`
		ForceHTTPS  bool   `toml:"force_https"`
		AutoStop    string `toml:"auto_stop_machines"`
		AutoStart   bool   `toml:"auto_start_machines"`
		Concurrency struct {
			Type string
			Soft int `toml:"soft_limit"`
			Hard int `toml:"hard_limit"`
		}
		Checks []struct {
			Method, Path      string
			Interval, Timeout time.Duration
			Grace             time.Duration `toml:"grace_period"`
		}
	} `toml:"http_service"`
	Metrics struct {
		Port int
		Path string
	}
	VM []struct{ Size, Memory string }
}

func readFlyConfig(t *testing.T) (fly flyConfig) {
	t.Helper()
	meta, err := toml.Decode(readRepositoryFile(t, "deploy/fly/fly.toml"), &fly)
	fixture.Check(t, err)
	if unknown := meta.Undecoded(); len(unknown) > 0 || len(fly.Service.Checks) != 1 {
		t.Fatalf("fly.toml has the unknown keys %v and %d health checks", unknown, len(fly.Service.Checks))
	}
	return fly
}

func TestFlyIsToldWherePerchListensAndHowItStops(t *testing.T) {
	fly := readFlyConfig(t)
	for variable, port := range map[string]int{"PERCH_LISTEN": fly.Service.Port, "PERCH_METRICS_LISTEN": fly.Metrics.Port} {
		if expected := fmt.Sprint("0.0.0.0:", port); fly.Env[variable] != expected {
			t.Errorf("%s is %q, but Fly dials %s", variable, fly.Env[variable], expected)
		}
	}
	drain, err := time.ParseDuration(fly.Env["PERCH_DRAIN_DELAY"])
	fixture.Check(t, err)
	grace := time.Duration(fly.KillTimeout) * time.Second
	if fly.KillSignal != "SIGTERM" || drain <= fly.Service.Checks[0].Interval || drain > grace/2 {
		t.Errorf("after %s, a drain of %s must outlast a check's interval and end well within %s", fly.KillSignal, drain, grace)
	}
	if c := fly.Service.Concurrency; c.Type != "connections" || c.Soft < 1000 || c.Hard < c.Soft {
		t.Errorf("concurrency %+v does not allow thousands of connections", c)
	}
}

// writeMachineScript returns a program that runs the image's entry point with those variables.
func writeMachineScript(t *testing.T, bin, entryPoint string, variables ...map[string]string) string {
	t.Helper()
	all := map[string]string{"PATH": bin + ":" + os.Getenv("PATH")}
	for _, more := range variables {
		maps.Copy(all, more)
	}
	var script strings.Builder
	script.WriteString("#!/bin/sh\n")
	for name, value := range all {
		fmt.Fprintf(&script, "export %s='%s'\n", name, value)
	}
	fmt.Fprintf(&script, "exec '%s' \"$@\"\n", entryPoint)
	path := filepath.Join(t.TempDir(), "machine")
	fixture.Check(t, os.WriteFile(path, []byte(script.String()), 0o700))
	return path
}

func TestAMachineLooksForPeersOnThePrivateNetwork(t *testing.T) {
	// In perch's place is a program that prints its settings, so nothing is bound or resolved.
	bin := createPublicTempDir(t)
	fixture.Check(t, os.WriteFile(filepath.Join(bin, "perch"), []byte("#!/bin/sh\nenv; id -u\n"), 0o755))
	cmd := exec.Command(filepath.Join(root, "deploy/fly/start.sh"))
	cmd.Env = []string{"PATH=" + bin + ":" + os.Getenv("PATH"), "FLY_APP_NAME=roost", "FLY_PRIVATE_IP=fdaa::3"}
	output := runCommand(t, cmd)
	for variable, expected := range map[string]string{
		"PERCH_GOSSIP_LISTEN": "[fdaa::3]:7946",
		"PERCH_ADMIN_LISTEN":  "[fdaa::3]:7448",
		"PERCH_JOIN":          "roost.internal:7946",
		"PERCH_PUBLIC_URL":    "wss://roost.fly.dev",
	} {
		if actual := findSubmatch(t, output, "^"+variable+"=(.*)$"); actual != expected {
			t.Errorf("%s is %q, expected %q", variable, actual, expected)
		}
	}
	if findSubmatch(t, output, `^(\d+)$`) == "0" {
		t.Error("perch would run as root")
	}
}

func TestTheBuiltImage(t *testing.T) {
	fly := readFlyConfig(t)
	dockerfile := readRepositoryFile(t, filepath.Join("deploy/fly", fly.Build.Dockerfile))
	bin := buildImage(t, dockerfile, "v9.8.7")
	t.Setenv("PERCH_TEST_BINARY", filepath.Join(bin, "perch"))

	t.Run("knows its version", func(t *testing.T) {
		findSubmatch(t, harness.RunCommand(t, "", "version"), `(v9\.8\.7)`)
	})
	t.Run("serves with the systemd unit's settings", serveWithSystemdSettings)
	t.Run("accepts long query strings through nginx", queryThroughNginx)
	t.Run("forms a cluster of two Machines", func(t *testing.T) {
		findSubmatch(t, dockerfile, `^CMD \["(serve)"\]$`) // which the harness passes
		formCluster(t, fly, bin, filepath.Join(bin, findSubmatch(t, dockerfile, `^ENTRYPOINT \["/usr/local/bin/(.+)"\]$`)))
	})
}

// formCluster runs one Machine without a volume and one with, moving only their addresses to loopback.
func formCluster(t *testing.T, fly flyConfig, bin, entryPoint string) {
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("Fly's private network is IPv6, which this machine's loopback lacks")
	}
	probe.Close()
	origin := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("X-Real-IP"))
	}))
	defer origin.Close()
	archive, note := harness.StartProcess(t), fixture.Event(fixture.Key(1), 1, time.Now().Unix(), "hello")
	archive.Dial().MustPublish(note)

	start := func(data, join string) *harness.Process {
		t.Setenv("PERCH_TEST_BINARY", writeMachineScript(t, bin, entryPoint, fly.Env, map[string]string{
			"FLY_APP_NAME": fly.App, "FLY_PRIVATE_IP": "::1",
			"PERCH_ARCHIVE": archive.URL, "PERCH_CLUSTER_KEY": strings.Repeat("5a", 32), "PERCH_DATA": data,
			"PERCH_GOSSIP_LISTEN": "[::1]:0", "PERCH_JOIN": join, "PERCH_METRICS_LISTEN": "127.0.0.1:0",
			"PERCH_TRUSTED_PROXY": fly.Env["PERCH_TRUSTED_PROXY"] + ",127.0.0.1", "PERCH_PROXY_HTTP": origin.URL,
		}))
		return harness.StartProcess(t, "--data", data, "--drain-delay", fly.Env["PERCH_DRAIN_DELAY"])
	}
	first := start(fly.Env["PERCH_DATA"], probe.Addr().String()) // a peer that is not up
	second := start(filepath.Join(createPublicTempDir(t), "perch"), first.GossipAddr)
	fixture.WaitUntil(t, "the Machines are connected", func() bool {
		return first.GetMetric("perch_cluster_peer_connected")+second.GetMetric("perch_cluster_peer_connected") == 2
	})

	findSubmatch(t, first.HTTP.Get("/v1/query?kinds=1").Body, "("+note.ID.String()+")")
	fixture.WaitUntil(t, "the second has what the first fetched", func() bool { return second.GetMetric("perch_store_events") == 1 })

	if client := first.HTTP.Get("/page", "Fly-Client-Ip", "192.0.2.7").Body; client != "192.0.2.7" {
		t.Errorf("the client's address was taken to be %q", client)
	}
	metrics := testclient.NewHTTP(t, "http://"+findSubmatch(t, first.ReadLog(), ` metrics=(\S+)`))
	findSubmatch(t, metrics.Get(fly.Metrics.Path).Body, `^(perch_cluster_members 2)$`)
	if status := metrics.Get("/status").Status; status != http.StatusNotFound {
		t.Errorf("the metrics port answers /status with %d", status)
	}

	checkHealth := func() int { return second.HTTP.Do(fly.Service.Checks[0].Method, fly.Service.Checks[0].Path, "").Status }
	if status := checkHealth(); status != http.StatusOK {
		t.Errorf("the health check got %d", status)
	}
	second.Signal(syscall.SIGTERM)
	fixture.WaitUntil(t, "the health check fails while the Machine drains", func() bool { return checkHealth() != http.StatusOK })
	second.Kill()
}
