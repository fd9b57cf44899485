package socket

import (
	"sync"

	"github.com/gobwas/ws"

	"github.com/perch/perch/nostr"
)

// deferredChallenge withholds AUTH until the client has sent its first frame.
// go-nostr discards frames that arrive in the same read as the handshake
// response, and a session sends its challenge only once. A ping makes an
// otherwise idle client send that first frame.
type deferredChallenge struct {
	mu          sync.Mutex
	clientReady bool     // written only by the reader
	arguments   []string // of the pending AUTH message; nil if there is none
}

// Challenge implements edge.Sink.
func (c *conn) Challenge(challenge, archiveURL string) {
	arguments := []string{challenge}
	if archiveURL != "" && c.hintsEnabled {
		arguments = append(arguments, archiveURL)
	}
	d := &c.challenge
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.clientReady {
		c.queueMessage(nostr.VerbAuth, arguments...)
		return
	}
	d.arguments = arguments
	c.push(item{op: ws.OpPing})
}

// flushChallenge sends the pending AUTH message, if any. The reader calls it before it handles input.
func (c *conn) flushChallenge() {
	d := &c.challenge
	if d.clientReady {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.arguments != nil {
		c.queueMessage(nostr.VerbAuth, d.arguments...)
	}
	d.clientReady, d.arguments = true, nil
}
