package gossip

import (
	"context"
	"log"
	"log/slog"
	"strings"
	"time"

	"golang.org/x/time/rate"
)

// libraryLog receives the log lines of memberlist and net/http. Nearly all of them,
// errors included, are routine while a peer is down, which is
// reported once elsewhere, so only those that an operator must act on are warnings.
type libraryLog struct {
	log      *slog.Logger
	warnings *rate.Limiter
}

var actionableMessages = []struct{ marker, message string }{
	{"could decrypt", "a node with another cluster key is in contact"},
	{"Conflicting address", "two addresses claim one node name: it has moved, or its data directory was copied"},
	{"but UDP probes failed", "a cluster member answers on TCP but not on UDP"},
	{"Error accepting TCP", "the cluster port cannot accept connections"},
	{"panic serving", "a peer's request caused a panic"},
}

func newLibraryLog(to *slog.Logger) *log.Logger {
	return log.New(libraryLog{log: to, warnings: rate.NewLimiter(rate.Every(time.Minute), 3)}, "", 0)
}

func (l libraryLog) Write(line []byte) (int, error) {
	detail := strings.TrimSpace(string(line))
	level, message := slog.LevelDebug, "cluster transport"
	for _, known := range actionableMessages {
		if strings.Contains(detail, known.marker) && l.warnings.Allow() {
			level, message = slog.LevelWarn, known.message
		}
	}
	l.log.Log(context.Background(), level, message, "detail", detail)
	return len(line), nil
}
