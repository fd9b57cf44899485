package browser_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/perch/perch/client"
	"github.com/perch/perch/examples/page"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/browser"
)

// startExample runs examples/embed, and routes link to it. stop expects a clean exit.
func startExample(t *testing.T, binary string, link *harness.Link) (stop func()) {
	cmd := exec.CommandContext(t.Context(), binary, "-listen", "127.0.0.1:0")
	cmd.Stderr = t.Output()
	stdout := fixture.Must(cmd.StdoutPipe())
	fixture.Check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	var pageURL string
	fixture.Must(fmt.Fscanf(stdout, "Open %s", &pageURL))
	link.Connect(fixture.Must(url.Parse(pageURL)).Host)
	return func() {
		fixture.Check(t, cmd.Process.Signal(syscall.SIGTERM))
		fixture.Check(t, cmd.Wait())
	}
}

func TestThePageFollowsNotesThroughTheEmbeddedNodeAndAcrossItsRestart(t *testing.T) {
	binary, link := filepath.Join(t.TempDir(), "embed"), harness.NewLink(t, "")
	fixture.Check(t, harness.Build("./examples/embed", binary))
	stop := startExample(t, binary, link)
	node := client.Client{URL: "http://" + link.Addr, HTTP: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	publish := func(createdAt int64, content, hashtag string) {
		t.Helper()
		if err := node.Publish(t.Context(), fixture.Event(fixture.Key(1), 1, createdAt, content, []string{"t", hashtag})); err != nil {
			t.Fatal(err)
		}
	}
	const markup = "<b>stays text</b>\n\ndata: and so does this"
	publish(1, markup, "birds")

	tab := browser.Open(t, node.URL+"/notes/")
	expectNotes := func(expected ...string) {
		t.Helper()
		fixture.WaitUntil(t, "the page shows "+expected[0], func() bool {
			return slices.Equal(expected, browser.Eval[[]string](tab, `[...document.querySelectorAll("li p")].map((p) => p.textContent)`))
		})
		tab.Wait(`document.querySelector("#status").textContent === "Live"`)
	}
	expectNotes(markup)
	publish(2, "live", "fish")
	expectNotes("live", markup)

	tab.Type("#hashtag", "#Birds")
	tab.Click("button")
	expectNotes(markup)
	publish(3, "another fish", "fish")
	publish(4, "another bird", "birds")
	expectNotes("another bird", markup)

	stop()
	stop = startExample(t, binary, link)
	publish(5, "after the restart", "birds")
	expectNotes("after the restart")

	// The same page, served from another origin.
	otherOrigin := httptest.NewServer(http.FileServerFS(page.Files))
	t.Cleanup(otherOrigin.Close)
	publish(6, "one more fish", "fish")
	tab.Navigate(otherOrigin.URL + "/?node=" + node.URL)
	expectNotes("one more fish", "after the restart")
	tab.Type("#hashtag", "fish")
	tab.Click("button")
	expectNotes("one more fish")
	stop()
}
