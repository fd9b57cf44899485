package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestEveryLayoutOfEventsImportsAlike(t *testing.T) {
	events := notes(3)
	each := func(format string) (text string) {
		for _, e := range events {
			text += fmt.Sprintf(format, e.JSON)
		}
		return text
	}
	indent := func(text string) string {
		var out bytes.Buffer
		if err := json.Indent(&out, []byte(text), "", "  "); err != nil {
			t.Fatal(err)
		}
		return out.String() + "\n"
	}
	array := "[" + strings.TrimSuffix(each("%s,"), ",") + "]"
	for layout, text := range map[string]string{
		"lines":             each("%s\n"),
		"joined files":      each(byteOrderMark + "%s\n"),
		"array":             array + "\n",
		"indented array":    indent(array),
		"an array a line":   "[]\n" + each("[%s]\n"),
		"indented events":   indent(events[0].JSON) + indent(events[1].JSON) + indent(events[2].JSON),
		"client's messages": each(`["EVENT",%s]` + "\n"),
		"relay's messages":  each(`["EVENT","sub",%s]`+"\n") + `["EOSE","sub"]` + "\n",
		"array of messages": indent("[" + each(`["EVENT","sub",%s],`) + `["EOSE","sub"]]`),
	} {
		for how, saved := range encodeVariants(text) {
			t.Run(layout+", "+how, func(t *testing.T) {
				if got := splitEvents(t, saved); !slices.Equal(fixture.IDs(got), fixture.IDs(events)) {
					t.Errorf("read %v", got)
				}
			})
		}
		dataDir := newDataDir(t)
		perch("import", newFile(t, "events", encodeVariants(text)["UTF-16LE"]), "--data", dataDir).expect(t, 0, "stored 3 events")
		expectExport(t, events, dataDir)
	}
}

func splitEvents(t *testing.T, text string) (events []*nostr.Event) {
	t.Helper()
	records := newRecordReader(strings.NewReader(text), 1<<20)
	for r, err := records.next(); err == nil; r, err = records.next() {
		if r.err != nil {
			t.Fatalf("line %d: %v", r.line, r.err)
		}
		if e, err := parseRecord(r.text); err != nil {
			t.Fatalf("line %d: %v", r.line, err)
		} else if e != nil {
			events = append(events, e)
		}
	}
	return events
}

func TestABadLineIsReportedByNumberAndTheRestIsLoaded(t *testing.T) {
	events := notes(5)
	const sigLength = 128 + len(`"}`)
	wronglySigned := events[3].JSON[:len(events[3].JSON)-sigLength] + events[4].JSON[len(events[4].JSON)-sigLength:]
	file := newFile(t, "dump.jsonl", strings.Join([]string{
		"connecting...",
		events[0].JSON,
		"",
		events[3].JSON[:100],
		"{",
		wronglySigned,
		strings.Replace(events[3].JSON, "é", "e", 1),
		events[1].JSON,
		strings.Repeat("x", 200_000),
		`["REQ","sub",{}]`,
		"[" + events[2].JSON + ",",
		"42,",
	}, "\r\n"))
	dataDir := newDataDir(t)
	perch("import", file, "--data", dataDir, "--max-message", "100kB").expect(t, exitFailure,
		"dump.jsonl:1: ", "dump.jsonl:4: ", "dump.jsonl:5: ", "dump.jsonl:6: sig:", "dump.jsonl:7: id:",
		"dump.jsonl:9: 200000 bytes is over max-message", "dump.jsonl:10: expected an event", "dump.jsonl:12: the file ends before its array",
		"stored 3 events and skipped 9", "9 lines were bad")
	expectExport(t, events[:3], dataDir)
}

func TestTheSummarySaysWhyEventsWereSkipped(t *testing.T) {
	author, note := fixture.Key(1), notes(2)[1]
	profile, deletion := fixture.Event(author, 0, 20, "{}"), fixture.Event(author, 5, 1_800_000, "", []string{"e", note.ID.String()})
	dataDir := importEvents(t, profile, deletion)
	invocation{stdin: jsonLines(profile, note, fixture.Event(author, 0, 10, "{}"), fixture.Event(author, 20001, 10, ""),
		fixture.Event(author, 1, 10, "", []string{"expiration", "11"}))}.run("import", "-", "--data", dataDir).
		expect(t, 0, "stored 0 events and skipped 5", "1 duplicate", "1 superseded", "1 deleted", "1 expired", "1 ephemeral")
}

func TestAnIncompleteImportFails(t *testing.T) {
	dataDir, file := newDataDir(t), newFile(t, "events", jsonLines(notes(100)...))
	perch("import", file, file+".missing", "--data", dataDir).expect(t, exitFailure, "events.missing")
	perch("import", t.TempDir(), "--data", dataDir).expect(t, exitFailure, "is a directory")
	perch("import", file, "--data", "none").expect(t, exitFailure, "needs a directory")
	expectAbsent(t, dataDir)
	perch("import", file, "--data", dataDir, "--cache-size", "20kB").expect(t, exitFailure, "did not fit", "--cache-size")

	var zipped bytes.Buffer
	_ = gzip.NewWriter(&zipped).Close()
	perch("import", newFile(t, "events.gz", zipped.String()), file, "--data", dataDir).expect(t, exitFailure, "events.gz: the file is compressed")
	expectExport(t, notes(100), dataDir)
}

func TestAStreamIsStoredAsItArrives(t *testing.T) {
	dataDir, events := importEvents(t), notes(1)
	reader, writer := io.Pipe()
	p := invocation{}.process("import", "-", "--data", dataDir)
	p.stdin, p.stdout, p.stderr = reader, io.Discard, io.Discard
	status := make(chan int)
	go func() { status <- run(p) }()
	_, _ = io.WriteString(writer, jsonLines(events...))
	fixture.WaitUntil(t, "the event is stored", func() bool { return perch("export", "--data", dataDir).stdout == jsonLines(events...) })
	if _ = writer.Close(); <-status != 0 {
		t.Error("the import failed")
	}
}

func TestExportWritesEveryMatchOnceOldestFirst(t *testing.T) {
	events := append(notes(batchRecords+10), fixture.Event(fixture.Key(9), 4, 1_750_000_000, "private"))
	shuffled := slices.Concat(events[500:], events[:500])
	dataDir := newDataDir(t)
	perch("import", newFile(t, "events", jsonLines(shuffled...)), "--data", dataDir).expect(t, 0)
	expectExport(t, events, dataDir)
	expectExport(t, events[:len(events)-1], dataDir, `{"kinds":[1]}`)
	expectExport(t, events[len(events)-3:], dataDir, `[{"limit":3},{"kinds":[4]}]`)
	perch("export", "--data", dataDir, `{"kind":[1]}`).expect(t, exitFailure, `cannot apply: "kind"`)
	perch("export", "--data", dataDir, "kinds=1").expect(t, exitFailure, "the filter")
}

func TestCommandsThatReadADataDirectoryDoNotCreateOne(t *testing.T) {
	for _, command := range [][]string{{"export"}, {"finder", "--once"}} {
		dataDir := newDataDir(t)
		perch(append(command, "--data", dataDir)...).expect(t, exitFailure, dataDir, "no such file")
		expectAbsent(t, dataDir)
		perch(append(command, "--data", t.TempDir())...).expect(t, exitFailure, "is empty")
	}
}

func TestRealEventsSurviveExportAndImport(t *testing.T) {
	first, second := newDataDir(t), newDataDir(t)
	perch(append([]string{"import", "--data", first}, fixture.RealFiles(t)...)...).expect(t, 0)
	dump := perch("export", "--data", first).expect(t, 0).stdout
	invocation{stdin: dump}.run("import", "-", "--data", second).expect(t, 0, "skipped 0")
	if again := perch("export", "--data", second).stdout; again != dump || strings.Count(dump, "\n") < 1000 {
		t.Errorf("exported %d lines, and then %d", strings.Count(dump, "\n"), strings.Count(again, "\n"))
	}
}

func FuzzRecordReader(f *testing.F) {
	for _, seed := range []string{"{}\n", `[{"a":"\"]"},1,]`, "[[\n\"EVENT\",{}]]", "{\r\n\"a\":[}", "\xff\xfe[\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		const maxBytes = 16
		records := newRecordReader(strings.NewReader(text), maxBytes)
		for n, line := 0, 1; ; n++ {
			r, err := records.next()
			if err != nil {
				return
			}
			if n > 2*len(text) || r.line < line || len(r.text) > maxBytes || (len(r.text) == 0) != (r.err != nil) {
				t.Fatalf("record %d is %+v", n, r)
			}
			line = r.line
		}
	})
}
