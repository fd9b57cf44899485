package browser_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/browser"
	"github.com/perch/perch/test/testclient"
)

func TestEventSourceOnAnotherOriginRetriesAfterARefusalAndResumesAfterADrop(t *testing.T) {
	t.Parallel()
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "<!doctype html><title>app</title>")
	}))
	t.Cleanup(app.Close)
	page := browser.Open(t, app.URL)
	config := harness.NewConfig()
	config.Limits.MaxConnections = 1
	node := harness.StartEmbedded(t, config)
	node.Serve(handlers.New(node.Node, handlers.Config{}))
	api := testclient.NewHTTP(t, node.HTTP.URL)
	publish := func(createdAt int64, content string) {
		api.Post("/v1/events", fixture.Event(alice, 1, createdAt, content).JSON).Expect(http.StatusOK)
	}
	const specialCharacters = "\x01\u2028<&🦜\r\n\nevent: eose\ndata: {}\n\n\"\\"
	publish(1, specialCharacters)
	// The channel occupies the only connection slot.
	channel := api.Open(http.MethodGet, "/v1/channel", nil)
	defer channel.Body.Close()

	browser.Eval[bool](page, fmt.Sprintf(`
		window.seen = [];
		window.source = new EventSource(%q);
		source.onmessage = (m) => seen.push(JSON.parse(m.data).content);
		for (const type of ["unavailable", "reset", "eose"]) source.addEventListener(type, () => seen.push(type));
		true`, api.URL+"/v1/stream?kinds=1"))
	page.Wait(`seen.includes("unavailable")`)
	node.UpdateConfig(func(c *edge.Config) { c.Limits.MaxConnections = 10 })
	page.Wait(`seen.includes("eose")`)

	node.Server.CloseClientConnections()
	publish(2, "while away")
	page.Wait(`seen.includes("while away")`)

	actual := browser.Eval[[]string](page, `seen.filter((s) => s !== "unavailable")`)
	if expected := []string{specialCharacters, "eose", "while away"}; !slices.Equal(actual, expected) {
		t.Errorf("the page saw %q, expected %q", actual, expected)
	}
}
