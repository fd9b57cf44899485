package soak_test

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/btcsuite/btcd/btcutil/bech32"

	"github.com/perch/perch/client"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

func TestEdgeWithCorruptCacheStartsEmptyLogsItAndRefills(t *testing.T) {
	t.Parallel()
	archive, notes := startArchiveWithTopics(t, 1, mockrelay.Options{})
	node := harness.StartProcess(t, "--archive", archive.URL())
	ask := func() *testclient.Subscription {
		return connectClient(t, node.URL, "").OpenSubscription(t.Context(), topic(0).newFilter())
	}
	fixture.WaitUntil(t, "the note is cached", func() bool {
		_, err := ask().WaitForResult(fixture.NewContext(t))
		return err == nil && node.GetMetric("perch_store_events") == 1
	})
	node.Restart()
	if eventCount := node.GetMetric("perch_store_events"); eventCount != 1 || strings.Contains(node.ReadLog(), "starts empty") {
		t.Fatalf("an intact cache reopened with %v events:\n%s", eventCount, node.ReadLog())
	}

	node.Stop()
	file := filepath.Join(node.DataDir, "perch.db")
	intact, err := os.ReadFile(file)
	fixture.Check(t, err)
	fixture.Check(t, os.WriteFile(file, append(bytes.Repeat([]byte("junk"), 100), intact...), 0o600))
	archive.Cut()
	node.Launch()
	if eventCount := node.GetMetric("perch_store_events"); eventCount != 0 || !strings.Contains(node.ReadLog(), "starts empty") {
		t.Fatalf("a corrupt cache reopened with %v events:\n%s", eventCount, node.ReadLog())
	}
	if actual, err := ask().WaitForResult(fixture.NewContext(t)); err != nil || actual.IsComplete() {
		t.Fatalf("with no cache and no archive: hints %v and error %v, expected an incomplete answer", actual.Hints.Words(), err)
	}
	archive.Restore()
	sub := ask()
	fixture.WaitUntil(t, "the note is served again", func() bool { return sub.HasEvent(notes[0]) })
}

// listEncodings returns the ways in which Go code is likely to print a secret.
func listEncodings(secret []byte) []string {
	return []string{
		hex.EncodeToString(secret), strings.ToUpper(hex.EncodeToString(secret)), strings.Trim(fmt.Sprintf("%d", secret), "[]"),
		base64.RawStdEncoding.EncodeToString(secret), base64.RawURLEncoding.EncodeToString(secret),
	}
}

func TestKeysAndTokensReachNoLogMetricOrStatusAtDebugLevel(t *testing.T) {
	t.Parallel()
	const adminToken, wrongToken, password, urlToken = "admin-3f9c1e7a5b", "mistyped-8d2b6f", "password-71c4", "query-90e2"
	member, edgeKey, clusterKey := fixture.Key(1), fixture.Scalar(2), fixture.Scalar(3)
	nsec, err := bech32.EncodeFromBase256("nsec", edgeKey[:])
	fixture.Check(t, err)
	secrets := append(listEncodings(edgeKey[:]), listEncodings(clusterKey[:])...)
	secrets = append(secrets, nsec[:len(nsec)-1], adminToken, wrongToken, password, urlToken,
		base64.RawStdEncoding.EncodeToString([]byte("perch:"+password)))
	keyFile := filepath.Join(t.TempDir(), "key")
	fixture.Check(t, os.WriteFile(keyFile, []byte(nsec), 0o600))

	archive := mockrelay.Start(t, mockrelay.Options{Members: []nostr.PubKey{member.PubKey(), fixture.Key(2).PubKey()}})
	archive.Add(topic(0).newNote(member, baseTime, ""))
	flags := []string{
		"--log-level", "debug", "--archive", fmt.Sprintf("ws://perch:%s@%s/?token=%s", password, archive.Addr(), urlToken),
		"--archive-key", keyFile, "--admin-token", adminToken,
		"--gossip-listen", "127.0.0.1:0", "--cluster-key", hex.EncodeToString(clusterKey[:]),
	}
	first := harness.StartProcess(t, flags...)
	second := harness.StartProcess(t, append(flags, "--join", first.GossipAddr)...)
	fixture.WaitUntil(t, "the edges are a cluster", func() bool { return second.GetMetric("perch_cluster_peer_connected") == 1 })

	// Each secret is used, and then made to fail, since errors are what gets logged.
	var shown strings.Builder
	send := func(method, url, token, body string) int {
		response := testclient.NewHTTP(t, url).Do(method, "", body, "Authorization", "Bearer "+token)
		shown.WriteString(response.Body)
		return response.Status
	}
	admin := "http://" + second.AdminAddr
	send(http.MethodPost, admin+"/purge", wrongToken, `{"everything":true}`)
	if status := send(http.MethodPost, admin+"/purge", adminToken, `{"everything":true}`); status != http.StatusOK {
		t.Fatalf("a purge with the admin token got %d", status)
	}
	var token string
	channel, err := (&client.Client{URL: first.HTTP.URL, HTTP: &http.Client{Transport: tokenSpy{&token}}}).OpenChannel(t.Context())
	fixture.Check(t, err)
	defer channel.Close()
	_, _ = channel.Query(t.Context(), topic(0).newFilter()) // an anonymous client may be refused
	_, secret, found := strings.Cut(token, ".")
	if !found {
		t.Fatalf("the channel's token is %q", token)
	}
	secrets = append(secrets, secret)
	useChannel := func() {
		send(http.MethodPost, second.HTTP.URL+"/v1/channel/query", token, `{"kinds":[1]}`)
		send(http.MethodPost, second.HTTP.URL+"/v1/channel/query", token+"x", `{"kinds":`)
	}
	useChannel()
	first.Kill()
	useChannel()

	archive.Cut()
	fixture.WaitUntil(t, "the archive is known to be down", func() bool { return second.GetMetric("perch_archive_up") == 0 })
	send(http.MethodPost, second.HTTP.URL+"/v1/events", "", topic(1).newNote(member, baseTime, "").JSON)
	second.Reload()
	fixture.Check(t, os.WriteFile(keyFile, []byte(nsec[:len(nsec)-1]+"!"), 0o600))
	second.Signal(syscall.SIGHUP)
	fixture.WaitUntil(t, "a mistyped key is refused", func() bool { return strings.Contains(second.ReadLog(), "reload failed") })

	for _, page := range []string{admin + "/metrics", admin + "/status"} {
		if status := send(http.MethodGet, page, adminToken, ""); status != http.StatusOK {
			t.Fatalf("%s: %d", page, status)
		}
	}
	shown.WriteString(second.HTTP.Get("", "Accept", "application/nostr+json").Body)
	second.Stop()
	for line := range strings.Lines(first.ReadLog() + second.ReadLog() + shown.String()) {
		for _, secret := range secrets {
			if strings.Contains(line, secret) {
				t.Errorf("%q shows in: %.500s", secret, line)
			}
		}
	}
}

// tokenSpy notes the bearer token that a client sends.
type tokenSpy struct{ token *string }

func (s tokenSpy) RoundTrip(r *http.Request) (*http.Response, error) {
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
		*s.token = token
	}
	return http.DefaultTransport.RoundTrip(r)
}
