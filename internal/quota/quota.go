// Package quota limits what each client address may use: connections, requests,
// writes, fetches and reconciliations.
package quota

import (
	"context"
	"maps"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	// burstSeconds of an address's rate may be used at once: clients behind one NAT reconnect together.
	burstSeconds = 20
	// ipv6PrefixBits is the smallest allocation to one IPv6 subscriber.
	ipv6PrefixBits = 64
	// maxIdleAddresses bounds the addresses that are retained only for their rate limiters.
	maxIdleAddresses = 1 << 16
	// eventsPerRequest is how many events fetched past the cache count as one more request.
	eventsPerRequest = 50
	// maxMisses bounds the queries that wait for archives. One address may have three
	// quarters of them, since it may be a NAT, and guaranteedMisses whatever the others have.
	maxMisses, guaranteedMisses = 8192, 4
)

// Limits are the settings of the same names. NoRateLimit lifts those that count for each address.
type Limits struct {
	NoRateLimit                                     bool
	MaxConnections, ConnectionsPerAddress, MaxSyncs int
	RequestsPerSecond, WritesPerSecond              float64
}

// Table holds the use of each address.
type Table struct {
	now      func() time.Time
	refusals *refusal.Recorder
	limits   atomic.Pointer[Limits]
	syncs    budget.Budget
	misses   *budget.Budget

	mu              sync.Mutex
	connectionCount int
	addresses       map[netip.Prefix]*address
}

type address struct {
	prefix           netip.Prefix
	requests, writes *rate.Limiter
	fetches, syncs   budget.Budget
	misses           budget.Budget
	connectionCount  int // guarded by Table.mu
}

// Account is one client's handle on the use of its address.
type Account struct {
	table   *Table
	address *address
	fetches budget.Budget // in place of the address's, under NoRateLimit
}

// NewTable returns an empty table. Call SetLimits before use.
func NewTable(now func() time.Time, refusals *refusal.Recorder) *Table {
	return &Table{now: now, refusals: refusals, misses: budget.New(nil, maxMisses), addresses: map[netip.Prefix]*address{}}
}

// SetLimits applies the limits from now on.
func (t *Table) SetLimits(limits Limits) {
	t.limits.Store(&limits)
	t.syncs.SetLimit(int64(limits.MaxSyncs))
}

// GetPrefix returns the addresses that count as one. All clients without an address share the zero prefix.
func GetPrefix(addr netip.Addr) netip.Prefix {
	prefix, _ := addr.Prefix(min(addr.BitLen(), ipv6PrefixBits))
	return prefix
}

// Open counts a connection, and initialises its account, which the caller must Close.
func (t *Table) Open(account *Account, addr netip.Addr) error {
	prefix, limits := GetPrefix(addr), t.limits.Load()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.connectionCount >= limits.MaxConnections {
		return t.refusals.Refuse(refusal.MaxConnections, nostr.PrefixError, "the node is at its limit of %d connections (max-connections)", limits.MaxConnections)
	}
	a := t.addresses[prefix]
	if a == nil {
		a = &address{prefix: prefix, requests: newLimiter(limits.RequestsPerSecond), writes: newLimiter(limits.WritesPerSecond)}
		a.fetches.SetLimit(maxConcurrentFetches)
		a.misses.Init(t.misses, maxMisses*3/4, guaranteedMisses)
		t.addresses[prefix] = a
	}
	if !limits.NoRateLimit && a.connectionCount >= limits.ConnectionsPerAddress {
		return t.refusals.Refuse(refusal.ConnectionsPerAddress, nostr.PrefixRateLimited,
			"your address is at its limit of %d connections (connections-per-address)", limits.ConnectionsPerAddress)
	}
	a.connectionCount++
	t.connectionCount++
	account.table, account.address = t, a
	account.fetches.SetLimit(maxConcurrentFetches)
	return nil
}

// Close ends the account's connection.
func (a *Account) Close() {
	t := a.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.connectionCount--
	if a.address.connectionCount--; a.address.connectionCount == 0 && len(t.addresses) > t.connectionCount+maxIdleAddresses {
		delete(t.addresses, a.address.prefix)
	}
}

// RemoveIdle drops the addresses that have no connection and whose rate limiters are full.
func (t *Table) RemoveIdle() {
	isFull := func(l *rate.Limiter) bool { return l.TokensAt(t.now()) >= float64(l.Burst()) }
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.addresses, func(_ netip.Prefix, a *address) bool {
		return a.connectionCount == 0 && isFull(a.requests) && isFull(a.writes)
	})
}

// CountSyncs returns the number of open reconciliations.
func (t *Table) CountSyncs() int64 { return t.syncs.Used() }

// CountMisses returns the number of queries that wait for archives.
func (t *Table) CountMisses() int64 { return t.misses.Used() }

// GetMisses returns the budget in which each of the client's queries is reserved while it waits for archives.
func (a *Account) GetMisses() *budget.Budget {
	if a.table.limits.Load().NoRateLimit {
		return a.table.misses
	}
	return &a.address.misses
}

func getBurst(perSecond float64) int { return max(1, int(perSecond*burstSeconds)) }

func newLimiter(perSecond float64) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(perSecond), getBurst(perSecond))
}

// takeTokens takes cost from a limiter, which first follows a reloaded rate.
func (t *Table) takeTokens(l *rate.Limiter, perSecond float64, cost int) bool {
	now := t.now()
	if l.Limit() != rate.Limit(perSecond) {
		l.SetLimitAt(now, rate.Limit(perSecond))
		l.SetBurstAt(now, getBurst(perSecond))
	}
	return l.AllowN(now, min(cost, getBurst(perSecond)))
}

// ChargeRequests counts cost requests against the address.
func (a *Account) ChargeRequests(cost int) error {
	if t, limits := a.table, a.table.limits.Load(); !limits.NoRateLimit && !t.takeTokens(a.address.requests, limits.RequestsPerSecond, cost) {
		return t.refusals.Refuse(refusal.RequestsPerSecond, nostr.PrefixRateLimited,
			"your address is over its limit of %g requests a second (requests-per-second)", limits.RequestsPerSecond)
	}
	return nil
}

// ChargeWrite counts one signature check against the address.
func (a *Account) ChargeWrite() error {
	if t, limits := a.table, a.table.limits.Load(); !limits.NoRateLimit && !t.takeTokens(a.address.writes, limits.WritesPerSecond, 1) {
		return t.refusals.Refuse(refusal.WritesPerSecond, nostr.PrefixRateLimited,
			"your address is over its limit of %g writes a second (writes-per-second)", limits.WritesPerSecond)
	}
	return nil
}

// ChargeForwarded counts, after the fact, events that an archive sent for this client alone.
func (a *Account) ChargeForwarded(eventCount int) {
	if l := a.address.requests; !a.table.limits.Load().NoRateLimit && eventCount >= eventsPerRequest {
		l.ReserveN(a.table.now(), min(eventCount/eventsPerRequest, l.Burst()))
	}
}

// AcquireFetchSlots waits until the client may run that many more fetches, so
// that one client's misses cannot starve the others'.
func (a *Account) AcquireFetchSlots(ctx context.Context, count int64) (release func(), err error) {
	slots := &a.address.fetches
	if a.table.limits.Load().NoRateLimit {
		slots = &a.fetches
	}
	return func() { slots.Release(count) }, slots.Reserve(ctx, count)
}

// AcquireSyncSlot counts an open reconciliation. One address may have a quarter of all.
func (a *Account) AcquireSyncSlot() (release func(), err error) {
	t, limits := a.table, a.table.limits.Load()
	if !t.syncs.TryReserve(1) {
		return nil, t.refusals.Refuse(refusal.MaxSyncs, nostr.PrefixBlocked, "the node is at its limit of %d open reconciliations (max-syncs)", limits.MaxSyncs)
	}
	share := max(limits.MaxSyncs/4, 1)
	if limits.NoRateLimit {
		share = math.MaxInt
	}
	if a.address.syncs.SetLimit(int64(share)); !a.address.syncs.TryReserve(1) {
		t.syncs.Release(1)
		return nil, t.refusals.Refuse(refusal.MaxSyncs, nostr.PrefixBlocked, "your address is at its limit of %d open reconciliations (max-syncs)", share)
	}
	return func() { t.syncs.Release(1); a.address.syncs.Release(1) }, nil
}
