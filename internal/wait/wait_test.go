package wait_test

import (
	"context"
	"io"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/perch/perch/internal/wait"
)

func TestForEndsAtItsDurationOrWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		start := time.Now()
		if !wait.For(ctx, time.Second) || time.Since(start) != time.Second {
			t.Errorf("the first call failed, or returned after %v", time.Since(start))
		}
		if wait.For(ctx, time.Hour) || time.Since(start) != 3*time.Second {
			t.Errorf("the second call succeeded, or returned after %v", time.Since(start))
		}
	})
}

func TestPendingSignalsAreCoalesced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		signal := wait.NewSignal()
		signal.Raise()
		signal.Raise()
		if first, second := signal.Await(ctx), signal.Await(ctx); !first || second {
			t.Errorf("Await returned %v and %v, expected true and false", first, second)
		}
	})
}

func TestAtLatestReleasesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, workTime := range []time.Duration{time.Second, time.Hour} {
			start, releases := time.Now(), make(chan time.Duration, 2)
			done := wait.AtLatest(time.Minute, func() { releases <- time.Since(start) })
			time.Sleep(workTime)
			done()
			time.Sleep(time.Hour)
			if elapsed := <-releases; elapsed != min(workTime, time.Minute) || len(releases) > 0 {
				t.Errorf("with %v of work: released after %v, and %d more times", workTime, elapsed, len(releases))
			}
		}
	})
}

func TestIdleReaderTimesOutOnlyWhileReadBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, writer := io.Pipe()
		timer := time.AfterFunc(time.Second, func() { writer.CloseWithError(os.ErrDeadlineExceeded) })
		reader := wait.IdleReader{ReadCloser: source, Timer: timer, Timeout: time.Second}
		go func() { _, _ = io.WriteString(writer, "ab") }()
		for range 2 {
			if _, err := reader.Read(make([]byte, 1)); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Hour)
		}
		start := time.Now()
		if _, err := reader.Read(make([]byte, 1)); err == nil || time.Since(start) != time.Second {
			t.Errorf("Read returned %v after %v, expected an error after 1s", err, time.Since(start))
		}
	})
}
