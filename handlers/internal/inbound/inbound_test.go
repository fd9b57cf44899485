package inbound

import (
	"net/netip"
	"testing"

	"github.com/perch/perch/internal/budget"
)

func TestOneAddressLeavesHalfOfTheBudgetToOthers(t *testing.T) {
	root := budget.New(nil, 1)
	class := New(root, 1000)
	reserveFor := func(address string) *Reservation {
		return new(class.NewReservation(netip.MustParseAddr(address), true))
	}
	first, samePrefix, other := reserveFor("2001:db8::1"), reserveFor("2001:db8::2"), reserveFor("192.0.2.1")
	if !first.Grow(400) || !samePrefix.Grow(100) || samePrefix.Grow(101) {
		t.Fatal("expected one /64 to get exactly half of the budget")
	}
	if !other.Grow(500) || reserveFor("192.0.2.2").Grow(1) {
		t.Fatal("expected other addresses to get exactly the other half")
	}
	first.Release()
	if !samePrefix.Grow(500) || root.Used() != 1000 {
		t.Errorf("%d bytes are reserved after a release and a new reservation, expected 1000", root.Used())
	}
	samePrefix.Release()
	other.Release()
	if root.Used() != 0 || len(class.clients) != 0 {
		t.Errorf("%d bytes and %d client budgets remain after all releases", root.Used(), len(class.clients))
	}
	if unlimited := class.NewReservation(netip.MustParseAddr("192.0.2.1"), false); !unlimited.Grow(1000) {
		t.Error("expected an address that is not limited to get the whole budget")
	}
}
