package main

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

func TestANodeKeepsWritesAndCanBeExportedWhileItRuns(t *testing.T) {
	t.Parallel()
	events := notes(2)
	dataDir := importEvents(t, events[0])
	node := startNode(t, "--data", dataDir, "--metrics-listen", "127.0.0.1:0", "--admin-token", testKey, "--name", "Roost")
	if response := node.HTTP.Post("/v1/events", events[1].JSON); response.Status >= 300 {
		t.Fatalf("the write got %d: %s", response.Status, response.Body)
	}
	expectExport(t, events, dataDir)
	invocation{}.run("import", "-", "--data", dataDir).expect(t, exitFailure, "in use", "stop that node")
	perch("finder", "--once", "--data", dataDir, "--admin-listen", node.AdminAddr).
		expect(t, exitFailure, "in use", "http://"+node.AdminAddr+"/candidates")

	expectText(t, getRelayInfo(node), `"name":"Roost"`)
	expectText(t, node.ReadLog(), "public_url=ws://"+node.Addr, `cache_size="100 MiB"`)
	metrics := testclient.NewHTTP(t, "http://"+node.GetStartupField("metrics"))
	expectText(t, metrics.Get("/metrics").Body, "go_goroutines", "perch_")
	if node.Admin.Get("/candidates").Status != http.StatusOK || metrics.Get("/candidates").Status != http.StatusNotFound {
		t.Error("candidates belong on the admin port, and not on that for metrics")
	}
	without := node.Admin.Get("/debug/pprof/").Status
	with := node.Admin.Get("/debug/pprof/", "Authorization", "Bearer "+testKey).Status
	if without != http.StatusUnauthorized || with != http.StatusOK {
		t.Errorf("an action gets %d without the token and %d with it", without, with)
	}
	node.Stop()
	if log := node.ReadLog(); strings.Count(log, "\n") != 2 || strings.Contains(log, testKey) {
		t.Error("a healthy node should log its start and its stop, and no token")
	}
	expectExport(t, events, dataDir)
}

func TestATakenPortLeavesTheDataDirectoryUntouched(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for _, setting := range []string{"listen", "admin-listen", "metrics-listen", "gossip-listen"} {
		dataDir := newDataDir(t)
		invocation{env: map[string]string{"PERCH_LISTEN": "127.0.0.1:0", "PERCH_ADMIN_LISTEN": "127.0.0.1:0"}}.
			run("serve", "--data", dataDir, "--cluster-key", testKey, "--"+setting, taken.Addr().String()).
			expect(t, exitFailure, "perch: "+setting+": ", taken.Addr().String())
		expectAbsent(t, dataDir)
	}
}

func TestAStoppingNodeFailsReadinessFirstAndASecondSignalEndsIt(t *testing.T) {
	t.Parallel()
	events := notes(1)
	node := startNode(t, "--data", importEvents(t, events...), "--drain-delay", "1h", "--log-format", "json")
	node.SignalAndWaitForLog(syscall.SIGINT, `"msg":"draining"`)
	if status := node.HTTP.Get("/readyz").Status; status != http.StatusServiceUnavailable {
		t.Errorf("/readyz gives %d", status)
	}
	expectText(t, node.HTTP.Get("/v1/query?kinds=1").Body, events[0].JSON)
	node.Signal(syscall.SIGTERM)
	node.ExpectExit(exitFailure)
}

func TestAReloadAppliesWhatItCanAndKeepsClients(t *testing.T) {
	t.Parallel()
	events := notes(2)
	first, second := mockrelay.Start(t, mockrelay.Options{}), mockrelay.Start(t, mockrelay.Options{})
	first.Add(events[0])
	second.Add(events[1])
	file := newFile(t, "perch.yaml", "archive: "+first.URL())
	node := startNode(t, "--config", file, "--data", "none")
	client := dial(t, node, nil)
	holds := func(e *nostr.Event) {
		t.Helper()
		fixture.WaitUntil(t, "the edge serves its archive's event alone", func() bool {
			page, err := client.Fetch(t.Context(), fixture.Filter(`{"kinds":[1]}`))
			return err == nil && len(page.Events) == 1 && page.Events[0].ID == e.ID
		})
	}
	holds(events[0])

	rewrite(t, file, "archive: "+second.URL()+"\nmax-limit: 777\ncache-size: 1MB\nadmin-host: [ops]\nfinder: {interval: 1}")
	node.Reload()
	expectText(t, node.ReadLog(), "need a restart", "settings=admin-host,cache-size,finder")
	holds(events[1])

	rewrite(t, file, "archive: "+first.URL()+"\nmax-limit: many")
	expectText(t, reloadWithError(node), "the old settings stay", "perch.yaml:2", "many")
	expectText(t, getRelayInfo(node), `"max_limit":777`)
	holds(events[1])
	node.Stop()
}

// dial answers the node's challenge, if it is given a key.
func dial(t *testing.T, node *harness.Process, key *nostr.SecretKey) *archiveclient.Conn {
	t.Helper()
	challenges := make(chan string, 8)
	conn, err := archiveclient.New(archiveclient.Config{URL: node.GetStartupField("public_url"), Timeout: fixture.Timeout}).
		Dial(t.Context(), nil, func(challenge string) { challenges <- challenge })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	if key != nil {
		_, _ = conn.Fetch(t.Context(), nostr.All()) // is refused, with a challenge
		fixture.WaitUntil(t, "a challenge comes", func() bool { return len(challenges) > 0 })
		draft := nostr.AuthDraft(node.GetStartupField("public_url"), <-challenges, time.Now().Unix())
		if _, err := conn.Authenticate(t.Context(), fixture.Sign(key, draft)); err != nil {
			t.Fatal(err)
		}
	}
	return conn
}

func TestAReloadReadsTheMembersAndTheLogLevelAgain(t *testing.T) {
	t.Parallel()
	member := fixture.Key(1)
	members, file := newFile(t, "members", member.PubKey().String()), newFile(t, "perch.yaml", "")
	node := startNode(t, "--data", newDataDir(t), "--members", members, "--config", file)
	client := dial(t, node, member)
	refused := func() bool {
		_, err := client.Fetch(t.Context(), nostr.All())
		return errors.As(err, new(nostr.Refusal))
	}
	rewrite(t, members, "not a key")
	if expectText(t, reloadWithError(node), "members:1"); refused() {
		t.Error("a bad list shut a member out")
	}
	rewrite(t, members, "")
	rewrite(t, file, "log-level: error")
	node.Signal(syscall.SIGHUP)
	fixture.WaitUntil(t, "an empty list admits nobody", refused)
	if node.Stop(); strings.Contains(node.ReadLog(), "draining") {
		t.Error("the log level did not change")
	}
}

func TestNodesFormAClusterAndKeepTheirNames(t *testing.T) {
	t.Parallel()
	archive := mockrelay.Start(t, mockrelay.Options{})
	args := []string{"--archive", archive.URL(), "--gossip-listen", "127.0.0.1:0", "--cluster-key", testKey}
	first := startNode(t, append(args, "--data", "none")...)
	args = append(args, "--data", newDataDir(t), "--join", first.GossipAddr)
	second := startNode(t, args...)
	fixture.WaitUntil(t, "the nodes meet", func() bool { return strings.Contains(first.Admin.Get("/status").Body, second.GetStartupField("node")) })
	second.Stop()
	if again := startNode(t, args...); again.GetStartupField("node") != second.GetStartupField("node") {
		t.Error("the node's name changed with a restart")
	}
}

func relayList(author int, url string) *nostr.Event {
	return fixture.Event(fixture.Key(author), 10002, 1_700_000_000, "", []string{"r", url})
}

func TestTheFinderPrintsCandidatesUntilItIsStopped(t *testing.T) {
	t.Parallel()
	dataDir := importEvents(t, relayList(1, "wss://Relay.Example.com/"), relayList(2, "wss://relay.example.com"), relayList(3, "ws://127.0.0.1"))
	once := perch("finder", "--once", "--data", dataDir).expect(t, 0, `"url":"wss://relay.example.com`)
	if strings.Count(once.stdout, "\n") != 1 {
		t.Errorf("printed:\n%s", once.stdout)
	}
	finder := newProcess(t).Spawn("finder", "--data", dataDir, "--config", newFile(t, "perch.yaml", "finder: {interval: 10ms}"))
	fixture.WaitUntil(t, "two cycles end", func() bool { return strings.Count(finder.ReadLog(), "cycle finished") >= 2 })
	if finder.Stop(); strings.Count(finder.ReadLog(), once.stdout) != 1 {
		t.Error("the candidate should be printed once")
	}
}

func TestTheFinderLeavesACacheAndItsCursorsAsTheyWere(t *testing.T) {
	t.Parallel()
	archive, dataDir, list := mockrelay.Start(t, mockrelay.Options{}), newDataDir(t), relayList(1, "wss://relay.example.com")
	archive.Add(list)
	node := startNode(t, "--archive", archive.URL(), "--data", dataDir, "--config", newFile(t, "perch.yaml", "finder: {interval: 10ms}"))
	fixture.WaitUntil(t, "the node finds the relay", func() bool {
		node.HTTP.Get("/v1/query?kinds=10002")
		return strings.Contains(node.Admin.Get("/candidates").Body, "relay.example.com")
	})
	node.Stop()
	finderState := func() (state string) {
		store, err := cache.Open(cache.Config{Dir: dataDir, ReadOnly: true})
		if err != nil {
			t.Fatal(err)
		}
		defer store.Close()
		for _, key := range store.StateKeys("finder/") {
			value, _ := store.State(key)
			state += value
		}
		return state
	}
	before := finderState()
	expectText(t, before, archive.URL())
	perch("finder", "--once", "--data", dataDir).expect(t, 0, "relay.example.com")
	if after := finderState(); after != before {
		t.Errorf("the state was\n%s\nand is\n%s", before, after)
	}
	expectExport(t, []*nostr.Event{list}, dataDir)
	perch("import", "-", "--data", dataDir).expect(t, exitFailure, "cache")
}

func TestCheckReportsWhatEachArchiveAllows(t *testing.T) {
	t.Parallel()
	check := func(args ...string) result {
		return perch(append([]string{"check", "--archive-timeout", "30s"}, args...)...)
	}
	plain := mockrelay.Start(t, mockrelay.Options{PageCap: 5, Sync: true, Info: nostr.RelayInfo{Name: "\x1b[2J"}})
	plain.Add(notes(20)...)
	check("--archive", plain.URL()).expect(t, 0, "an edge of 1 archive", `"\x1b[2J"`, "feed       yes", "page cap   5, as seen", "auth       none", "NIP-77     yes")
	check("--archive", plain.URL(), "--json").expect(t, 0, `"page_cap":5`)

	broken := httptest.NewServer(http.NotFoundHandler())
	defer broken.Close()
	brokenURL := strings.Replace(broken.URL, "http", "ws", 1)
	check("--archive", plain.URL(), "--archive", brokenURL).expect(t, exitFailure, "NIP-77     yes", brokenURL+" is unreachable")

	gated := mockrelay.Start(t, mockrelay.Options{Members: []nostr.PubKey{fixture.Key(1).PubKey()}})
	check("--archive", gated.URL(), "--archive-key", newFile(t, "key", encodeBech32(t, "nsec", fixture.Scalar(1)))).expect(t, 0, "the archive-key is accepted")
	check("--archive", gated.URL(), "--archive-key", newFile(t, "key", testKey)).expect(t, exitFailure, "does not accept the archive-key")
}
