package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

func readReference(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func parseModel(t *testing.T, memory int64) *kong.Application {
	t.Helper()
	p := invocation{}.process("serve")
	p.memory = memory
	_, parsed, err := p.parse()
	if err != nil {
		t.Fatal(err)
	}
	return parsed.Model
}

func TestTheReferenceListsEveryCommandAndSettingWithItsDefault(t *testing.T) {
	text := readReference(t)
	large, small := parseModel(t, 1<<40), parseModel(t, 256<<20)
	settings := indexSettings(large)
	for _, command := range large.Children {
		expectText(t, text, "`perch "+command.Name)
		for _, flag := range command.Flags {
			expectText(t, text, "--"+flag.Name)
		}
	}
	scaled := indexSettings(small)
	for _, row := range regexp.MustCompile("(?m)^\\| `--([a-z-]+) [^`]+` \\|([^|]*)\\| (yes|no) \\|").FindAllStringSubmatch(text, -1) {
		name, stated, reloads := row[1], strings.TrimSpace(row[2]), row[3] == "yes"
		flag := settings[name]
		switch {
		case flag == nil:
			t.Errorf("--%s is no setting, or is listed twice", name)
			continue
		case flag.Default != scaled[name].Default:
			expectText(t, text, "| `--"+name+"` |", "| `"+scaled[name].Default+"` |")
		case flag.HasDefault && stated != "`"+flag.Default+"`":
			t.Errorf("--%s defaults to %s, not %s", name, flag.Default, stated)
		}
		if flag.Tag.Has("restart") == reloads {
			t.Errorf("the reference is wrong about whether --%s reloads", name)
		}
		delete(settings, name)
	}
	for name := range settings {
		t.Errorf("--%s has no row", name)
	}
}

func TestTheReferencesExampleFileIsValid(t *testing.T) {
	_, example, _ := strings.Cut(readReference(t), "```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	if _, cfg := parseSettings(t, invocation{}.process("serve", "--config", newFile(t, "perch.yaml", example))); len(cfg.Archives) == 0 {
		t.Error("the example has no archive")
	}
}
