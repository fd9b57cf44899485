package deploy

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

// serveWithSystemdSettings starts an edge from the example perch.yaml, with an archive of its own.
func serveWithSystemdSettings(t *testing.T) {
	config := findSubmatch(t, readRepositoryFile(t, "deploy/systemd/perch.service"), `^ExecStart=\S+/perch serve --config /etc/perch/(\S+)$`)
	config = filepath.Join("deploy/systemd", config)
	public := findSubmatch(t, readRepositoryFile(t, config), `^public-url: (\S+)$`)
	archive := harness.StartProcess(t, "--public-url", public)
	edge := harness.StartProcess(t, "--config", filepath.Join(root, config), "--archive", archive.URL, "--proxy-http", archive.HTTP.URL)

	client, key := edge.Dial(), fixture.Key(1)
	client.AuthURL = public
	protected := fixture.Event(key, 1, time.Now().Unix(), "hello", []string{"-"})
	client.Login(key).MustPublish(protected)
	edge.Reload()
	if actual := client.Query(fixture.Filter(`{"kinds":[1]}`)).Events; len(actual) != 1 || actual[0].ID != protected.ID {
		t.Errorf("after a reload the edge served %v", fixture.IDs(actual))
	}
	edge.Stop()
}

func TestTheProxiesLeadToTheExampleNodeUnderItsName(t *testing.T) {
	config := readRepositoryFile(t, "deploy/systemd/perch.yaml")
	expected := findSubmatch(t, config, `^public-url: wss://(\S+)$`) + " " + findSubmatch(t, config, `^listen: (\S+)$`)
	caddy, nginx := readRepositoryFile(t, "deploy/caddy/Caddyfile"), readRepositoryFile(t, "deploy/nginx/perch.conf")
	for proxy, actual := range map[string]string{
		"Caddy": findSubmatch(t, caddy, `^(\S+) \{$`) + " " + findSubmatch(t, caddy, `reverse_proxy (\S+)$`),
		"nginx": findSubmatch(t, nginx, `server_name (\S+);`) + " " + findSubmatch(t, nginx, `\bserver (\S+);`),
	} {
		if actual != expected {
			t.Errorf("%s has %s, expected %s", proxy, actual, expected)
		}
	}
}

func TestDistRefusesAVersionThatCannotNameAFile(t *testing.T) {
	for _, version := range []string{"", "../v1", "v1 beta"} {
		output, err := exec.Command(filepath.Join(root, "deploy/dist.sh"), version).CombinedOutput()
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 2 || !strings.Contains(string(output), "VERSION") {
			t.Errorf("%q: %v: %s", version, err, output)
		}
	}
}
