package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

const root = "../../.."

func readRepositoryFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, path))
	fixture.Check(t, err)
	return string(text)
}

// findSubmatch returns the pattern's first group, in which ^ and $ are the ends of a line.
func findSubmatch(t *testing.T, text, pattern string) string {
	t.Helper()
	found := regexp.MustCompile("(?m)" + pattern).FindStringSubmatch(text)
	if found == nil {
		t.Fatalf("nothing matches %s in:\n%s", pattern, text)
	}
	return found[1]
}

// runCommand runs a command that must succeed.
func runCommand(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, output)
	}
	return string(output)
}

// createPublicTempDir returns a temporary directory that a process can reach after giving up root.
func createPublicTempDir(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	fixture.Check(t, os.Chmod(dir, 0o755))
	fixture.Check(t, os.Chmod(filepath.Dir(dir), 0o755))
	return dir
}

// copyBuildContext copies what .dockerignore lets through: it excludes all, then names exceptions.
func copyBuildContext(t *testing.T) string {
	t.Helper()
	dir, rules := t.TempDir(), readRepositoryFile(t, ".dockerignore")
	for line := range strings.Lines(findSubmatch(t, rules, `^\*\n((?:!.+\n)+)\z`)) {
		path := strings.TrimSpace(line[1:])
		info, err := os.Stat(filepath.Join(root, path))
		fixture.Check(t, err)
		if info.IsDir() {
			fixture.Check(t, os.CopyFS(filepath.Join(dir, path), os.DirFS(filepath.Join(root, path))))
		} else {
			fixture.Check(t, os.WriteFile(filepath.Join(dir, path), []byte(readRepositoryFile(t, path)), 0o600))
		}
	}
	return dir
}

// buildImage follows the Dockerfile, and returns the equivalent of the image's /usr/local/bin.
//
// The Dockerfile's flags (CGO_ENABLED=0, -trimpath) recompile every package, the
// standard library included, so only PERCH_SOAK runs its command unchanged.
// Otherwise a dry run checks that the build context has every source and embedded
// file, and the command's -ldflags relink the packages compiled for this test.
func buildImage(t *testing.T, dockerfile, version string) (bin string) {
	t.Helper()
	src, bin := copyBuildContext(t), createPublicTempDir(t)
	runShell := func(directory, command string) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", command)
		cmd.Dir, cmd.Env = directory, append(os.Environ(), findSubmatch(t, dockerfile, `^ARG (\w+)`)+"="+version)
		runCommand(t, cmd)
	}
	command := findSubmatch(t, dockerfile, `^RUN (.+)$`)
	if os.Getenv("PERCH_SOAK") != "" {
		runShell(src, command)
	} else {
		runShell(src, "export GOFLAGS=-n; "+command)
		runShell(root, fmt.Sprintf("go build %s %s -o %q %s", strings.Join(harness.GetBuildFlags(), " "),
			findSubmatch(t, command, `(-ldflags "[^"]+")`), filepath.Join(src, findSubmatch(t, command, ` -o (\S+)`)), findSubmatch(t, command, `(\S+)$`)))
	}
	for path := range strings.FieldsSeq(findSubmatch(t, dockerfile, `^COPY --from=build (.+) /usr/local/bin/$`)) {
		built := strings.Replace(path, findSubmatch(t, dockerfile, `^WORKDIR (.+)$`), src, 1)
		fixture.Check(t, os.Rename(built, filepath.Join(bin, filepath.Base(path))))
	}
	return bin
}

// With a different version, the suites would test code that is not released, and compile it twice.
func TestSuitesUseTheProductsDependencyVersions(t *testing.T) {
	suites := readRepositoryFile(t, "test/suites/go.mod")
	for _, requirement := range regexp.MustCompile(`(?m)^(\t\S+ )(v\S+)`).FindAllStringSubmatch(readRepositoryFile(t, "go.mod"), -1) {
		if module := requirement[1]; strings.Contains(suites, module) && !strings.Contains(suites, requirement[0]) {
			t.Errorf("test/suites/go.mod does not require%sat the product's version %s", module, requirement[2])
		}
	}
}

func TestTheImageHasTheGoThatTheModuleNeeds(t *testing.T) {
	image := findSubmatch(t, readRepositoryFile(t, "deploy/fly/Dockerfile"), `^FROM golang:(\d+\.\d+)`)
	if module := findSubmatch(t, readRepositoryFile(t, "go.mod"), `^go (\d+\.\d+)`); image != module {
		t.Errorf("the image has Go %s and go.mod asks for %s", image, module)
	}
}
