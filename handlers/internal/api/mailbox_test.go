package api

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/perch/perch/nostr"
)

func TestALatePartOfAStoredAnswerWaitsUntilThereIsRoomOrNoPoint(t *testing.T) {
	part := []*nostr.Event{{JSON: strings.Repeat("x", storedWindowBytes+1)}}
	for name, release := range map[string]func(*mailbox){
		"a reader catches up":  func(m *mailbox) { m.attach(0).take(nil, maxBatch) },
		"the filter is closed": func(m *mailbox) { m.Closed("1", nostr.Refusal{}) },
		"the mailbox ends":     (*mailbox).close,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := &mailbox{filters: map[string]*filter{"1": {}}}
				m.backlog.init(nil)
				m.windowOpen.L = &m.mu
				m.ctx, m.cancel = context.WithCancel(t.Context())
				var queued atomic.Int32
				go func() {
					for range 2 {
						m.Stored("1", part, nil)
						queued.Add(1)
					}
				}()
				if synctest.Wait(); queued.Load() != 1 {
					t.Fatalf("%d parts were taken with nobody reading", queued.Load())
				}
				release(m)
				if synctest.Wait(); queued.Load() != 2 {
					t.Fatal("the second part still waits")
				}
			})
		})
	}
}
