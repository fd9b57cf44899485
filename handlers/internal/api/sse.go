package api

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/perch/perch/internal/refusal"
)

const (
	sseType = "text/event-stream"

	// maxBatch is about the most that one write to a stream carries.
	maxBatch = 64 << 10
	// historyHeartbeats is for how many heartbeats a written message can still be replayed.
	historyHeartbeats = 3
	// finalID is the id of the message that ends a stream permanently. EventSource
	// sends it back when it reconnects, and is then told to stop.
	finalID = "closed"
)

func startSSE(w http.ResponseWriter) {
	header := w.Header()
	header.Set("Content-Type", sseType)
	header.Set("Cache-Control", "no-cache, no-store, no-transform")
	header.Set("X-Accel-Buffering", "no")  // nginx
	header.Set("Content-Encoding", "none") // keeps Fly's proxy from buffering in order to compress
	w.WriteHeader(http.StatusOK)
}

// formatRetry tells a browser to wait between one and two times that many seconds
// before it reconnects, so that a node's clients do not all return at once.
func formatRetry(seconds int) string {
	return fmt.Sprintf("retry: %d\n", 1000*seconds+rand.IntN(1000*seconds))
}

// writeSSEProblem refuses an SSE request. EventSource gives up permanently on any
// status but 200, so a temporary refusal reaches it as a stream of one message.
func writeSSEProblem(w http.ResponseWriter, r *http.Request, p *problem) {
	if !isRetryable(p.Status) || !strings.Contains(r.Header.Get("Accept"), sseType) {
		p.write(w)
		return
	}
	startSSE(w)
	_ = writeChunk(w, []byte(formatRetry(retryAfterSeconds)+newNamedFrame("unavailable", p).text))
}

func (a *API) serveStream(c call) error {
	if c.r.Header.Get("Last-Event-ID") == finalID {
		writeNoContent(c.w) // which is what makes EventSource stop reconnecting
		return nil
	}
	if _, hasToken := getCredentials(c.r, "Bearer"); hasToken {
		return newInvalid(http.StatusBadRequest, "Authorization", "a stream takes no channel's token; POST /v1/channel/query follows a filter as that channel")
	}
	return a.serveSSE(c, target{query: c.r.URL.RawQuery})
}

// serveSSE resumes the mailbox that the request names, or opens one,
// and then writes it to the client until either ends.
func (a *API) serveSSE(c call, t target) error {
	if err := a.addActive(); err != nil {
		return err
	}
	defer a.active.Done()
	source, err := a.resumeOrOpen(c, t)
	if err != nil {
		return err
	}
	defer a.detachReader(source)
	a.metrics.connected.Inc()
	defer a.metrics.connected.Dec()

	conn := clientConn{source.ctx, c.w}
	defer conn.interruptOnEnd(source.cancel)()
	startSSE(c.w)
	err = a.writeMessages(c.r.Context(), conn, source)
	if errors.Is(err, os.ErrDeadlineExceeded) && source.ctx.Err() == nil {
		a.node.RecordRefusal(refusal.WriteTimeout)
	}
	return nil
}

func (a *API) resumeOrOpen(c call, t target) (*reader, error) {
	lastID := c.r.Header.Get("Last-Event-ID")
	if lastID != "" {
		if source, err := a.resumeMailbox(t, lastID); source != nil || err != nil {
			return source, err
		}
		a.metrics.resumes.WithLabelValues("reset").Inc()
	}
	source, err := a.openMailbox(t, a.clientAddr(c.r), lastID != "")
	if err != nil {
		return nil, err
	}
	if err := a.prepareMailbox(c, source.mailbox); err != nil {
		source.mailbox.close()
		return nil, err
	}
	return source, nil
}

// prepareMailbox authenticates a new mailbox's session, then greets a channel or subscribes a stream.
func (a *API) prepareMailbox(c call, m *mailbox) error {
	c.session = m.session
	if err := c.authenticate(); err != nil {
		return err
	}
	if m.isChannel {
		if _, signed := getCredentials(c.r, "Nostr"); !signed {
			m.session.Greet()
		}
		return nil
	}
	filters, err := a.parseFilters(c)
	if err == nil {
		_, err = m.subscribe(filters, nil)
	}
	return err
}

// writeMessages writes messages and heartbeats until the request, the reader or the connection ends.
func (a *API) writeMessages(request context.Context, conn clientConn, source *reader) error {
	heartbeat := time.NewTicker(a.config.Heartbeat)
	defer heartbeat.Stop()
	var scratch []frame
	var writtenAtHeartbeat [historyHeartbeats]uint64 // the last number written before each of the last heartbeats
	for lead := formatRetry(1); ; {
		b := source.take(scratch, maxBatch)
		if len(b.frames) > 0 || b.ending != nil || lead != "" {
			if err := a.writeChunks(conn.write, func(out *chunkWriter) { b.encode(out, source.mailbox, lead) }); err != nil {
				return err
			}
			if b.ending != nil {
				source.mailbox.close()
				return nil
			}
			if a.node.Memory().IsShort() {
				source.trimHistory(b.last)
			}
			clear(b.frames)
			scratch, lead = b.frames, ""
			continue
		}
		select {
		case <-source.wake:
		case <-heartbeat.C:
			source.trimHistory(writtenAtHeartbeat[0])
			copy(writtenAtHeartbeat[:], writtenAtHeartbeat[1:])
			writtenAtHeartbeat[historyHeartbeats-1] = b.last
			scratch, lead = nil, ": heartbeat\n\n"
		case <-source.ctx.Done():
			return nil
		case <-request.Done():
			return nil
		}
	}
}

// encode adds lead, then the batch as SSE messages of m.
func (b batch) encode(out *chunkWriter, m *mailbox, lead string) {
	eventTail := "\n\n"
	if m.isChannel {
		eventTail = "}\n\n"
	}
	out.add(lead)
	for i, f := range b.frames {
		number := b.last - uint64(len(b.frames)-1-i)
		out.buffer = append(appendMessageID(append(out.buffer, "id: "...), m.token, number), '\n')
		if out.add(f.text); f.event != nil {
			out.add(f.event.JSON)
			out.add(eventTail)
		}
	}
	if b.ending != nil {
		if isRetryable(b.ending.Status) {
			out.add(formatRetry(retryAfterSeconds))
		} else {
			out.add("id: " + finalID + "\n")
		}
		out.add(newNamedFrame("closed", b.ending).text)
	}
}
