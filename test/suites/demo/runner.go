package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/perch/perch/test/fixture"
)

// runner stands in for a test, so that the harness can run nodes for the demo.
// It is a fixture.TB for one goroutine.
type runner struct {
	ctx      context.Context
	cleanups []func()
	err      error
}

// runWithCleanups runs the scene and then its cleanups, and returns their failures.
func runWithCleanups(ctx context.Context, task func(*runner)) error {
	r, done := &runner{ctx: ctx}, make(chan struct{})
	go func() { // its own goroutine, which Fatalf ends
		defer close(done)
		defer func() {
			for _, cleanup := range slices.Backward(r.cleanups) {
				cleanup()
			}
		}()
		task(r)
	}()
	<-done
	return r.err
}

func (r *runner) Helper()                  {}
func (r *runner) Context() context.Context { return r.ctx }
func (r *runner) Cleanup(f func())         { r.cleanups = append(r.cleanups, f) }
func (r *runner) Failed() bool             { return r.err != nil }

// Logf adds to the failure: the harness logs only after one.
func (r *runner) Logf(format string, args ...any) { r.Errorf(format, args...) }

func (r *runner) Errorf(format string, args ...any) {
	r.err = errors.Join(r.err, fmt.Errorf(format, args...))
}

func (r *runner) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func (r *runner) TempDir() string {
	dir, err := os.MkdirTemp("", "perch-demo")
	fixture.Check(r, err)
	r.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
