package wait

import "context"

// UntilReturn runs block in a goroutine, and waits until it returns or ctx ends.
// In the second case block keeps running, and the result is ctx's error.
func UntilReturn(ctx context.Context, block func()) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		block()
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
