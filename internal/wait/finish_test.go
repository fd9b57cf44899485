package wait

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestUntilReturnEndsWithTheFunctionOrTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := UntilReturn(ctx, func() { time.Sleep(time.Second) }); err != nil {
			t.Errorf("a function that returns before the timeout gave %v", err)
		}
		if err := UntilReturn(ctx, func() { <-t.Context().Done() }); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a function that outlasts the timeout gave %v", err)
		}
	})
}
