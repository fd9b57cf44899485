package e2e

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// The fixture keys of the users in these tests.
const (
	ownerKey = iota + 1
	unauthorizedKey
	archiveKey
	firstAuthorKey
)

const secretContent = "for-the-owner-alone"

type readMethod struct {
	name string
	read func(v *userSession, f nostr.Filter) readResult
	// onlyIDs methods take no other filter. FEED takes none, so one is enough.
	onlyIDs bool
	// onlyStandalone methods show nobody's secrets through an edge: NIP-98 proves
	// nothing to an archive, and an edge's feed has no past.
	onlyStandalone bool
}

func listReadMethods(cursor string) []readMethod {
	return []readMethod{
		{name: "REQ", read: (*userSession).readByREQ},
		{name: "COUNT", read: (*userSession).readByCOUNT},
		{name: "NEG-OPEN", read: (*userSession).readByNegentropy},
		{name: "FEED", onlyStandalone: true, onlyIDs: true, read: func(v *userSession, f nostr.Filter) readResult { return v.readByFeed(cursor, f) }},
		{name: "POST query, token", read: func(v *userSession, f nostr.Filter) readResult { return v.postQuery(v.useToken, f) }},
		{name: "GET query, token", read: func(v *userSession, f nostr.Filter) readResult { return v.getQuery(v.useToken, f) }},
		{name: "GET event, token", onlyIDs: true, read: func(v *userSession, f nostr.Filter) readResult { return v.getEvent(v.useToken, f.IDs[0]) }},
		{name: "POST query, NIP-98", onlyStandalone: true, read: func(v *userSession, f nostr.Filter) readResult { return v.postQuery(v.useNIP98, f) }},
		{name: "GET query, NIP-98", onlyStandalone: true, read: func(v *userSession, f nostr.Filter) readResult { return v.getQuery(v.useNIP98, f) }},
		{name: "GET event, NIP-98", onlyStandalone: true, onlyIDs: true, read: func(v *userSession, f nostr.Filter) readResult { return v.getEvent(v.useNIP98, f.IDs[0]) }},
		{name: "stream", onlyStandalone: true, read: (*userSession).readByStream},
		{name: "channel, ids", read: func(v *userSession, f nostr.Filter) readResult { return v.readByChannel("", f) }},
		{name: "channel, events", read: func(v *userSession, f nostr.Filter) readResult { return v.readByChannel("?full=1", f) }},
	}
}

// buildFilters returns filters that match the secret and nothing else.
func (w readMethod) buildFilters(secret *nostr.Event) []nostr.Filter {
	if w.onlyIDs {
		return []nostr.Filter{nostr.ByIDs(secret.ID)}
	}
	second := fmt.Sprintf(`"since":%d,"until":%[1]d`, secret.CreatedAt)
	return []nostr.Filter{
		fixture.Filter(`{"authors":["%s"]}`, secret.PubKey),
		nostr.ByIDs(secret.ID),
		fixture.Filter(`{"kinds":[%d],%s}`, secret.Kind, second),
		fixture.Filter(`{"kinds":[7,%d],%s}`, secret.Kind, second),
		fixture.Filter(`{"#p":["%s"],%s}`, fixture.Key(ownerKey).PubKey(), second),
		fixture.Filter(`{%s}`, second),
	}
}

// privateDeployment is a deployment that holds one secret for each read method, so that each starts cold.
type privateDeployment struct {
	t                 *testing.T
	archive, endpoint *harness.Process
	kind              nostr.Kind
	ownerConn         *testclient.Client // the owner, at the archive
	methods           []readMethod
	secrets           []*nostr.Event
	unauthorizedUsers []*userSession
}

func startPrivateDeployment(t *testing.T, membersOnly, edge bool) *privateDeployment {
	v := &privateDeployment{t: t, kind: nostr.KindGiftWrap}
	var archiveFlags []string
	// Reads wait for this timeout while the archive hangs, and so does a FEED with a cursor while it is down.
	edgeFlags := []string{"--archive-timeout", "4s"}
	if membersOnly {
		v.kind = 1
		archiveFlags = []string{"--members", writeTempFile(t, formatMemberList(fixture.Key(ownerKey), fixture.Key(archiveKey)))}
		edgeFlags = append(edgeFlags, "--archive-key", writeTempFile(t, formatSecretKey(archiveKey)))
	}
	if edge {
		v.archive, v.endpoint = startArchiveAndEdge(t, archiveFlags, edgeFlags...)
	} else {
		v.archive = harness.StartProcess(t, archiveFlags...)
		v.endpoint = v.archive
	}
	v.ownerConn = v.archive.Dial().Login(fixture.Key(ownerKey))
	v.ownerConn.Send(nostr.AppendMessage(nil, nostr.VerbFeed, "start", ""))
	v.methods = listReadMethods(v.ownerConn.WaitForMessage("a cursor", func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbPosition }).Text)
	for range v.methods {
		v.addSecret()
	}
	// An edge admits members by the archive's newest events, which it thereby caches.
	var newer []*nostr.Event
	for i := range int64(60) {
		newer = append(newer, fixture.Event(fixture.Key(0), 42, baseTime+i, "chatter"))
	}
	v.ownerConn.MustPublish(newer...)
	if edge {
		v.endpoint.Stop()
		fixture.Check(t, os.RemoveAll(v.endpoint.DataDir)) // its feed has carried all of them
		v.endpoint.Start()
	}
	return v
}

func (v *privateDeployment) addSecret() *nostr.Event {
	n := len(v.secrets)
	e := fixture.Event(fixture.Key(firstAuthorKey+n), v.kind, baseTime-int64(n+1)*1e6, secretContent, []string{"p", fixture.Key(ownerKey).PubKey().String()})
	v.ownerConn.MustPublish(e)
	v.secrets = append(v.secrets, e)
	return e
}

// connectUnauthorized returns a user who must never be sent a secret.
func (v *privateDeployment) connectUnauthorized(key *nostr.SecretKey) *userSession {
	v.unauthorizedUsers = append(v.unauthorizedUsers, openUserSession(v.t, v.endpoint, key))
	return v.unauthorizedUsers[len(v.unauthorizedUsers)-1]
}

func (v *privateDeployment) expectHiddenFrom(userName string, user *userSession) {
	for i, method := range v.methods {
		for _, f := range method.buildFilters(v.secrets[i]) {
			if s := method.read(user, f); s.countEvents() != 0 {
				v.t.Errorf("LEAK to %s by %s for %s: %+v", userName, method.name, f.AppendJSON(nil), s)
			}
		}
	}
}

func (v *privateDeployment) expectVisibleTo(userName string, owner *userSession) {
	for i, method := range v.methods {
		for _, f := range method.buildFilters(v.secrets[i]) {
			s := method.read(owner, f)
			if (s.countEvents() != 1 || !s.Complete) && (v.endpoint == v.archive || !method.onlyStandalone) {
				v.t.Errorf("%s, by %s for %s, got %+v", userName, method.name, f.AppendJSON(nil), s)
			}
		}
	}
}

// expectLiveDelivery leaves the unauthorized users' subscriptions open, since their transcripts are checked later.
func (v *privateDeployment) expectLiveDelivery(owner *userSession) {
	filters := []nostr.Filter{fixture.Filter(`{"limit":0}`), fixture.Filter(`{"kinds":[%d],"limit":0}`, v.kind)}
	for _, unauthorized := range v.unauthorizedUsers {
		unauthorized.openFeed("")
		for _, f := range filters {
			unauthorized.socket.Subscribe(f)
			unauthorized.openStream(f)
			unauthorized.openFilter("", f)
		}
	}
	expectedSources := map[string]func() []*nostr.Event{}
	for _, f := range filters {
		name, sub, filterID := string(f.AppendJSON(nil)), owner.socket.Subscribe(f).Sub, owner.openFilter("", f).FilterID
		expectedSources["REQ "+name] = func() []*nostr.Event { return owner.socket.TakeEvents(sub) }
		expectedSources["channel "+name] = func() []*nostr.Event { return owner.channel.getEvents(filterID) }
		if v.endpoint == v.archive {
			stream, _ := owner.openStream(f)
			expectedSources["stream "+name] = func() []*nostr.Event { return stream.getEvents("") }
		}
	}
	if feed := owner.openFeed(""); v.endpoint == v.archive {
		expectedSources["FEED"] = func() []*nostr.Event { return owner.socket.TakeEvents(feed.Sub) }
	}
	secret := v.addSecret()
	for method, arrived := range expectedSources {
		fixture.WaitUntil(v.t, "the owner has the new secret by "+method, func() bool { return slices.Contains(fixture.IDs(arrived()), secret.ID) })
	}
}

func (v *privateDeployment) expectMembersOnlyWrites(owner *userSession) {
	author := fixture.Key(unauthorizedKey)
	post := func(user *userSession, as credential, e *nostr.Event) bool {
		return user.sendRequest(as, http.MethodPost, "/v1/events", e.JSON).Status == http.StatusOK
	}
	for _, unauthorized := range v.unauthorizedUsers {
		e := fixture.Event(author, 7, baseTime, "uninvited")
		if unauthorized.socket.Publish(e).Accepted || post(unauthorized, unauthorized.useToken, e) || post(unauthorized, unauthorized.useNIP98, e) {
			v.t.Error("an unauthorized write was accepted")
		}
	}
	bySocket, byToken := fixture.Event(author, 7, baseTime, "by socket"), fixture.Event(author, 7, baseTime, "by token")
	if owner.socket.MustPublish(bySocket); !post(owner, owner.useToken, byToken) {
		v.t.Error("the owner's write over HTTP was refused")
	}
	expectComplete(v.t, "what the archive took", v.ownerConn.Query(newAuthorFilter(author)), bySocket, byToken)
}

// expectHiddenWhileArchiveHangs runs the methods concurrently, since each waits for its timeout.
func (v *privateDeployment) expectHiddenWhileArchiveHangs() {
	var users []*userSession
	for range v.methods {
		users = append(users, v.connectUnauthorized(fixture.Key(unauthorizedKey)).authenticate())
	}
	v.archive.Signal(syscall.SIGSTOP)
	var reading sync.WaitGroup
	var finished atomic.Int64
	for i, method := range v.methods {
		reading.Go(func() {
			defer finished.Add(1)
			if s := method.read(users[i], method.buildFilters(v.secrets[i])[0]); s.countEvents() != 0 {
				v.t.Errorf("LEAK by %s while the archive hangs: %+v", method.name, s)
			}
		})
	}
	// The NIP-77 timeout is four times that of the other methods.
	fixture.WaitUntil(v.t, "the reads time out", func() bool { return int(finished.Load()) >= len(v.methods)-1 })
	v.archive.Signal(syscall.SIGCONT)
	reading.Wait()
}

// expectHiddenWhileArchiveIsDown lets even the owner try, since no AUTH can be verified.
func (v *privateDeployment) expectHiddenWhileArchiveIsDown(oldChallenge string) {
	v.archive.Kill()
	fixture.WaitUntil(v.t, "the edge misses its archive", func() bool { return v.endpoint.GetMetric("perch_archive_up") == 0 })
	v.expectHiddenFrom("an anonymous user, with the archive down", v.connectUnauthorized(nil))
	for _, key := range []*nostr.SecretKey{fixture.Key(unauthorizedKey), fixture.Key(ownerKey)} {
		user, auth := v.connectUnauthorized(key), newAuthEvent(key, v.endpoint.URL, oldChallenge)
		user.socket.Send(nostr.AppendPublish(nil, nostr.VerbAuth, auth))
		if user.socket.WaitForOK(auth.ID).Accepted || user.sendRequest(user.useToken, http.MethodPost, "/v1/channel/auth", auth.JSON).Status == http.StatusOK {
			v.t.Error("an AUTH was accepted that the archive never saw")
		}
		v.expectHiddenFrom("someone whom the archive could not check", user)
		if user.readByREQ(fixture.Filter(`{"kinds":[%d]}`, v.kind)).Complete {
			v.t.Error("with the archive down, an empty answer passes for complete")
		}
	}
}

func TestEveryReadMethodServesPrivateEventsOnlyToTheirOwner(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name              string
		membersOnly, edge bool
	}{
		{"a gift wrap on a standalone node", false, false},
		{"a gift wrap through an edge", false, true},
		{"a note on a members-only node", true, false},
		{"a note through an edge with the archive's key", true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			v := startPrivateDeployment(t, c.membersOnly, c.edge)
			unauthorized, other := v.connectUnauthorized(nil), v.connectUnauthorized(fixture.Key(unauthorizedKey)).authenticate()
			owner := openUserSession(t, v.endpoint, fixture.Key(ownerKey)).authenticate()
			for _, state := range []string{"cold", "warm"} {
				v.expectHiddenFrom("an anonymous user, "+state, unauthorized)
				v.expectHiddenFrom("someone else, "+state, other)
				v.expectVisibleTo("the owner, "+state, owner)
			}
			v.expectLiveDelivery(owner)
			if c.membersOnly {
				v.expectMembersOnlyWrites(owner)
			}
			for _, unauthorized := range v.unauthorizedUsers {
				unauthorized.readByREQ(nostr.All())
				unauthorized.readByChannel("?full=1", nostr.All())
			}
			if c.edge {
				if c.membersOnly { // else the cache has no secret to fall back on
					v.expectHiddenWhileArchiveHangs()
				}
				v.expectHiddenWhileArchiveIsDown(owner.socket.GetChallenge().Text)
			}
			v.endpoint.Stop()

			if !strings.Contains(owner.getTranscript(), secretContent) {
				t.Error("the owner's transcript has no secret in it")
			}
			for i, unauthorized := range v.unauthorizedUsers {
				if strings.Contains(unauthorized.getTranscript(), secretContent) {
					t.Errorf("LEAK: unauthorized user %d was sent a secret", i)
				}
			}
			if c.edge {
				cached := strings.Contains(fixture.Lines(harness.ExportEvents(t, v.endpoint.DataDir)), secretContent)
				if cached != c.membersOnly {
					t.Errorf("the edge's data directory holds secrets: %v", cached)
				}
			}
		})
	}
}
