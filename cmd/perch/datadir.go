package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/perch/perch/cache"
)

// isInMemory reports whether --data is none.
func (c *commonSettings) isInMemory() bool { return strings.EqualFold(string(c.Data), "none") }

// openStore opens the data directory for a command other than serve. Without cfg.Role the
// directory must exist, so that a mistyped name is not treated as a store with no events.
func (c *commonSettings) openStore(cfg cache.Config, logTo io.Writer) (*cache.Store, error) {
	cfg.Dir = string(c.Data)
	cfg.Log, _ = c.newLogger(logTo)
	switch entries, err := os.ReadDir(cfg.Dir); {
	case c.isInMemory():
		return nil, errors.New("data: this command needs a directory, not none")
	case cfg.Role == "" && err != nil:
		return nil, fmt.Errorf("data: %w", err)
	case cfg.Role == "" && len(entries) == 0:
		return nil, fmt.Errorf("data: %s is empty, so it is not a node's data directory", c.Data)
	}
	return cache.Open(cfg)
}
