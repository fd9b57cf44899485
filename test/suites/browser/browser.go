// Package browser runs headless Chromium for tests of pages served on loopback.
package browser

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/perch/perch/test/fixture"
)

const (
	// stepTimeout bounds one step. It is long because a cold start on a busy machine is slow.
	stepTimeout  = 90 * time.Second
	pollInterval = 20 * time.Millisecond
)

// Page is one tab of a browser that lasts as long as the test.
// Its methods fail the test on any error.
type Page struct {
	t   testing.TB
	ctx context.Context
}

// Open starts Chromium and loads url. The browser can reach 127.0.0.1 and localhost only.
func Open(t testing.TB, url string) *Page {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(fixture.FindProgram(t, "chromium", "chromium-browser", "google-chrome")),
		chromedp.DisableGPU,
		chromedp.WindowSize(1280, 900),
		chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true),
		// The rule applies to literal addresses as well as to names.
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
		// Chromium refuses to start as root with its sandbox.
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
	)
	allocator, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stopBrowser)
	ctx, closeTab := chromedp.NewContext(allocator)
	t.Cleanup(closeTab)

	// The browser lives as long as the context of its first action, so that one has no deadline.
	watchdog := time.AfterFunc(stepTimeout, closeTab)
	defer watchdog.Stop()
	if err := chromedp.Do(ctx); err != nil {
		t.Fatalf("starting Chromium: %v", err)
	}
	page := &Page{t: t, ctx: ctx}
	page.Navigate(url)
	return page
}

// Navigate loads url in the tab.
func (p *Page) Navigate(url string) {
	p.t.Helper()
	Run(p, "loading "+url, chromedp.Navigate(url))
}

// Click clicks the element that a CSS selector finds.
func (p *Page) Click(selector string) {
	p.t.Helper()
	Run(p, "clicking "+selector, chromedp.Click(chromedp.CSS(selector)))
}

// Type sends keystrokes to the element that a CSS selector finds.
func (p *Page) Type(selector, text string) {
	p.t.Helper()
	Run(p, "typing into "+selector, chromedp.SendKeys(chromedp.CSS(selector), text))
}

// Wait returns once a JavaScript expression is truthy.
func (p *Page) Wait(expression string) {
	p.t.Helper()
	for deadline := time.Now().Add(stepTimeout); !Eval[bool](p, "Boolean("+expression+")"); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			p.t.Fatalf("still false: %s\nThe page says:\n%s", expression, Eval[string](p, "document.body.innerText"))
		}
	}
}

// Screenshot returns the whole page as a PNG.
func (p *Page) Screenshot() []byte {
	p.t.Helper()
	return Run(p, "taking a screenshot", chromedp.FullScreenshot(100))
}

// Eval returns the value of a JavaScript expression, after awaiting it if it is a promise.
func Eval[T any](p *Page, expression string) T {
	p.t.Helper()
	return Run(p, "evaluating "+expression, chromedp.Evaluate[T](expression, chromedp.EvalAwaitPromise))
}

// Run performs any chromedp action; doing names it in a failure.
func Run[T any](p *Page, doing string, action chromedp.Action[T]) T {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, stepTimeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	if err != nil {
		p.t.Fatalf("%s: %v", doing, err)
	}
	return result
}
