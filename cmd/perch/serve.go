package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/perch/perch/finder"
)

type serveCommand struct{ settings }

func (c *serveCommand) Run(p *process, parsed *kong.Context, finderConfig finder.Config) error {
	s := &service{process: p, settings: &c.settings, startupFlags: indexSettings(parsed.Model), finderConfig: finderConfig}
	stops, reloads := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(stops, syscall.SIGINT, syscall.SIGTERM)
	signal.Notify(reloads, syscall.SIGHUP)
	defer signal.Stop(stops)
	defer signal.Stop(reloads)

	// The node has a goroutine of its own, so that a second signal is handled even
	// while it loads or waits for the disk. Then the process ends without it.
	stop, done := make(chan struct{}), make(chan error, 1)
	go func() { done <- s.run(stop, reloads) }()
	for stopping := false; ; stopping = true {
		select {
		case err := <-done:
			return err
		case <-stops:
			if stopping {
				return errors.New("stopped at once by a second signal")
			}
			close(stop)
		}
	}
}

// handleSignals returns once the node has drained after a stop signal, or when ctx ends.
func (s *service) handleSignals(ctx context.Context, stop <-chan struct{}, reloads <-chan os.Signal) {
	for {
		select {
		case <-reloads:
			if err := s.reload(); err != nil {
				s.log.Error("reload failed; the old settings stay", "error", err)
			}
		case <-ctx.Done():
			return
		case <-stop:
			s.node.Drain()
			s.log.Info("draining", "delay", time.Duration(s.settings.DrainDelay).String())
			time.Sleep(time.Duration(s.settings.DrainDelay))
			return
		}
	}
}

// reload reads the settings again and applies those that can change.
func (s *service) reload() error {
	cli, parsed, err := s.parse()
	if err != nil {
		return err
	}
	updated := &cli.Serve.settings
	needRestart := restoreRestartSettings(indexSettings(parsed.Model), s.startupFlags)
	if !reflect.DeepEqual(cli.file.finder, s.finderConfig) {
		needRestart = append(needRestart, finderKey)
	}
	cfg, err := s.buildNodeConfig(updated)
	if err != nil {
		return err
	}
	if err := s.node.Reload(cfg); err != nil {
		return err
	}
	s.settings = updated
	s.level.Set(updated.LogLevel)
	if len(needRestart) > 0 {
		s.log.Warn("some changes need a restart", "settings", strings.Join(needRestart, ","))
	}
	s.log.Info("reloaded")
	return nil
}

// restoreRestartSettings restores the settings that need a restart, and returns those that had changed.
func restoreRestartSettings(updated, startupFlags map[string]*kong.Flag) (changed []string) {
	for name, flag := range updated {
		original := startupFlags[name].Target
		if flag.Tag.Has("restart") && !reflect.DeepEqual(flag.Target.Interface(), original.Interface()) {
			changed = append(changed, name)
			flag.Target.Set(original)
		}
	}
	slices.Sort(changed)
	return changed
}
