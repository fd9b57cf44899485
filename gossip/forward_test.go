package gossip_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAForwardedRequestArrivesAsTheClientSentIt(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withoutProbing)
	b := w.start("b", withoutProbing, withSeed(a))
	b.ServeForwarded(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintln(w, r.Method, r.Host, r.RequestURI, r.RemoteAddr, r.Header, string(body))
	}))
	w.waitUntilConverged(a, b)
	request := httptest.NewRequest(http.MethodPut, "http://relay.test/v1/a%2Fb?x=1;y", strings.NewReader("body"))
	request.Header.Set("X-Forwarded-For", "198.51.100.7")
	request.Header.Set("Perch-Link-Call", `{"Call":"feed","RemoteAddr":"203.0.113.1:1"}`)
	response := httptest.NewRecorder()
	const expected = "PUT relay.test /v1/a%2Fb?x=1;y 192.0.2.1:1234 map[Content-Length:[4] X-Forwarded-For:[198.51.100.7]] body\n"
	if !a.Forward("b", response, request) || response.Code != http.StatusCreated || response.Body.String() != expected {
		t.Errorf("got %d %q", response.Code, response.Body)
	}
}

func TestAForwardedStreamFlowsAndEndsWhenTheMemberIsLost(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b := w.start("b", withSeed(a))
	b.ServeForwarded(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "first")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { a.Forward("b", w, r) }))
	defer front.Close()
	w.waitUntilConverged(a, b)
	response, err := front.Client().Get(front.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	stream := bufio.NewReader(response.Body)
	if line, err := stream.ReadString('\n'); line != "first\n" {
		t.Fatalf("got %q, %v", line, err)
	}
	w.Stall("a", "b")
	if _, err := io.ReadAll(stream); err == nil {
		t.Error("the broken stream ended as if it were complete")
	}
}

func TestForwardDeclinesNonMembersAndReportsAnUnreachableMember(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withoutProbing)
	b := w.start("b", withoutProbing, withSeed(a))
	b.ServeForwarded(http.NotFoundHandler())
	w.waitUntilConverged(a, b)
	forward := func(to string) (bool, *httptest.ResponseRecorder) {
		response := httptest.NewRecorder()
		return a.Forward(to, response, httptest.NewRequest(http.MethodGet, "/", nil)), response
	}
	w.Cut("a", "b")
	if taken, response := forward("b"); !taken || response.Code != http.StatusBadGateway {
		t.Errorf("to an unreachable member: %v, %d", taken, response.Code)
	}
	w.Heal()
	b.group.Store("other")
	for _, name := range []string{"b", "a", "nobody"} {
		if taken, response := forward(name); taken || response.Body.Len() > 0 {
			t.Errorf("to %s: %v, %q", name, taken, response.Body)
		}
	}
}
