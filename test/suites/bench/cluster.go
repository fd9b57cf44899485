package main

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/testclient"
)

const meshTimeout = time.Minute

type cluster []*server

// startCluster returns that many perch nodes, each connected to all others. The caller discards them, even after an error.
func (b *bench) startCluster(size int, flags ...string) (nodes cluster, err error) {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // never fails
	var first string
	for range size {
		nodeFlags := slices.Clone(flags)
		if size > 1 {
			ports, err := b.findFreePorts(1)
			if err != nil {
				return nodes, err
			}
			address := "127.0.0.1:" + ports[0]
			if first == "" {
				first = address
			}
			nodeFlags = append(nodeFlags, "--gossip-listen", address, "--join", first, "--cluster-key", hex.EncodeToString(key))
		}
		node, err := b.start(newPerchRelay(b.perch, nodeFlags...))
		if err != nil {
			return nodes, err
		}
		nodes = append(nodes, node)
	}
	for deadline := time.Now().Add(meshTimeout); size > 1; time.Sleep(50 * time.Millisecond) {
		connectionCount, err := nodes.sumMetric("perch_cluster_peer_connected")
		if int(connectionCount) == size*(size-1) {
			break
		}
		if b.ctx.Err() != nil || time.Now().After(deadline) {
			return nodes, errors.Join(fmt.Errorf("%d nodes have only %v peer connections", size, connectionCount), err)
		}
	}
	return nodes, nil
}

func (c cluster) discard() {
	for _, node := range c {
		node.discard()
	}
}

func (c cluster) sumMetric(name string) (sum float64, err error) {
	for _, node := range c {
		value, err := testclient.ScrapeMetric(node.adminURL, name)
		if err != nil {
			return 0, err
		}
		sum += value
	}
	return sum, nil
}

// measurePeerFeed publishes at one of two standalone nodes, with the subscribers at the other.
func (b *bench) measurePeerFeed(t *table) error {
	if b.perch == "" {
		return errNoPerch
	}
	nodes, err := b.startCluster(2)
	defer nodes.discard()
	if err != nil {
		return err
	}
	subscribers, err := load.NewSubscriberGroup(b.ctx, nodes[1].url, makeFollowFilters(burstSubscribers, liveAuthors), load.Options{Buffer: 4096})
	if err != nil {
		return err
	}
	defer subscribers.Close()
	b.compare(t, candidate{name: perchName, measure: func(int) ([]measurement, error) {
		latencies, err := broadcast(subscribers, nodes[0], b.makePacedEvents(storedEvents))
		if err != nil {
			return nil, err
		}
		return summarizeLatencies(storedEvents, latencies), nil
	}})
	return nil
}
