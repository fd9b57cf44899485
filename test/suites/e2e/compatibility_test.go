package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

func TestREQWithUpTo200FiltersIsAnsweredUnderDefaultRateLimits(t *testing.T) {
	t.Parallel()
	for _, filterCount := range []int{150, 200} {
		var events []*nostr.Event
		var filters []nostr.Filter
		for i := range filterCount {
			topic := fmt.Sprint("topic", i)
			events = append(events, fixture.Event(fixture.Key(1), 1, baseTime, "", []string{"t", topic}))
			filters = append(filters, fixture.Filter(`{"#t":[%q],"limit":10}`, topic))
		}
		standalone := harness.StartProcess(t, "--rate-limit", "on")
		standalone.Dial().MustPublish(events...)
		archive := mockrelay.Start(t, mockrelay.Options{})
		archive.Add(events...)
		for name, node := range map[string]*harness.Process{
			"standalone":            standalone,
			"edge of perch":         startEdge(t, standalone.URL, "--rate-limit", "on"),
			"edge of another relay": startEdge(t, archive.URL(), "--rate-limit", "on"),
		} {
			expectComplete(t, fmt.Sprintf("%s, %d filters", name, filterCount), node.Dial().Query(filters...), events...)
		}
	}
}

func TestExpirationDoesNotApplyToEphemeralEvents(t *testing.T) {
	t.Parallel()
	archive := harness.StartProcess(t)
	nodes := []*harness.Process{archive, startEdge(t, archive.URL), startEdge(t, archive.URL)}
	var subscribers []*testclient.Client
	var subscriptionIDs []string
	for _, node := range nodes {
		client := node.Dial()
		subscribers = append(subscribers, client)
		subscriptionIDs = append(subscriptionIDs, client.Subscribe(fixture.Filter(`{"kinds":[1,20001]}`)).Sub)
	}
	now := time.Now().Unix()
	expiration := []string{"expiration", fmt.Sprint(now - 60)}
	for _, node := range nodes {
		publisher := node.Dial()
		if verdict := publisher.Publish(fixture.Event(fixture.Key(1), 1, now, node.URL, expiration)); verdict.Accepted {
			t.Errorf("%s accepted an expired note", node.URL)
		}
		ephemeral := fixture.Event(fixture.Key(1), 20001, now, node.URL, expiration)
		publisher.MustPublish(ephemeral)
		for i, subscriber := range subscribers {
			if received := subscriber.WaitForEvent(subscriptionIDs[i]); received.ID != ephemeral.ID {
				t.Errorf("subscriber %d got %s, expected %s", i, received.JSON, ephemeral.JSON)
			}
		}
	}
}
