package admin_test

import (
	"bytes"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/perch/perch/handlers/internal/admin"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

func listReadRoutes() []string {
	return []string{"GET /", "GET /dashboard/main.js", "GET /metrics", "GET /status", "GET /candidates"}
}

// listActionRoutes maps each route to a body that it accepts.
func listActionRoutes() map[string]string {
	return map[string]string{
		"POST /purge": `{"everything":true}`, "POST /explain": `{"limit":1}`,
		"GET /debug/pprof/": "", "GET /debug/pprof/heap": "", "GET /debug/pprof/trace?seconds=0.01": "",
	}
}

func newWildcardAddr() net.Addr { return &net.TCPAddr{IP: net.IPv6unspecified, Port: 7448} }

func TestWhoMayActDependsOnTheAddressAndTheToken(t *testing.T) {
	for name, c := range map[string]struct {
		cfg           admin.Config
		without, with int
	}{
		"loopback":                  {admin.Config{}, http.StatusOK, http.StatusOK},
		"loopback with a token":     {admin.Config{Token: token}, http.StatusUnauthorized, http.StatusOK},
		"every address":             {admin.Config{Listen: newWildcardAddr()}, http.StatusForbidden, http.StatusForbidden},
		"a private address":         {admin.Config{Listen: &net.TCPAddr{IP: net.IPv4(10, 0, 0, 1)}}, http.StatusForbidden, http.StatusForbidden},
		"every address and a token": {admin.Config{Listen: newWildcardAddr(), Token: token}, http.StatusUnauthorized, http.StatusOK},
	} {
		t.Run(name, func(t *testing.T) {
			s := serveAdmin(startEdge(t), c.cfg)
			for _, route := range listReadRoutes() {
				requestRoute(s, route, "").Expect(http.StatusOK)
			}
			for route, body := range listActionRoutes() {
				for _, wrong := range []string{"", "Bearer", "Bearer " + token[1:], "Bearer " + token + "x", "Basic " + token, token} {
					if c.without != http.StatusOK || wrong == "" {
						requestRoute(s, route, body, "Authorization", wrong).Expect(c.without).ExpectAbsent(token[1:])
					}
				}
				requestRoute(s, route, body, "Authorization", "Bearer "+token).Expect(c.with)
			}
			if c.without != http.StatusOK {
				s.HTTP.Get("/debug/pprof/profile?seconds=1&token=" + token).Expect(c.without)
			}
		})
	}
}

func TestOtherSitesAndForeignHostsAreRefusedOnEveryRoute(t *testing.T) {
	s := serveAdmin(startEdge(t), admin.Config{})
	routes := listActionRoutes()
	for _, route := range listReadRoutes() {
		routes[route] = ""
	}
	for route, body := range routes {
		requestRoute(s, route, body, "Sec-Fetch-Site", "cross-site").Expect(http.StatusForbidden, "other sites")
		requestRoute(s, route, body, "Sec-Fetch-Site", "same-site").Expect(http.StatusForbidden, "other sites")
		requestRoute(s, route, body, "Origin", "http://other.example").Expect(http.StatusForbidden, "other sites")
		requestRoute(s, route, body, "Origin", "null").Expect(http.StatusForbidden, "other sites")
		requestRoute(s, route, body, "Host", "rebound.example", "Sec-Fetch-Site", "same-origin").Expect(http.StatusForbidden, "--admin-host")
		requestRoute(s, route, body, "Origin", s.HTTP.URL).Expect(http.StatusOK)
	}
	s.HTTP.Get("/status").Expect(http.StatusOK, `"admin_cross_site":40`, `"admin_foreign_host":10`)
}

func TestThePortAnswersToAddressesLocalhostAndTheNamesItWasGiven(t *testing.T) {
	s := serveAdmin(startStandalone(t), admin.Config{Hosts: []string{"Perch.internal", "other.internal:7448"}})
	for _, host := range []string{"localhost:9000", "LOCALHOST", "[::1]:7448", "[::1]", "10.1.2.3:7448", "perch.internal.:80", "other.internal"} {
		s.HTTP.Get("/status", "Host", host).Expect(http.StatusOK)
	}
	for _, host := range []string{"localhost.example", "127.0.0.1.example:7448", "x.perch.internal", "internal"} {
		s.HTTP.Get("/status", "Host", host).Expect(http.StatusForbidden)
	}
}

func TestSettingsThatCannotWorkAreRefusedWithoutBeingQuoted(t *testing.T) {
	s := startStandalone(t)
	for expected, cfg := range map[string]admin.Config{
		"admin token": {Token: token + "\n"},
		"admin host":  {Hosts: []string{"https://user:" + token + "@perch.internal"}},
	} {
		cfg.Node, cfg.Gatherer, cfg.Listen = s.Node, s.Registry, newWildcardAddr()
		if _, err := admin.New(cfg); err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), token) {
			t.Errorf("got %v, expected an error about the %s", err, expected)
		}
	}
}

func TestSecretsReachNoAnswerAndNoLog(t *testing.T) {
	const password = "archive-password"
	archive := startArchive(t)
	var log bytes.Buffer
	s := harness.StartEmbedded(t, harness.NewConfig("ws://user:"+password+"@"+archive.Addr()+"/?key="+password))
	serveAdmin(s, admin.Config{Token: token, Log: slog.New(slog.NewTextHandler(&log, nil))})
	bearer := []string{"Authorization", "Bearer " + token}
	s.HTTP.Post("/explain", `{"kinds":[1]}`, bearer...).Expect(http.StatusOK, archive.Addr()).ExpectAbsent(password)
	s.HTTP.Post("/purge", `{"everything":true}`, bearer...).Expect(http.StatusOK)
	archive.Cut()
	fixture.WaitUntil(t, "the status has last_error", func() bool { return strings.Contains(s.HTTP.Get("/status").Body, `"last_error"`) })
	for _, route := range listReadRoutes() {
		answer := requestRoute(s, route, "", bearer...)
		answer.ExpectAbsent(token)
		answer.ExpectAbsent(password)
	}
	s.HTTP.Get("/debug/pprof/cmdline", bearer...).Expect(http.StatusNotFound).ExpectAbsent(os.Args[0])
	if text := log.String(); !strings.Contains(text, "purged") || strings.Contains(text, token) {
		t.Errorf("the log should tell of the purge, and not of the token: %s", text)
	}
}
