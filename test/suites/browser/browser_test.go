package browser_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/perch/perch/test/suites/browser"
)

func TestTheBrowserResolvesNoNameButLocalhost(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", "*")
		_, _ = io.WriteString(w, "<!doctype html><title>here</title>")
	}))
	t.Cleanup(server.Close)
	page := browser.Open(t, server.URL)

	// Left to itself, Chromium resolves every name under .localhost to this same server.
	for host, expected := range map[string]bool{"localhost": true, "other.localhost": false} {
		url := strings.Replace(server.URL, "127.0.0.1", host, 1)
		if actual := browser.Eval[bool](page, fmt.Sprintf("fetch(%q).then(r => r.ok, () => false)", url)); actual != expected {
			t.Errorf("reached %s: %v, expected %v", host, actual, expected)
		}
	}
}
