// Bench measures relays on this machine side by side, and prints Markdown tables.
//
// The relays are pinned to one core and the load to another, runs are
// interleaved, and a result is the median of its runs. Rates are given per
// second of the relay's CPU time, so that they hold when the load is the
// bottleneck. The floor, a server that answers with static bytes, is always
// measured too: it shows what the socket allows. It needs Linux.
//
//	make bench ARGS="-only queries"
//	make bench ARGS="-peer 'other=./run-other.sh {port} {dir}'"
//	bin/bench -relay other=ws://127.0.0.1:7777,4242
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, report, progress io.Writer) error {
	if len(args) == 2 && args[0] == floorName {
		return serveFloor(ctx, args[1])
	}
	s, err := parseSettings(args, progress)
	if err != nil {
		return err
	}
	b, err := newBench(ctx, s, report, progress)
	if err != nil {
		return err
	}
	defer b.close()
	debug.SetGCPercent(400) // the load's own collector must seldom show in a latency
	return b.run()
}
