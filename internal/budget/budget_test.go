package budget

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"
)

func TestReservationsRespectEveryAncestorAndAreFullyReleased(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const guaranteed = 5
		root := New(nil, 100)
		class := New(root, 60)
		clients := make([]Budget, 4)
		for i := range clients {
			clients[i].Init(class, 30, guaranteed)
		}
		for range 50 {
			client, amount := &clients[rapid.IntRange(0, 3).Draw(t, "client")], rapid.Int64Range(-20, 20).Draw(t, "amount")
			if amount < 0 {
				client.Release(min(-amount, client.Used()))
				continue
			}
			used := client.Used() + amount
			expected := used <= guaranteed || (used <= 30 && class.Used()+amount <= 60)
			if client.TryReserve(amount) != expected {
				t.Fatalf("reserving %d did not return %v", amount, expected)
			}
		}
		for i := range clients {
			clients[i].Release(clients[i].Used())
		}
		if root.Used() != 0 || class.Used() != 0 {
			t.Fatalf("root has %d and class has %d after all releases", root.Used(), class.Used())
		}
	})
}

func TestReserveWaitsInOrderAndSkipsACancelledWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := New(nil, 0)
		b := New(root, 10)
		b.ForceReserve(8)
		ctx, cancel := context.WithCancel(t.Context())
		var waiting sync.WaitGroup
		for _, request := range []struct {
			ctx    context.Context
			amount int64
		}{{ctx, 5}, {t.Context(), 1}, {t.Context(), 50}} {
			waiting.Go(func() { _ = b.Reserve(request.ctx, request.amount) })
			synctest.Wait()
		}
		for _, step := range []struct {
			action   func()
			expected int64
		}{{func() {}, 8}, {cancel, 9}, {func() { b.Release(8) }, 1}, {func() { b.Release(1) }, 50}} {
			step.action()
			if synctest.Wait(); b.Used() != step.expected || root.Used() != step.expected {
				t.Fatalf("used is %d, and %d at the root; expected %d", b.Used(), root.Used(), step.expected)
			}
		}
		waiting.Wait()
	})
}
