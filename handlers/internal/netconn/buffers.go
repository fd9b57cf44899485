package netconn

import (
	"math"
	"sync"

	"github.com/perch/perch/internal/budget"
)

// NewOutputBudget returns the class budget for a transport's output queues. It has no limit: a
// shared event is charged once for each client, so the sum overstates the memory in use.
func NewOutputBudget(root *budget.Budget) *budget.Budget { return budget.New(root, math.MaxInt64) }

// InitOutputBudget makes b a child of parent, to which no limit but its own applies.
func InitOutputBudget(b, parent *budget.Budget, limit int64) { b.Init(parent, limit, math.MaxInt64) }

// Pool is a typed sync.Pool whose new values are zero.
type Pool[T any] struct{ values sync.Pool }

// Get returns a pooled or a new value.
func (p *Pool[T]) Get() *T {
	if v, ok := p.values.Get().(*T); ok {
		return v
	}
	return new(T)
}

// Put adds v to the pool.
func (p *Pool[T]) Put(v *T) { p.values.Put(v) }
