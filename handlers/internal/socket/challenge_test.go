package socket

import (
	"strings"
	"testing"

	"github.com/gobwas/ws"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestInitialChallengeFollowsTheClientsFirstFrame(t *testing.T) {
	r := startNode(t, nodeOptions{members: []nostr.PubKey{fixture.Key(1).PubKey()}})
	for name, c := range map[string]struct {
		firstFrame       []byte
		expectedPrefixes []string
	}{
		"pong":                       {frame(ws.OpPong, true, 0, ""), []string{`["AUTH","`}},
		"request, ping not answered": {textFrame(probe), []string{`["AUTH","`, `["CLOSED","p","auth-required:`}},
	} {
		client := r.dialRaw("")
		if header, payload := client.readAnyFrame(); header.OpCode != ws.OpPing {
			t.Fatalf("%s: got %q directly after the handshake, expected a ping", name, payload)
		}
		client.write(c.firstFrame)
		for _, prefix := range c.expectedPrefixes {
			if _, payload := client.readAnyFrame(); !strings.HasPrefix(payload, prefix) {
				t.Errorf("%s: got %q, expected prefix %q", name, payload, prefix)
			}
		}
	}
}
