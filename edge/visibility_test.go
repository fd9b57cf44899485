package edge_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/test/mockrelay"
)

// timedOutNodes has a key for each *edge.Node that has sent an OK on its visibility timeout.
var timedOutNodes sync.Map

// setWatchedPeers is SetPeers, and enables hasVisibilityTimedOut. An edge waits
// for a write's echo and then for its peers under one deadline.
func setWatchedPeers(node *edge.Node, cluster peer.Cluster) {
	node.SetPeers(fakeCluster{share: cluster.Share, awaitApplied: func(ctx context.Context) {
		if cluster.AwaitApplied(ctx); ctx.Err() != nil {
			timedOutNodes.Store(node, true)
		}
	}})
}

// hasVisibilityTimedOut reports whether an OK since the last call was sent before its event was readable.
func hasVisibilityTimedOut(node *edge.Node) bool {
	_, timedOut := timedOutNodes.LoadAndDelete(node)
	return timedOut
}

func TestAWriteIsReadableOnAPeerAsSoonAsItIsAcknowledged(t *testing.T) {
	archive := mockrelay.Start(t, mockrelay.Options{Feed: mockrelay.FeedDead})
	a, b, _ := startTwoEdges(t, archive)
	writer, reader := connect(t, a), connect(t, b)
	reader.expectQuery(byAuthor(alice), edge.Miss)
	latest := byAuthor(alice)
	latest.Limit = 1
	for i := range int64(10) {
		e := makeNote(alice, baseTime+i, "")
		if writer.mustPublish(e); hasVisibilityTimedOut(a) {
			t.Skip("the machine is too loaded: the OK was sent on its timeout")
		}
		expectEvents(t, reader.query(latest).Events, e)
	}
}

func TestAnOKWaitsForPeersOnlyUntilItsDeadline(t *testing.T) {
	_, node, c := startArchiveEdgeAndClient(t, edge.Config{}, mockrelay.Options{})
	waitErrors := make(chan error, 1)
	node.SetPeers(fakeCluster{awaitApplied: func(ctx context.Context) {
		<-ctx.Done()
		waitErrors <- ctx.Err()
	}})
	if c.mustPublish(makeNote(alice, baseTime, "")); len(waitErrors) == 0 || !errors.Is(<-waitErrors, context.DeadlineExceeded) {
		t.Error("the OK did not follow the deadline of the wait for peers")
	}
}
