package e2e

import (
	"context"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
)

// clientLibraries lists go-nostr and the files in clients/adapters.
var clientLibraries = []string{"go-nostr", "nostr-tools", "ndk", "ndk-sign-in", "nostrify", "applesauce", "welshman", "rust-nostr"}

// getKeyIndexes returns the fixture.Key indexes of clientLibraries[libraryIndex].
// Each library has its own keys, so that all can share the same nodes.
func getKeyIndexes(libraryIndex int) (sender, recipient int) {
	return 100 + 2*libraryIndex, 101 + 2*libraryIndex
}

// deployment is the node that clients dial and the node that stores their events.
type deployment struct{ endpoint, archive *harness.Process }

// startDeployments returns the deployments by name, and the archive without AUTH that one of them uses.
func startDeployments(t *testing.T) (map[string]deployment, *mockrelay.Relay) {
	memberKeys := []*nostr.SecretKey{fixture.Key(archiveKey)}
	for i := range clientLibraries {
		sender, recipient := getKeyIndexes(i)
		memberKeys = append(memberKeys, fixture.Key(sender), fixture.Key(recipient))
	}
	memberFlags := []string{"--members", writeTempFile(t, formatMemberList(memberKeys...))}
	openArchive := mockrelay.Start(t, mockrelay.Options{})

	standalone := harness.StartProcess(t)
	deployments := map[string]deployment{"standalone": {standalone, standalone}}
	for name, flags := range map[string]struct{ archive, edge []string }{
		"one archive":          {},
		"two archives":         {edge: []string{"--archive", openArchive.URL()}},
		"members only":         {archive: memberFlags},
		"members only, cached": {archive: memberFlags, edge: []string{"--archive-key", writeTempFile(t, formatSecretKey(archiveKey))}},
	} {
		archive, edge := startArchiveAndEdge(t, flags.archive, flags.edge...)
		deployments[name] = deployment{edge, archive}
	}
	return deployments, openArchive
}

// getScenarioCommand returns the program and leading arguments that run the scenario with library.
func getScenarioCommand(t *testing.T, library string) (program string, args []string) {
	if library == "go-nostr" {
		return string(buildGoNostr(t)), []string{"scenario"}
	}
	_, err := os.Stat(filepath.Join("clients", "node_modules"))
	if err == nil {
		program, err = exec.LookPath("node")
	}
	if err != nil {
		const message = "this test requires Node.js 26 and `make clients`: %v"
		if os.Getenv("CI") != "" {
			t.Fatalf(message, err)
		}
		t.Skipf(message, err)
	}
	return program, []string{filepath.Join("clients", "scenario.js"), library}
}

func TestClientLibrariesPublishQuerySubscribeAndReadDMs(t *testing.T) {
	t.Parallel()
	deployments, openArchive := startDeployments(t)
	names := slices.Sorted(maps.Keys(deployments))
	for i, library := range clientLibraries {
		t.Run(library, func(t *testing.T) {
			t.Parallel()
			sender, recipient := getKeyIndexes(i)
			program, args := getScenarioCommand(t, library)
			args = append(args, formatSecretKey(sender), formatSecretKey(recipient))
			for _, name := range names {
				args = append(args, deployments[name].endpoint.URL)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 6*fixture.Timeout)
			defer cancel()
			output, err := newClientCommand(ctx, program, args...).CombinedOutput()
			if err != nil {
				t.Errorf("%v\n%s", err, output)
			}

			inbox := fixture.Filter(`{"#p":["%s"]}`, fixture.Key(recipient).PubKey())
			for _, name := range names {
				d := deployments[name]
				if !strings.Contains(string(output), "passed "+d.endpoint.URL+"\n") {
					t.Errorf("%s: the scenario did not pass at %s", name, d.endpoint.URL)
					continue
				}
				stored := d.archive.Dial().Login(fixture.Key(recipient)).Query(newAuthorFilter(fixture.Key(sender)), inbox)
				if len(stored.Events) != 4 {
					t.Errorf("%s: expected two notes and two gift wraps at the archive, got:\n%s", name, fixture.Lines(stored.Events))
				}
			}
			expectEvents(t, "gift wraps at the archive without AUTH", openArchive.Matching(inbox))
		})
	}
}
