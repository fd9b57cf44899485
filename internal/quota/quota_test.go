package quota

import (
	"context"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/test/fixture"
)

func newTestTable() *Table {
	table := NewTable(time.Now, refusal.NewRecorder(nil))
	table.SetLimits(Limits{MaxConnections: 4, ConnectionsPerAddress: 2, MaxSyncs: 4, RequestsPerSecond: 1, WritesPerSecond: 1})
	return table
}

func openAccount(table *Table, addr string) (*Account, error) {
	account := new(Account)
	return account, table.Open(account, netip.MustParseAddr(addr))
}

func TestConnectionsAreLimitedForEachPrefixAndInTotal(t *testing.T) {
	table := newTestTable()
	first := fixture.Must(openAccount(table, "2001:db8::1"))
	for _, step := range []struct {
		addr       string
		isAccepted bool
	}{{"2001:db8::2", true}, {"2001:db8::3", false}, {"2001:db8:1::1", true}, {"192.0.2.1", true}, {"192.0.2.2", false}} {
		if _, err := openAccount(table, step.addr); (err == nil) != step.isAccepted {
			t.Errorf("%s: error %v", step.addr, err)
		}
	}
	first.Close()
	fixture.Must(openAccount(table, "2001:db8::3"))
}

func TestARateOutlastsItsConnectionUntilItHasRefilled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := newTestTable()
		account := fixture.Must(openAccount(table, "192.0.2.1"))
		fixture.Check(t, account.ChargeRequests(burstSeconds))
		account.Close()
		table.RemoveIdle()
		if account = fixture.Must(openAccount(table, "192.0.2.1")); account.ChargeRequests(1) == nil || account.ChargeWrite() != nil {
			t.Error("reconnecting reset the request rate, or requests used up the write rate")
		}
		account.Close()
		time.Sleep(burstSeconds * time.Second)
		if table.RemoveIdle(); len(table.addresses) != 0 {
			t.Error("an idle address was retained")
		}
	})
}

func TestSlotsAreSharedWithinAnAddressOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := newTestTable()
		busy, neighbour, other := fixture.Must(openAccount(table, "192.0.2.1")), fixture.Must(openAccount(table, "192.0.2.1")), fixture.Must(openAccount(table, "192.0.2.2"))
		fixture.Must(busy.AcquireFetchSlots(t.Context(), maxConcurrentFetches))
		fixture.Must(busy.AcquireSyncSlot())
		for account, isGranted := range map[*Account]bool{neighbour: false, other: true} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, fetchErr := account.AcquireFetchSlots(ctx, 1)
			cancel()
			if _, syncErr := account.AcquireSyncSlot(); (fetchErr == nil) != isGranted || (syncErr == nil) != isGranted {
				t.Errorf("errors %v and %v, expected granted = %v", fetchErr, syncErr, isGranted)
			}
		}
		if count := table.CountSyncs(); count != 2 {
			t.Errorf("%d reconciliations are counted, expected 2", count)
		}
	})
}
