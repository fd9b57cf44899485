package finder

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/mockrelay"
)

// The addresses here are only ever handed to fakeNetwork.

func redirect(to string) http.HandlerFunc {
	return func(w http.ResponseWriter, q *http.Request) { http.Redirect(w, q, to, http.StatusFound) }
}

func (r *testFinder) expectDials(expected ...string) {
	r.tb.Helper()
	if got := slices.Compact(slices.Clone(r.network.dials)); !slices.Equal(got, expected) {
		r.tb.Fatalf("dialled %q, expected %q", got, expected)
	}
}

func TestANameWithAnyPrivateAddressNeverReachesTheDialer(t *testing.T) {
	for _, private := range []string{"127.0.0.1", "10.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "::1", "fd00::1", "::ffff:192.168.0.1", "64:ff9b::a00:1"} {
		r := newTestFinder(t, "")
		r.cfg.Checks.Enabled = true
		r.use(sourceConfig{URL: "http://a.org"})
		r.network.answers["a.org"] = []string{"11.0.0.1", private}
		r.storeNote(1, "wss://a.org")
		if c := r.runCycle()[0].Check; c == nil || c.Reachable || !strings.Contains(c.Error, "private or reserved") {
			t.Errorf("%s: got %+v", private, c)
		}
		r.expectFailures("refused", 1)
		r.expectDials()
	}
}

func TestTheDialerIsGivenTheCheckedAddressesInTurnAndNoProxy(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://proxy.example.org:3128")
	r := newTestFinder(t, "")
	r.network.publish("api.org", "11.0.0.2:80", r.serve(false, answer(`["wss://a.org"]`)).Listener.Addr().String())
	r.network.answers["api.org"] = []string{"2a00::1", "::ffff:11.0.0.2"}
	r.use(sourceConfig{URL: "http://api.org"})
	r.expectCandidates("wss://a.org 0")
	r.expectDials("[2a00::1]:80", "11.0.0.2:80")
	if !slices.Equal(r.network.lookups, []string{"api.org"}) {
		t.Errorf("looked up %q", r.network.lookups)
	}
}

func TestARedirectIsGuardedLikeTheFirstRequest(t *testing.T) {
	for _, to := range []string{"http://10.0.0.1/", "http://inner.org/", "http://localhost/", "http://[::1]/", "http://abc.onion/", "http://ABC.I2P./"} {
		r := newTestFinder(t, "")
		r.cfg.Checks.Enabled = true
		r.network.publish("a.org", "11.0.0.1:80", r.serve(false, redirect(to)).Listener.Addr().String())
		r.network.answers["inner.org"] = []string{"192.168.0.1"}
		r.use(sourceConfig{URL: "http://a.org", AllowInsecure: true, AllowPrivate: true})
		r.storeNote(1, "ws://a.org")
		if c := r.runCycle()[0].Check; !strings.Contains(c.Error, "address refused") {
			t.Errorf("%s: got %+v", to, c)
		}
		r.expectFailures("refused", 1)
		r.expectDials("11.0.0.1:80")
	}
}

func TestARedirectToAPublicHostIsFollowedWithoutTheToken(t *testing.T) {
	r := newTestFinder(t, "")
	r.network.publish("b.org", "11.0.0.1:80", r.serve(false, func(w http.ResponseWriter, q *http.Request) {
		if q.Referer() != "" || q.Header.Get("Authorization") != "" {
			t.Errorf("got %v", q.Header)
		}
		answer(`["wss://a.org"]`)(w, q)
	}).Listener.Addr().String())
	r.use(sourceConfig{URL: "http://me:secret@" + r.serve(false, redirect("http://b.org")).Listener.Addr().String() + "/?key=secret"})
	r.expectCandidates("wss://a.org 0")
}

func TestARedirectMayLeaveTLSOnlyIfInsecure(t *testing.T) {
	next, via := httptest.NewRequest(http.MethodGet, "http://a.org", nil), httptest.NewRequest(http.MethodGet, "https://a.org", nil)
	for _, insecure := range []bool{false, true} {
		if err := (guard{}).newClient(1, insecure).CheckRedirect(next, []*http.Request{via}); errors.Is(err, errRefused) == insecure {
			t.Errorf("insecure=%v: %v", insecure, err)
		}
	}
}

func TestAnOperatorsOwnSourceMayBePrivateButItsNeighboursMayNot(t *testing.T) {
	r := newTestFinder(t, "")
	inner := r.serve(false, answer(`["wss://a.org"]`))
	r.use(sourceConfig{URL: r.serve(false, redirect(inner.URL)).URL})
	r.expectCandidates()
	r.expectFailures("refused", 1)

	r.network.publish("list.internal", "10.0.0.1:80", inner.Listener.Addr().String())
	r.network.publish("link.internal", "169.254.0.1:80", inner.Listener.Addr().String())
	r.use(sourceConfig{URL: "http://list.internal"}, sourceConfig{URL: "http://link.internal", AllowPrivate: true})
	r.expectCandidates()
	r.expectFailures("refused", 2)

	r.use(sourceConfig{URL: "http://list.internal", AllowPrivate: true})
	r.expectCandidates("wss://a.org 0")
}

func TestOverlayRelaysAreLabelledAndNeverLookedUp(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.Checks.Enabled = true
	r.restart()
	r.storeNote(1, "ws://a.onion", "ws://b.b32.i2p", "ws://c.loki")
	var networks []Network
	for _, c := range r.runCycle() {
		if networks = append(networks, c.Network); c.Check != nil {
			t.Errorf("%s was checked", c.URL)
		}
	}
	if !slices.Equal(networks, []Network{tor, i2p, lokinet}) || len(r.network.lookups) > 0 {
		t.Errorf("got %v after looking up %q", networks, r.network.lookups)
	}
	r.expectDials()
}

func TestTheBestCandidatesAreProbedOnceInEachCooldown(t *testing.T) {
	r := newTestFinder(t, "")
	relay := mockrelay.Start(t, mockrelay.Options{Sync: true, Info: nostr.RelayInfo{Name: strings.Repeat("n", 1000), PubKey: "operator"}})
	r.network.publish("good.org", "11.0.0.1:80", relay.Addr())
	r.cfg.Checks.Enabled, r.cfg.Checks.Top = true, 1
	r.restart()
	r.storeNote(1, "ws://good.org", "ws://also.org")
	r.storeNote(2, "ws://good.org")
	r.runCycle()
	r.restart()
	got := r.runCycle()
	if c := got[0].Check; c == nil || !c.Reachable || !c.Feed || !c.Sync || len(c.Info.Name) != maxText || c.Info.PubKey != "" || got[1].Check != nil {
		t.Fatalf("got %+v and %+v", c, got[1].Check)
	}
	r.expectCount("probes", r.metrics.checks.WithLabelValues("readable"), 0)
	r.advanceClock(24 * time.Hour)
	r.runCycle()
	r.expectCount("probes", r.metrics.checks.WithLabelValues("readable"), 1)
	r.expectDials("11.0.0.1:80")
}
