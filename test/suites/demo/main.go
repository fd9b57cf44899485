// Command demo runs an archive and three clustered edges on loopback, under generated traffic.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const (
	minEvents, maxEvents = 1000, 1_000_000
	maxDuration          = 24 * time.Hour
)

type settings struct {
	perch    string
	events   int
	duration time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	s, err := parseSettings(args, out)
	if err != nil {
		return err
	}
	if err := os.Setenv("PERCH_TEST_BINARY", s.perch); err != nil { // where the harness looks
		return err
	}
	err = runWithCleanups(ctx, func(r *runner) { runDemo(r, s, out) })
	// Ctrl-C reaches the nodes too, so whatever was under way then has failed.
	if err != nil && ctx.Err() == nil {
		return err
	}
	fmt.Fprintln(out, "Stopped the nodes and deleted their data directories.")
	return nil
}

func parseSettings(args []string, out io.Writer) (s settings, err error) {
	flags := flag.NewFlagSet("demo", flag.ContinueOnError)
	flags.SetOutput(out)
	flags.StringVar(&s.perch, "perch", "bin/perch", "the `program` to run")
	flags.IntVar(&s.events, "events", 20_000, "how many events the archive starts with")
	flags.DurationVar(&s.duration, "duration", 10*time.Minute, "how long the traffic runs")
	switch err = flags.Parse(args); {
	case err != nil:
	case flags.NArg() > 0:
		err = fmt.Errorf("%q is not a flag", flags.Arg(0))
	case s.events < minEvents || s.events > maxEvents:
		err = fmt.Errorf("-events %d is outside %d to %d", s.events, minEvents, maxEvents)
	case s.duration <= 0 || s.duration > maxDuration:
		err = fmt.Errorf("-duration %s must be above zero and at most %s", s.duration, maxDuration)
	}
	return s, err
}
