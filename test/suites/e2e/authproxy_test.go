package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

func newGiftWrap(recipient *nostr.SecretKey) *nostr.Event {
	return fixture.Event(fixture.Key(firstAuthorKey), nostr.KindGiftWrap, baseTime, secretContent, []string{"p", recipient.PubKey().String()})
}

func newGiftWrapFilter() nostr.Filter { return fixture.Filter(`{"kinds":[1059]}`) }

// membersOnlyDeployment is a members-only archive with one note, and an edge that has its key.
type membersOnlyDeployment struct {
	archive, edge *harness.Process
	members       string // the file
	note          *nostr.Event
	notes         nostr.Filter
}

func startMembersOnlyDeployment(t *testing.T, edgeFlags ...string) membersOnlyDeployment {
	author := fixture.Key(firstAuthorKey)
	c := membersOnlyDeployment{note: fixture.Event(author, 1, baseTime, secretContent), notes: fixture.Filter(`{"kinds":[1],"authors":["%s"]}`, author.PubKey())}
	c.members = writeTempFile(t, formatMemberList(fixture.Key(ownerKey), fixture.Key(archiveKey), author))
	c.archive, c.edge = startArchiveAndEdge(t, []string{"--members", c.members}, append(edgeFlags, "--archive-key", writeTempFile(t, formatSecretKey(archiveKey)))...)
	c.archive.Dial().Login(author).MustPublish(c.note)
	return c
}

func TestAMembersRepeatedQueryCostsTheArchiveNothing(t *testing.T) {
	t.Parallel()
	c := startMembersOnlyDeployment(t)
	first, second := openUserSession(t, c.edge, fixture.Key(ownerKey)).authenticate(), c.edge.Dial().Login(fixture.Key(firstAuthorKey))
	expectComplete(t, "the first time", first.socket.Query(c.notes), c.note)
	load := countArchiveRequests(c.archive, c.edge)
	for range 5 {
		expectComplete(t, "again", first.socket.Query(c.notes), c.note)
		expectComplete(t, "for another member", second.Query(c.notes), c.note)
		expectEvents(t, "over HTTP", first.getQuery(first.useToken, c.notes).Events, c.note)
	}
	if more := countArchiveRequests(c.archive, c.edge) - load; load == 0 || more != 0 {
		t.Errorf("the archive had %v requests, and %v more for the repeats", load, more)
	}
	if log := c.edge.ReadLog(); strings.Contains(log, formatSecretKey(archiveKey)) {
		t.Errorf("the archive key is in the log: %s", log)
	}
}

func TestMemberCannotReadGiftWrapsOfTheEdgeOrOtherMembers(t *testing.T) {
	t.Parallel()
	c := startMembersOnlyDeployment(t)
	member := openUserSession(t, c.edge, fixture.Key(ownerKey)).authenticate()
	open := member.socket.Subscribe(nostr.All())
	wraps := []*nostr.Event{newGiftWrap(fixture.Key(archiveKey)), newGiftWrap(fixture.Key(unauthorizedKey))}
	last := fixture.Event(fixture.Key(firstAuthorKey), 1, baseTime, "last")
	writer := c.archive.Dial().Login(fixture.Key(firstAuthorKey))
	writer.MustPublish(wraps...)
	writer.MustPublish(last)
	expectEvents(t, "live", append(open.Events, member.socket.WaitForEvent(open.Sub)), c.note, last)
	expectComplete(t, "their author", c.edge.Dial().Login(fixture.Key(firstAuthorKey)).Query(newGiftWrapFilter()), wraps...)
	for _, method := range listReadMethods("") {
		for _, wrap := range wraps {
			recipient, _ := wrap.Tag("p")
			for _, f := range []nostr.Filter{nostr.ByIDs(wrap.ID), fixture.Filter(`{"#p":["%s"]}`, recipient), newGiftWrapFilter()} {
				if (f.IDs != nil || !method.onlyIDs) && method.read(member, f).countEvents() != 0 {
					t.Errorf("LEAK by %s for %s", method.name, f.AppendJSON(nil))
				}
			}
		}
	}
}

func TestAMemberRevokedBySIGHUPLosesTheEdgesCacheWithinMaxAge(t *testing.T) {
	t.Parallel()
	const maxAge = 4 * time.Second
	c := startMembersOnlyDeployment(t, "--max-age", maxAge.String())
	revokedMember, remainingMember := openUserSession(t, c.edge, fixture.Key(ownerKey)).authenticate(), c.edge.Dial().Login(fixture.Key(firstAuthorKey))
	open, kept := revokedMember.socket.Subscribe(c.notes), remainingMember.Subscribe(c.notes)
	expectComplete(t, "as a member", open, c.note)
	expectEvents(t, "as a member, on the channel", revokedMember.openFilter("?full=1", c.notes).Events, c.note)

	fixture.Check(t, os.WriteFile(c.members, []byte(formatMemberList(fixture.Key(archiveKey), fixture.Key(firstAuthorKey))), 0o600))
	c.archive.Reload()
	revoked := time.Now()
	fixture.WaitUntil(t, "the former member is shown nothing", func() bool {
		asked := time.Since(revoked)
		shown := revokedMember.readByREQ(c.notes).countEvents() + revokedMember.getQuery(revokedMember.useToken, c.notes).countEvents()
		if shown > 0 && asked > maxAge {
			t.Fatalf("still served %s after being revoked", asked)
		}
		return shown == 0
	})
	closed := revokedMember.socket.WaitForMessage("CLOSED", func(m nostr.RelayMessage) bool { return m.Sub == open.Sub })
	if nostr.ParseRefusal(closed.Text).Prefix != nostr.PrefixRestricted {
		t.Errorf("the open subscription got %+v", closed)
	}

	later := fixture.Event(fixture.Key(firstAuthorKey), 1, baseTime+1, "after the parting")
	remainingMember.MustPublish(later)
	expectEvents(t, "the other member's subscription", []*nostr.Event{remainingMember.WaitForEvent(kept.Sub)}, later)
	if c.edge.Stop(); strings.Contains(revokedMember.getTranscript(), later.Content()) {
		t.Error("the former member was sent a new note")
	}
}

func TestAnAwareClientSignsForTheArchiveThatTheChallengeNames(t *testing.T) {
	t.Parallel()
	const publicName = "wss://archive.example"
	for name, flags := range map[string]struct{ archive, edge []string }{
		"as it is dialled":   {},
		"under another name": {[]string{"--public-url", publicName}, []string{"--archive-auth-url", publicName}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			owner, archive := fixture.Key(ownerKey), harness.StartProcess(t, flags.archive...)
			wrap, expected := newGiftWrap(owner), publicName
			if archive.Dial().MustPublish(wrap); flags.archive == nil {
				expected = archive.URL
			}
			edge := startEdge(t, archive.URL, flags.edge...)
			v := openUserSession(t, edge, owner)

			if verdict := v.socket.Authenticate(owner, edge.URL); verdict.Accepted || !strings.Contains(verdict.Message, "accept-auth-for") {
				t.Errorf("signed for an edge that the archive does not know: %+v", verdict)
			}
			expectEvents(t, "after the refusal", v.readByREQ(newGiftWrapFilter()).Events)

			named := v.socket.GetChallenge().ArchiveURL
			if !nostr.SameRelay(named, expected) || v.getChannelChallenge().Archive != named {
				t.Fatalf("AUTH names %q and the channel %q, not %q", named, v.getChannelChallenge().Archive, expected)
			}
			info := edge.HTTP.Get("", "Accept", "application/nostr+json")
			if !strings.Contains(info.Body, named) {
				t.Errorf("NIP-11 does not name the archive: %s", info.Body)
			}
			if verdict, response := v.socket.Authenticate(owner, named), v.authenticateChannel(named); !verdict.Accepted || response.Status != http.StatusOK {
				t.Fatalf("signed for the archive: %+v, and on the channel %s", verdict, response.Body)
			}
			expectComplete(t, "by socket", v.socket.Query(newGiftWrapFilter()), wrap)
			expectEvents(t, "by token", v.getQuery(v.useToken, newGiftWrapFilter()).Events, wrap)
		})
	}
}

func TestWithForwardClientIPTheArchiveLimitsEachWriterApart(t *testing.T) {
	t.Parallel()
	for _, forwarded := range []bool{true, false} {
		t.Run(fmt.Sprint("forwarded: ", forwarded), func(t *testing.T) {
			t.Parallel()
			// Each address may write once in a thousand seconds.
			archive := harness.StartProcess(t, "--rate-limit", "on", "--writes-per-second", "0.001", "--trusted-proxy", "127.0.0.1/32", "--client-ip-header", "X-Real-IP")
			flags := []string{"--trusted-proxy", "127.0.0.1/32"}
			if forwarded {
				flags = append(flags, "--forward-client-ip", "X-Real-IP")
			}
			edge := startEdge(t, archive.URL, flags...)
			write := func(from, content string) nostr.Verdict {
				c := testclient.Dial(t, edge.URL, "X-Forwarded-For", from, "X-Real-Ip", "203.0.113.99")
				return c.Publish(fixture.Event(fixture.Key(1), 1, baseTime, content))
			}
			if first, again := write("203.0.113.1", "first"), write("203.0.113.1", "again"); !first.Accepted || again.Prefix() != nostr.PrefixRateLimited {
				t.Errorf("one address got %+v, then %+v", first, again)
			}
			if other := write("203.0.113.2", "other"); other.Accepted != forwarded {
				t.Errorf("another address got %+v", other)
			}
		})
	}
}

func TestBehindAReverseProxyOnlySignaturesForThePublicURLCount(t *testing.T) {
	t.Parallel()
	const public = "s://relay.example/nostr"
	for _, role := range []string{"standalone", "edge"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			owner, flags := fixture.Key(ownerKey), []string{"--public-url", "ws" + public, "--trusted-proxy", "127.0.0.1/32"}
			if role == "edge" {
				flags = append(flags, "--archive", harness.StartProcess(t, "--accept-auth-for", "ws"+public).URL)
			}
			node, wrap := harness.StartProcess(t, flags...), newGiftWrap(owner)
			node.Dial().MustPublish(wrap)
			proxy := httptest.NewServer(http.StripPrefix("/nostr", &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
				r.SetURL(&url.URL{Scheme: "http", Host: node.Addr})
				r.SetXForwarded()
				r.Out.Header.Set("X-Forwarded-Host", "other.example") // as a client's Host could make it
			}, Transport: &http.Transport{DisableKeepAlives: true}}))
			t.Cleanup(proxy.Close)
			dialled := strings.TrimPrefix(proxy.URL, "http") + "/nostr"

			socket := testclient.Dial(t, "ws"+dialled)
			const path = "/v1/query?kinds=1059"
			for _, signed := range []string{dialled, "://" + node.Addr, "s://other.example/nostr", "s://relay.example", "s://relay.example:8443/nostr", public} {
				good := signed == public
				verdict := socket.Authenticate(owner, "ws"+signed)
				if shown := len(socket.Query(newGiftWrapFilter()).Events) > 0; verdict.Accepted != good || shown != good {
					t.Errorf("NIP-42 for ws%s: %+v; shown the gift wrap: %v", signed, verdict, shown)
				}
				response := testclient.NewHTTP(t, "http"+dialled).Get(path, testclient.SignNIP98(owner, http.MethodGet, "http"+signed+path)...)
				// An edge takes the signature, but its archive requires NIP-42.
				urlRejected, shown := strings.Contains(response.Body, "is not this request's URL"), strings.Contains(response.Body, secretContent)
				if urlRejected == good || shown != (good && role == "standalone") {
					t.Errorf("NIP-98 for http%s: %d %s", signed, response.Status, response.Body)
				}
			}
		})
	}
}
