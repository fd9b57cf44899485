package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/perch/perch/cache"
)

// importSummary counts the outcomes of an import's records.
type importSummary struct {
	outcomes                        [cache.Full + 1]int
	bad, otherMessages, unreadFiles int
}

func (t *importSummary) print(w io.Writer, elapsed time.Duration) {
	reasons := []struct {
		count int
		why   string
	}{
		{t.outcomes[cache.Duplicate], "duplicate: already stored"},
		{t.outcomes[cache.Superseded], "superseded: a later version is stored"},
		{t.outcomes[cache.Deleted], "deleted: by the author's request"},
		{t.outcomes[cache.Expired], "expired"},
		{t.outcomes[cache.Ephemeral], "ephemeral: such kinds are never stored"},
		{t.outcomes[cache.Full], "full: past --cache-size"},
		{t.otherMessages, "other: a relay's message with no event"},
		{t.bad, "bad: listed above"},
	}
	skipped := 0
	for _, reason := range reasons {
		skipped += reason.count
	}
	fmt.Fprintf(w, "stored %s and skipped %d in %s\n", english.Plural(t.outcomes[cache.Stored], "event", ""), skipped, elapsed.Round(time.Millisecond))
	for _, reason := range reasons {
		if reason.count > 0 {
			fmt.Fprintf(w, "  %d %s\n", reason.count, reason.why)
		}
	}
}

// getError returns why the import is incomplete, or nil.
func (t *importSummary) getError() (err error) {
	if t.bad > 0 {
		err = errors.New(english.Plural(t.bad, "line was bad", "lines were bad"))
	}
	if t.unreadFiles > 0 {
		err = errors.Join(err, fmt.Errorf("%s could not be read to the end", english.Plural(t.unreadFiles, "file", "")))
	}
	if n := t.outcomes[cache.Full]; n > 0 {
		err = errors.Join(err, fmt.Errorf("%s did not fit; import again, and serve, with a larger --cache-size", english.Plural(n, "event", "")))
	}
	return err
}
