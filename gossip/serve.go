package gossip

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"
)

// writeSize is the most that a feed batches into one write, under one deadline.
const writeSize = 64 << 10

// serveLink answers peers until the port closes.
func (c *Cluster) serveLink(tlsConfig *tls.Config) {
	server := &http.Server{
		Handler:           http.HandlerFunc(c.serveCall),
		ReadHeaderTimeout: c.cfg.Timing.Timeout,
		IdleTimeout:       6 * c.cfg.Timing.Timeout, // the client's timeout is shorter
		ErrorLog:          c.libraryLog,
		BaseContext:       func(net.Listener) context.Context { return c.port.workers.Context },
	}
	_ = server.Serve(tls.NewListener(c.port, tlsConfig))
	_ = server.Shutdown(context.Background()) // waits for the handlers
}

func (c *Cluster) serveCall(w http.ResponseWriter, r *http.Request) {
	var header callHeader
	err := json.Unmarshal([]byte(r.Header.Get(headerCall)), &header)
	if err != nil || header.To != c.cfg.Name || !isValidName(header.From) {
		c.rejectCall(w, dropOtherNode)
		return
	}
	from, now := c.registry.recordRequest(header.From), c.feed.getGeneration()
	switch {
	case header.Group != now.group:
		c.feed.disconnect(&from.subscriber)
		c.rejectCall(w, dropOtherGroup)
	case header.Call == callFeed:
		c.serveFeed(w, r, from, now, header)
	case header.Call == callAck:
		if header.Position.Epoch == now.epoch { // else the subscriber knows an earlier log and clock
			c.feed.acknowledge(&from.subscriber, header.Position)
			_ = binary.Write(w, binary.BigEndian, c.feed.readClock())
		}
	case header.Call == callAsk:
		c.serveAsk(w, r, from, now)
	case header.Call == callForward:
		c.serveForward(w, r, header.RemoteAddr)
	default:
		http.Error(w, "unknown call", http.StatusBadRequest)
	}
}

func (c *Cluster) rejectCall(w http.ResponseWriter, reason dropReason) {
	c.metrics.recordDrop(reason)
	w.Header().Set(headerRefused, string(reason))
	w.WriteHeader(http.StatusMisdirectedRequest)
}

func (c *Cluster) serveFeed(w http.ResponseWriter, r *http.Request, to *peer, in generation, header callHeader) {
	c.feed.acknowledge(&to.subscriber, header.Position)
	reader, first := c.feed.openReader(&to.subscriber, in, header.IsWiped)
	if reader == nil {
		c.rejectCall(w, dropOtherGroup)
		return
	}
	defer c.feed.closeReader(reader)
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Connection", "close")
	out := bufio.NewWriterSize(peerWriter{w, to, c.cfg.Timing.Timeout}, writeSize)
	heartbeats := time.Tick(c.cfg.Timing.Heartbeat)

	_, _ = out.Write(first) // out retains an error until Flush
	for batch := make([][]byte, 0, maxBatch); ; {
		frames, isOpen := c.feed.read(batch, reader)
		if !isOpen {
			return
		}
		if written, err := frames.WriteTo(out); written > 0 && err == nil { // WriteTo also clears batch
			continue // drain the log, then flush once
		}
		if out.Flush() != nil {
			c.metrics.recordDrop(dropFeedWriteFailed)
			return
		}
		select {
		case <-reader.changed:
		case <-r.Context().Done():
			return
		case <-heartbeats:
			// Writes to a half-open connection succeed for a long time; acks stop at once.
			if to.getIdleTime() > c.cfg.Timing.Timeout {
				c.metrics.recordDrop(dropSubscriberSilent)
				return
			}
			_, _ = out.Write((&frame{kind: kindHeartbeat}).appendTo(nil))
		}
	}
}

func (c *Cluster) serveAsk(w http.ResponseWriter, r *http.Request, from *peer, in generation) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(c.cfg.Timing.getAskTimeout()))
	request, err := readMessage(r.Body, r.ContentLength)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	from.received.Add(int64(len(request)))
	c.cfg.Memory.ForceReserve(int64(len(request)))
	defer c.cfg.Memory.Release(int64(len(request)))
	answer, err := c.cfg.Replica.Answer(r.Context(), request)
	switch {
	case c.feed.getGeneration() != in:
		c.rejectCall(w, dropOtherGroup)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	default:
		w.Header().Set("Content-Length", strconv.Itoa(len(answer)))
		_, _ = peerWriter{w, from, c.cfg.Timing.Timeout}.Write(answer)
	}
}

// peerWriter sends at once, counts, and fails when the peer stops reading.
type peerWriter struct {
	response http.ResponseWriter
	peer     *peer
	timeout  time.Duration
}

func (w peerWriter) Write(b []byte) (written int, err error) {
	control := http.NewResponseController(w.response)
	for chunk := range slices.Chunk(b, writeSize) {
		_ = control.SetWriteDeadline(time.Now().Add(w.timeout))
		n, err := w.response.Write(chunk)
		written += n
		w.peer.sent.Add(int64(n))
		if err != nil {
			return written, err
		}
	}
	return written, control.Flush()
}
