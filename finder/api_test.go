package finder

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// serve starts a server that the testFinder's dialer will connect to.
func (r *testFinder) serve(secure bool, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	if secure {
		server.StartTLS()
	} else {
		server.Start()
	}
	r.tb.Cleanup(server.Close)
	address := server.Listener.Addr().String()
	r.network.routes[address] = address
	return server
}

func answer(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

func (r *testFinder) use(sources ...sourceConfig) {
	r.cfg.API.Sources = sources
	r.restart()
}

func (r *testFinder) expectFailures(reason string, expected int) {
	r.tb.Helper()
	r.expectCount(reason, r.metrics.apiFailures.WithLabelValues(reason), expected)
}

func TestAnExpressionPicksRelaysOutOfAResponse(t *testing.T) {
	for expression, body := range map[string]string{
		"":               `["wss://A.org/", "wss://a.org", 7, null, "ws://10.0.0.1", "https://b.org"]`,
		"data[*].url":    `{"data": [{"url": "wss://a.org"}, {}]}`,
		"keys(@)":        `{"wss://a.org": 1}`,
		"relay":          `{"relay": "wss://a.org"}`,
		"relays.*":       `{"relays": {"someone": ["wss://a.org"]}}`,
		"[?online].href": `[{"href": "wss://a.org", "online": true}, {"href": "wss://b.org"}]`,
	} {
		r := newTestFinder(t, "")
		r.use(sourceConfig{URL: r.serve(false, answer(body)).URL, Expression: expression})
		r.expectCandidates("wss://a.org 0")
	}
}

func TestTheCooldownHoldsAcrossARestartUntilTheSourceIsRemoved(t *testing.T) {
	r := newTestFinder(t, t.TempDir())
	source := sourceConfig{URL: r.serve(false, answer(`["wss://a.org"]`)).URL}
	r.use(source)
	r.runCycle()
	r.restart()
	r.advanceClock(23 * time.Hour)
	r.expectCandidates("wss://a.org 0")
	r.expectCount("queried", r.metrics.queried, 0)
	r.advanceClock(time.Hour)
	r.runCycle()
	r.expectCount("queried", r.metrics.queried, 1)

	r.use()
	r.runCycle()
	r.use(source)
	r.runCycle()
	r.expectCount("queried", r.metrics.queried, 1)
}

func TestADisabledSourceIsNotAsked(t *testing.T) {
	r := newTestFinder(t, "")
	url := r.serve(false, answer(`["wss://a.org"]`)).URL
	r.use(sourceConfig{URL: url, Enabled: new(false)})
	r.expectCandidates()
	r.cfg.API.Enabled = false
	r.use(sourceConfig{URL: url})
	r.expectCandidates()
}

func TestABadSourceIsLoggedCountedAndRetriedWhileTheOthersGoOn(t *testing.T) {
	for reason, handler := range map[string]http.HandlerFunc{
		"status":     http.NotFound,
		"not_json":   answer(`["wss://b.org"`),
		"expression": answer(`{"error": "try later"}`),
		"connection": func(w http.ResponseWriter, q *http.Request) { http.Redirect(w, q, q.RequestURI, http.StatusFound) },
		"timeout": func(w http.ResponseWriter, q *http.Request) {
			w.(http.Flusher).Flush()
			<-q.Context().Done()
		},
		"too_large": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			packed := gzip.NewWriter(w)
			defer packed.Close()
			_, _ = io.WriteString(packed, `["wss://b.org"]`+strings.Repeat(" ", 2000))
		},
	} {
		t.Run(reason, func(t *testing.T) {
			r := newTestFinder(t, "")
			r.cfg.API.MaxResponseSize = 1000
			bad := sourceConfig{URL: r.serve(false, handler).URL + "/?key=secret"}
			if reason == "timeout" {
				bad.Timeout = Duration(50 * time.Millisecond)
			}
			r.use(bad, sourceConfig{URL: r.serve(false, answer(`["wss://a.org"]`)).URL + "/?key=secret"})
			r.expectCandidates("wss://a.org 0")
			r.runCycle()
			r.expectFailures(reason, 2)
			r.expectCount("queried", r.metrics.queried, 3)
			if all := fmt.Sprint(&r.logs, r.Candidates(), r.readState()); !strings.Contains(all, "reason="+reason) || strings.Contains(all, "secret") {
				t.Error(all)
			}
		})
	}
}

func TestOneSourceFillsHalfTheListAtMost(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.MaxCandidates = 4
	body, _ := json.Marshal(newURLs("r", 10))
	r.use(sourceConfig{URL: r.serve(false, answer(string(body))).URL})
	r.storeNote(1, "wss://z.org")
	r.expectCandidates("wss://z.org 1", "wss://r0.example.org 0", "wss://r1.example.org 0")
	r.expectCount("dropped", r.metrics.dropped[dropSourceQuota], 8)
}

func TestAnUntrustedCertificateNeedsAllowInsecure(t *testing.T) {
	r := newTestFinder(t, "")
	url := r.serve(true, answer(`["wss://a.org"]`)).URL
	r.use(sourceConfig{URL: url})
	r.expectCandidates()
	r.use(sourceConfig{URL: url, AllowInsecure: true})
	r.expectCandidates("wss://a.org 0")
}

func TestACycleStoppedDuringTheRequestDelayKeepsWhatItFound(t *testing.T) {
	r := newTestFinder(t, "")
	r.cfg.API.RequestDelay = Duration(time.Hour)
	r.use(sourceConfig{URL: r.serve(false, answer(`["wss://a.org"]`)).URL}, sourceConfig{URL: r.serve(false, answer(`["wss://b.org"]`)).URL})
	// In the bubble, time passes only once the cycle has nothing to do but wait.
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		time.AfterFunc(59*time.Minute, stop)
		if err := r.Cycle(ctx); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v", err)
		}
	})
	r.expectCount("queried", r.metrics.queried, 1)
	r.restart()
	r.expectCandidates("wss://a.org 0", "wss://b.org 0")
	r.expectCount("queried", r.metrics.queried, 1)
}
