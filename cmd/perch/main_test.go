package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

// asCommand makes the test binary act as perch, for tests that send it signals.
const asCommand = "TEST_BINARY_IS_PERCH"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	if err := os.Setenv(harness.BinaryVariable, fixture.Must(os.Executable())); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// invocation is a run of perch inside the test's process.
type invocation struct {
	env   map[string]string
	stdin string
}

type result struct {
	status         int
	stdout, stderr string
}

func (in invocation) process(args ...string) *process {
	return &process{
		args: args, stdin: strings.NewReader(in.stdin), memory: 16 << 30,
		lookupEnv: func(name string) (string, bool) { value, set := in.env[name]; return value, set },
	}
}

func (in invocation) run(args ...string) result {
	var stdout, stderr bytes.Buffer
	p := in.process(args...)
	p.stdout, p.stderr = &stdout, &stderr
	return result{run(p), stdout.String(), stderr.String()}
}

func perch(args ...string) result { return invocation{}.run(args...) }

// expect checks the exit status, and that the output has each of the texts.
func (r result) expect(t *testing.T, status int, texts ...string) result {
	t.Helper()
	if r.status != status {
		t.Fatalf("exit status %d, expected %d:\n%s", r.status, status, r.stderr)
	}
	expectText(t, r.stdout+r.stderr, texts...)
	return r
}

func expectText(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("no %q in:\n%s", text, got)
		}
	}
}

func expectAbsent(t *testing.T, name string) {
	t.Helper()
	if _, err := os.Stat(name); err == nil {
		t.Errorf("%s was made", name)
	}
}

func newDataDir(t *testing.T) string { return filepath.Join(t.TempDir(), "data") }

func newFile(t *testing.T, name, text string) string {
	t.Helper()
	name = filepath.Join(t.TempDir(), name)
	rewrite(t, name, text)
	return name
}

func rewrite(t *testing.T, name, text string) {
	t.Helper()
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// encodeVariants returns a text as different systems and editors save it.
func encodeVariants(text string) map[string]string {
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(text)
	return map[string]string{
		"plain": text, "CRLF": crlf, "CR": strings.ReplaceAll(text, "\n", "\r"), "mark": byteOrderMark + text,
		"UTF-16LE": little, "UTF-16BE": big, "no last line end": strings.TrimSuffix(text, "\n"),
		"blank lines": "\n" + strings.ReplaceAll(text, "\n", " \n\n"),
	}
}

// notes returns events, oldest first, whose text would confuse a careless splitter.
func notes(n int) (events []*nostr.Event) {
	for i := range n {
		events = append(events, fixture.Event(fixture.Key(i%3), 1, 1_700_000_000+int64(i), "é 🐦 \"}],\r\n\\"))
	}
	return events
}

func jsonLines(events ...*nostr.Event) string {
	var lines strings.Builder
	for _, e := range events {
		lines.WriteString(e.JSON + "\n")
	}
	return lines.String()
}

func importEvents(t *testing.T, events ...*nostr.Event) (dataDir string) {
	t.Helper()
	dataDir = newDataDir(t)
	invocation{stdin: jsonLines(events...)}.run("import", "-", "--data", dataDir).expect(t, 0)
	return dataDir
}

func expectExport(t *testing.T, expected []*nostr.Event, dataDir string, filter ...string) {
	t.Helper()
	if got := perch(append([]string{"export", "--data", dataDir}, filter...)...).expect(t, 0).stdout; got != jsonLines(expected...) {
		t.Errorf("exported %d lines, which are not the %d events expected:\n%.2000s", strings.Count(got, "\n"), len(expected), got)
	}
}

func TestHelpAndVersion(t *testing.T) {
	perch().expect(t, 0, "serve", "import", "export", "finder", "check")
	perch("serve", "--help").expect(t, 0, "--max-age=DURATION", "15m")
	perch("import", "--help").expect(t, 0, "--data=DIR")
	perch("version").expect(t, 0, "perch "+buildVersion())
	perch("sevre").expect(t, exitUsage, `did you mean "serve"`)
}
