package toxic

import (
	"sync/atomic"

	"github.com/Shopify/toxiproxy/v2/toxics"
)

// dynamicToxic is a toxic that stays in place and runs whichever other is set.
// toxiproxy's own adding and removing can deadlock on a connection that is ending.
type dynamicToxic struct{ current atomic.Pointer[activation] }

type activation struct {
	toxic    toxics.Toxic
	replaced chan struct{}
}

func (s *dynamicToxic) set(toxic toxics.Toxic) {
	if last := s.current.Swap(&activation{toxic: toxic, replaced: make(chan struct{})}); last != nil {
		close(last.replaced)
	}
}

func (s *dynamicToxic) reset() { s.set(&toxics.NoopToxic{}) }

// Pipe carries one connection until it ends.
func (s *dynamicToxic) Pipe(outer *toxics.ToxicStub) {
	for stub := toxics.NewToxicStub(outer.Input, outer.Output); !stub.Closed(); {
		current := s.current.Load()
		stub.Interrupt = current.replaced
		if stateful, ok := current.toxic.(toxics.StatefulToxic); ok {
			stub.State = stateful.NewState()
		}
		current.toxic.Pipe(stub)
		if cleaner, ok := current.toxic.(toxics.CleanupToxic); ok {
			cleaner.Cleanup(stub)
		}
	}
}
