package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/client"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/workload"
)

const (
	queryInterval = 50 * time.Millisecond
	noteInterval  = 2 * time.Second
)

// traffic is a reader, a writer and a follower at each edge, and what they have done.
type traffic struct {
	queries, notes, deliveries atomic.Int64
}

// run returns nil when the time is up or ctx ends, and otherwise the first failure.
func (t *traffic) run(ctx context.Context, duration time.Duration, edges []*harness.Process, corpus *workload.Corpus) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, groupCtx := errgroup.WithContext(ctx)
	for i, edge := range edges {
		api := &client.Client{URL: edge.HTTP.URL}
		group.Go(func() error { return t.runReader(groupCtx, edge.URL, corpus.Popular(uint64(i))) })
		group.Go(func() error { return t.runWriter(groupCtx, api, fixture.Key(i+1)) })
		group.Go(func() error { return t.runSubscriber(groupCtx, api) })
	}
	// The time counts from the first query and note, however slow the machine is to get there.
	for (t.queries.Load() == 0 || t.notes.Load() == 0) && groupCtx.Err() == nil {
		time.Sleep(queryInterval)
	}
	defer time.AfterFunc(duration, cancel).Stop()
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func (t *traffic) runReader(ctx context.Context, url string, queries *workload.Queries) error {
	conn, err := load.Dial(ctx, url, load.Options{})
	if err != nil {
		return err
	}
	defer conn.Close()
	return repeatStep(ctx, queryInterval, &t.queries, func() error {
		_, err := conn.RunQuery(&load.Query{JSON: queries.Mix(1)[0].String(), Label: "demo"})
		return err
	})
}

func (t *traffic) runWriter(ctx context.Context, api *client.Client, author *nostr.SecretKey) error {
	return repeatStep(ctx, noteInterval, &t.notes, func() error {
		now := time.Now()
		text := fmt.Sprintf("Posted through %s at %s", api.URL, now.Format(time.TimeOnly))
		return api.Publish(ctx, fixture.Event(author, workload.KindNote, now.Unix(), text))
	})
}

func (t *traffic) runSubscriber(ctx context.Context, api *client.Client) error {
	for message, err := range api.Stream(ctx, fixture.Filter(`{"kinds":[%d],"limit":0}`, workload.KindNote)) {
		if err != nil {
			return err
		}
		if message.Type == client.Event {
			t.deliveries.Add(1)
		}
	}
	return nil
}

// repeatStep takes a step at once and then at each interval, and counts those that work.
func repeatStep(ctx context.Context, interval time.Duration, count *atomic.Int64, step func() error) error {
	for tick := time.Tick(interval); ; {
		if err := step(); err != nil {
			return err
		}
		count.Add(1)
		select {
		case <-tick:
		case <-ctx.Done():
			return nil
		}
	}
}
