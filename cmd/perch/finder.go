package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/signal"
	"syscall"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/internal/wait"
)

type finderCommand struct {
	Once bool `help:"Stop after one cycle."`
	commonSettings
	adminAddress
}

func (c *finderCommand) Run(p *process, cfg finder.Config) (err error) {
	store, err := c.openStore(cache.Config{}, p.stderr)
	if errors.Is(err, cache.ErrLocked) {
		return fmt.Errorf("%w; a running node has a finder of its own, so ask its admin port: http://%s/candidates",
			err, toDialAddress(string(c.AdminListen)))
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	log, _ := c.newLogger(p.stderr)
	f, err := finder.New(cfg, finder.Options{Store: store, Log: log})
	if err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process
	for listed := map[string]bool{}; ctx.Err() == nil; {
		if err := f.Cycle(ctx); err != nil && (c.Once || !errors.Is(err, ctx.Err())) {
			return err
		}
		previous := listed
		listed = map[string]bool{}
		for _, candidate := range f.Candidates() {
			if listed[candidate.URL] = true; previous[candidate.URL] {
				continue
			}
			if err := json.NewEncoder(p.stdout).Encode(candidate); err != nil {
				return err
			}
		}
		log.Info("cycle finished", "events", store.Stats().Events, "candidates", len(listed))
		if c.Once {
			break
		}
		wait.For(ctx, time.Duration(cfg.Interval))
	}
	return nil
}
