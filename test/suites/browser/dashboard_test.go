package browser_test

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/finder"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/suites/browser"
)

const (
	markup   = `<img src=x onerror="window.ran=1"><script>window.ran=1</script>`
	baseTime = 1_700_000_000
	token    = "correct-horse-battery"
)

var alice, bob = fixture.Key(1), fixture.Key(2)

// startEdge starts an edge whose archive stores events.
func startEdge(t *testing.T, events ...*nostr.Event) *harness.Embedded {
	t.Helper()
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	archive.Add(events...)
	return harness.StartEmbedded(t, harness.NewConfig(archive.URL()))
}

func startStandalone(t *testing.T) *harness.Embedded {
	return harness.StartEmbedded(t, harness.NewConfig())
}

func newAdminHandler(node *harness.Embedded, config handlers.AdminConfig) http.Handler {
	config.Node, config.Gatherer, config.Listen = node.Node, node.Registry, cmp.Or(config.Listen, node.Server.Listener.Addr())
	return fixture.Must(handlers.NewAdmin(config))
}

// serveAdmin listens on loopback regardless of config.Listen.
func serveAdmin(node *harness.Embedded, config handlers.AdminConfig) *harness.Embedded {
	return node.Serve(newAdminHandler(node, config))
}

func formatAuthorFilter(key *nostr.SecretKey) string {
	return `{"authors":["` + key.PubKey().String() + `"]}`
}

type screen struct {
	name          string
	width, height int64
}

func listScreens() []screen { return []screen{{"desktop", 1280, 800}, {"phone", 360, 780}} }

func emulateScreen(page *browser.Page, s screen, scheme string) {
	browser.Run(page, "resizing", chromedp.EmulateViewport(s.width, s.height))
	browser.Run(page, "choosing a scheme", chromedp.Func(func(ctx context.Context, target *chromedp.Target) error {
		_, err := cdp.Call(ctx, target, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
		})
		return err
	}))
}

// waitForText waits until an element is visible and contains all the substrings.
func waitForText(page *browser.Page, selector string, substrings ...string) {
	for _, substring := range substrings {
		page.Wait(fmt.Sprintf(`(e => e?.checkVisibility() && e.innerText.includes(%q))(document.querySelector(%q))`, substring, selector))
	}
}

func setValue(page *browser.Page, selector, text string) {
	browser.Eval[string](page, fmt.Sprintf(`document.querySelector(%q).value = %q`, selector, text))
}

func TestTheDashboardInABrowser(t *testing.T) {
	// Starting the browser is the slow part, so the scenarios share one.
	page := browser.Open(t, "about:blank")
	for _, scenario := range []func(*testing.T, *browser.Page){
		testChartsExplainAndPurge, testEscapingAndLayout, testActionsRequireToken,
		testOutageBanner, testCrossSitePurgeIsRejected, testRatesAndQuantiles,
	} {
		scenario(t, page)
	}
}

func testChartsExplainAndPurge(t *testing.T, page *browser.Page) {
	s := serveAdmin(startEdge(t, fixture.Event(alice, 1, baseTime, "first"), fixture.Event(alice, 1, baseTime+1, "second")), handlers.AdminConfig{})
	page.Navigate(s.HTTP.URL)
	waitForText(page, "#archives", "ws://127.0.0.1", "live feed")
	waitForText(page, "#members", "not in a cluster")
	setValue(page, "#filter", formatAuthorFilter(alice))
	page.Click("#run")
	waitForText(page, "#explain-result", "miss 2 events", "not covered", "first", "second")
	for range 3 {
		page.Click("#run")
		waitForText(page, "#explain-result", "hit 2 events")
	}
	waitForText(page, "#hit-rate .headline", "75%")
	waitForText(page, "#spared-events .headline", "6")
	page.Wait(`document.querySelector("#queries .line").getAttribute("d").startsWith("M")`)

	setValue(page, "#filter", `{"kinds":"one"}`)
	page.Click("#run")
	waitForText(page, "#explain-result .problem", "kinds")

	setValue(page, "#targets", bob.PubKey().String())
	page.Click("#purge-authors")
	waitForText(page, "#purge-result", "Purged 0 events")
	page.Click("#purge-everything")
	page.Click("#confirm-no")
	page.Click("#purge-everything")
	if s.Status().Store.Events != 2 {
		t.Errorf("the cache holds %d events before the purge was confirmed, expected 2", s.Status().Store.Events)
	}
	page.Click("#confirm-yes")
	waitForText(page, "#purge-result", "Purged 2 events")
}

func testEscapingAndLayout(t *testing.T, page *browser.Page) {
	untrustedText := markup + strings.Repeat("W", 200) + "\u202e"
	info := nostr.RelayInfo{Name: untrustedText}
	archive := mockrelay.Start(t, mockrelay.Options{Info: info})
	archive.Add(fixture.Event(alice, 1, baseTime, untrustedText, []string{"t", untrustedText}))
	s := serveAdmin(harness.StartEmbedded(t, harness.NewConfig(archive.URL())), handlers.AdminConfig{
		Members: func() []gossip.Member { return []gossip.Member{{Name: untrustedText, Address: untrustedText, Lag: 42}} },
		Candidates: func() []finder.Candidate {
			return []finder.Candidate{{URL: untrustedText, Check: &finder.Check{Report: archiveclient.Report{Info: &info, Error: untrustedText}}}}
		},
	})
	page.Navigate(s.HTTP.URL)
	page.Click("#run")
	for _, selector := range []string{"#archives", "#members", "#candidates code", "#candidates .problem", "#explain-result .content"} {
		waitForText(page, selector, markup)
	}
	waitForText(page, "#members", "lag\u00a042")
	if browser.Eval[bool](page, `Boolean(window.ran || document.querySelector("main img, main script"))`) {
		t.Error("untrusted text was parsed as markup")
	}
	if !browser.Eval[bool](page, `(() => { try { document.createElement("p").innerHTML = "x"; return false } catch { return true } })()`) {
		t.Error("the page's policy lets a string be parsed as markup")
	}
	for _, screen := range listScreens() {
		backgrounds := map[string]bool{}
		for _, scheme := range []string{"light", "dark"} {
			emulateScreen(page, screen, scheme)
			backgrounds[browser.Eval[string](page, `getComputedStyle(document.body).backgroundColor`)] = true
		}
		if len(backgrounds) != 2 {
			t.Errorf("%s: light and dark look alike", screen.name)
		}
		if width := browser.Eval[int64](page, `document.documentElement.scrollWidth`); width > screen.width {
			t.Errorf("%s: the page is %d wide on a screen of %d", screen.name, width, screen.width)
		}
	}
}

func testActionsRequireToken(t *testing.T, page *browser.Page) {
	page.Navigate(serveAdmin(startStandalone(t), handlers.AdminConfig{Token: token}).HTTP.URL)
	page.Click("#run")
	waitForText(page, "#explain-result", "token is missing or wrong")
	page.Type("#token", token)
	page.Click("#run")
	waitForText(page, "#explain-result", "hit 0 events", "its own archive")

	page.Navigate(serveAdmin(startEdge(t), handlers.AdminConfig{Listen: &net.TCPAddr{IP: net.IPv6unspecified, Port: 7448}}).HTTP.URL)
	waitForText(page, "#actions-off", "--admin-token")
	page.Wait(`document.querySelector("#run").matches(":disabled")`)
}

func testOutageBanner(t *testing.T, page *browser.Page) {
	s := startStandalone(t)
	handler := newAdminHandler(s, handlers.AdminConfig{})
	var isDown atomic.Bool
	s.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isDown.Load() {
			panic(http.ErrAbortHandler)
		}
		handler.ServeHTTP(w, r)
	}))
	page.Navigate(s.HTTP.URL)
	waitForText(page, "#store", "Store size")
	if browser.Eval[bool](page, `document.querySelector("#purge").checkVisibility()`) {
		t.Error("a standalone node offers a purge")
	}
	isDown.Store(true)
	waitForText(page, "#outage", "not answering")
	isDown.Store(false)
	waitForText(page, "#liveness", "live")
	page.Wait(`document.querySelector("#outage").hidden`)
}

func testCrossSitePurgeIsRejected(t *testing.T, page *browser.Page) {
	s := serveAdmin(startEdge(t, fixture.Event(alice, 1, baseTime, "kept")), handlers.AdminConfig{})
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK)
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<p>another site") }))
	defer other.Close()
	page.Navigate(other.URL)
	browser.Eval[bool](page, fmt.Sprintf(
		`fetch(%q, {method: "POST", mode: "no-cors", body: '{"everything":true}'}).then(() => true, () => false)`, s.HTTP.URL+"/purge"))
	s.HTTP.Get("/status").Expect(http.StatusOK, `"admin_cross_site":1`)
	if s.Status().Store.Events != 1 {
		t.Error("another site's page purged the cache")
	}
}

func testRatesAndQuantiles(t *testing.T, page *browser.Page) {
	page.Navigate(serveAdmin(startStandalone(t), handlers.AdminConfig{}).HTTP.URL)
	actual := browser.Eval[map[string]float64](page, `import("/dashboard/history.js").then(({History}) => {
		const status = (started, uptime_seconds, hit, miss, quick, slow) => ({
			started, uptime_seconds, store: {evictions: 3 * miss},
			traffic: {queries: {hit, miss}, refusals: {}, latency: [{seconds: 1, count: quick}, {seconds: 3, count: slow}]},
		});
		const history = new History();
		history.add(status("first", 10, 5, 5, 10, 10));
		history.add(status("first", 12, 85, 25, 35, 110));
		history.add(status("second", 20, 1, 0, 1, 1));
		const [, {hitRate, queries, median, evictions}, restarted] = history.points;
		return {hitRate, queries, median, evictions, afterRestart: restarted.queries ?? -1};
	})`)
	for name, expected := range map[string]float64{"hitRate": 0.8, "queries": 50, "median": 1 + 2.0/3, "evictions": 30, "afterRestart": -1} {
		if math.Abs(actual[name]-expected) > 1e-9 {
			t.Errorf("%s is %v, expected %v", name, actual[name], expected)
		}
	}
}
