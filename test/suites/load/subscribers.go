package load

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/nostr"
)

// LiveLabel begins the id of a SubscriberGroup's subscriptions.
const LiveLabel = "live"

// SubscriberGroup is many connections, each holding one subscription open.
type SubscriberGroup struct {
	filters []nostr.Filter
	ctx     context.Context // ends, with the cause, when a connection fails
	cancel  context.CancelCauseFunc
	readers sync.WaitGroup
	current atomic.Pointer[broadcast]
}

type broadcast struct {
	startedAt time.Time
	sent      []atomic.Int64 // for each event, the time since startedAt
	latencies []time.Duration
	claimed   atomic.Int64 // slots of latencies
	filled    atomic.Int64
	complete  chan struct{}
}

// NewSubscriberGroup opens a connection for each filter and returns once all have had their EOSE.
func NewSubscriberGroup(ctx context.Context, url string, filters []nostr.Filter, options Options) (*SubscriberGroup, error) {
	g := &SubscriberGroup{filters: filters}
	g.ctx, g.cancel = context.WithCancelCause(ctx)
	var dialers errgroup.Group
	dialers.SetLimit(32)
	for i := 0; i < len(filters) && g.ctx.Err() == nil; i++ {
		dialers.Go(func() error {
			if err := g.addSubscriber(url, &filters[i], options); err != nil {
				g.cancel(fmt.Errorf("subscriber %d: %w", i+1, err))
			}
			return context.Cause(g.ctx)
		})
	}
	if err := dialers.Wait(); err != nil || g.ctx.Err() != nil {
		g.Close()
		return nil, context.Cause(g.ctx)
	}
	return g, nil
}

func (g *SubscriberGroup) addSubscriber(url string, f *nostr.Filter, options Options) error {
	conn, err := Dial(g.ctx, url, options)
	if err != nil {
		return err
	}
	if _, err = conn.RunQuery(&Query{JSON: f.String(), Label: LiveLabel}); err == nil {
		conn.idle, conn.out = true, nil
		err = conn.socket.SetReadDeadline(time.Time{})
	}
	if err != nil {
		conn.Close()
		return err
	}
	g.readers.Go(func() {
		defer conn.Close()
		g.cancel(fmt.Errorf("a subscriber was disconnected: %w", g.readDeliveries(conn)))
	})
	return nil
}

func (g *SubscriberGroup) readDeliveries(conn *Conn) error {
	for {
		message, err := conn.waitForMessage(`["EVENT",`)
		if err != nil {
			return err
		}
		_, content, _ := bytes.Cut(message, []byte(`"content":"`))
		digits, _, _ := bytes.Cut(content, []byte(" "))
		number, err := strconv.ParseUint(string(digits), 10, 31)
		b := g.current.Load()
		if err != nil || b == nil || int(number) >= len(b.sent) || !b.record(int(number)) {
			return fmt.Errorf("%.200q was not expected", message)
		}
	}
}

func (b *broadcast) record(number int) (isExpected bool) {
	slot := int(b.claimed.Add(1)) - 1
	if slot >= len(b.latencies) {
		return false
	}
	b.latencies[slot] = time.Since(b.startedAt) - time.Duration(b.sent[number].Load())
	if int(b.filled.Add(1)) == len(b.latencies) {
		close(b.complete)
	}
	return true
}

// FormatNumberedContent returns the content that the i-th event of a broadcast must have.
func FormatNumberedContent(i int, text string) string { return strconv.Itoa(i) + " " + text }

// Broadcast publishes numbered events at the relay at url, one every interval
// whether or not it keeps up, and returns the time from publishing to each
// delivery, shortest first. It fails unless all expected deliveries arrive.
func (g *SubscriberGroup) Broadcast(url string, events []*nostr.Event, interval time.Duration) ([]time.Duration, error) {
	expectedCount := g.countDeliveries(events)
	if expectedCount == 0 {
		return nil, fmt.Errorf("none of %d events has a subscriber", len(events))
	}
	b := &broadcast{startedAt: time.Now(), sent: make([]atomic.Int64, len(events)), latencies: make([]time.Duration, expectedCount), complete: make(chan struct{})}
	g.current.Store(b)
	if err := b.publish(g.ctx, url, events, interval); err != nil {
		g.cancel(fmt.Errorf("publishing: %w", err))
	}
	select {
	case <-g.ctx.Done():
		return nil, context.Cause(g.ctx)
	case <-time.After(ioTimeout):
		return nil, fmt.Errorf("%d of %d deliveries arrived", b.filled.Load(), expectedCount)
	case <-b.complete:
		slices.Sort(b.latencies)
		return b.latencies, nil
	}
}

func (g *SubscriberGroup) countDeliveries(events []*nostr.Event) (deliveries int) {
	for i := range g.filters {
		for _, e := range events {
			if g.filters[i].Match(e) {
				deliveries++
			}
		}
	}
	return deliveries
}

func (b *broadcast) publish(ctx context.Context, url string, events []*nostr.Event, interval time.Duration) error {
	group, ctx := errgroup.WithContext(ctx)
	conn, err := Dial(ctx, url, Options{})
	if err != nil {
		return err
	}
	defer conn.Close()
	group.Go(func() error {
		for range events {
			if err := conn.waitForOK(); err != nil {
				return err
			}
		}
		return nil
	})
	group.Go(func() error {
		start := time.Now()
		for i, e := range events {
			time.Sleep(time.Until(start.Add(time.Duration(i) * interval)))
			conn.queueEvent(e)
			b.sent[i].Store(int64(time.Since(b.startedAt)))
			if interval > 0 {
				if err := conn.flush(); err != nil {
					return err
				}
			}
		}
		return conn.flush()
	})
	return group.Wait()
}

// Close drops every connection.
func (g *SubscriberGroup) Close() {
	g.cancel(nil)
	g.readers.Wait()
}
