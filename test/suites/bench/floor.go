package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/gobwas/ws"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
)

const (
	floorMaxRequest         = 1 << 20
	floorMaxAnswer          = 8 << 20
	floorMaxCachedResponses = 16
)

// formatSizeLabel is a subscription's label that tells the floor the size of the response to send.
func formatSizeLabel(events, eventSize int) string { return fmt.Sprintf("%dx%d", events, eventSize) }

// floorServer does the least that a relay could: it answers a REQ with static
// bytes in one write, and forwards an event, unverified and unstored, to subscribers that
// follow its author.
type floorServer struct {
	mu        sync.Mutex
	followers map[nostr.PubKey][]follower
}

type follower struct {
	conn net.Conn
	sub  string
}

// serveFloor is the main loop of the floor's process, whose exit closes the connections.
func serveFloor(ctx context.Context, port string) error {
	listener, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	floor := &floorServer{followers: map[nostr.PubKey][]follower{}}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return fmt.Errorf("the floor stopped: %w", err)
		}
		go func() {
			defer conn.Close()
			_ = floor.serve(conn) // every client ends by disconnecting
		}()
	}
}

func (f *floorServer) serve(conn net.Conn) error {
	if _, err := ws.Upgrade(conn); err != nil {
		return err
	}
	in, responseCache := bufio.NewReader(conn), map[string][]byte{}
	var message []byte
	for {
		header, err := ws.ReadHeader(in)
		if err != nil || header.Length > floorMaxRequest {
			return err
		}
		message = slices.Grow(message[:0], int(header.Length))[:header.Length]
		if _, err := io.ReadFull(in, message); err != nil {
			return err
		}
		ws.Cipher(message, header.Mask, 0)
		rest, isReq := bytes.CutPrefix(message, []byte(`["REQ","`))
		sub, _, _ := bytes.Cut(rest, []byte(`"`))
		switch {
		case isReq && !bytes.HasPrefix(sub, []byte(load.LiveLabel)):
			if responseCache[string(sub)] == nil && len(responseCache) < floorMaxCachedResponses {
				responseCache[string(sub)] = buildStaticResponse(string(sub))
			}
			_, err = conn.Write(responseCache[string(sub)])
		case !bytes.HasPrefix(message, []byte(`["CLOSE"`)):
			err = f.handleLiveMessage(conn, message)
		}
		if err != nil {
			return err
		}
	}
}

func buildStaticResponse(sub string) []byte {
	var events, eventSize int
	if _, err := fmt.Sscanf(sub, "%dx%d", &events, &eventSize); err != nil || min(events, eventSize) < 0 || eventSize > floorMaxAnswer/max(events, 1) || events > 1<<16 {
		return encodeTextFrame(nostr.AppendMessage(nil, nostr.VerbClosed, sub, "invalid: the floor reads the answer's size from the subscription id"))
	}
	event := encodeTextFrame(nostr.AppendEvent(nil, sub, &nostr.Event{JSON: strings.Repeat("1", eventSize)}))
	return append(bytes.Repeat(event, events), encodeTextFrame(nostr.AppendEOSE(nil, sub, 0))...)
}

func (f *floorServer) handleLiveMessage(conn net.Conn, message []byte) error {
	m, err := nostr.ParseClientMessage(message, nostr.Limits{})
	if err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	response := nostr.AppendEOSE(nil, m.Sub, 0)
	for _, filter := range m.Filters {
		for _, author := range filter.Authors {
			f.followers[author] = append(f.followers[author], follower{conn, m.Sub})
		}
	}
	if m.Event != nil {
		response = nostr.AppendOK(nil, m.Event.ID, nostr.Verdict{Accepted: true})
		var frame []byte
		var framedFor string
		for _, to := range f.followers[m.Event.PubKey] {
			if to.sub != framedFor {
				frame, framedFor = encodeTextFrame(nostr.AppendEvent(nil, to.sub, m.Event)), to.sub
			}
			_, _ = to.conn.Write(frame) // the load counts what arrives
		}
	}
	_, err = conn.Write(encodeTextFrame(response))
	return err
}

func encodeTextFrame(message []byte) []byte { return ws.MustCompileFrame(ws.NewTextFrame(message)) }
