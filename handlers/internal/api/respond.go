package api

import (
	"net/http"
	"strconv"
	"time"

	"github.com/klauspost/compress/gzhttp"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/watched"
	"github.com/perch/perch/nostr"
)

const (
	jsonType = "application/json"

	// writeTimeout is how long a client may take to read one write.
	writeTimeout = time.Minute
)

func writeHead(w http.ResponseWriter, status int, contentType string, length int) {
	header := w.Header()
	header["Content-Type"] = []string{contentType}
	header["Content-Length"] = []string{strconv.Itoa(length)}
	w.WriteHeader(status)
}

func setWriteDeadline(w http.ResponseWriter, deadline time.Time) {
	// A host whose ResponseWriter has no deadlines applies its own.
	_ = http.NewResponseController(w).SetWriteDeadline(deadline)
}

func writeChunk(w http.ResponseWriter, chunk []byte) error {
	setWriteDeadline(w, time.Now().Add(writeTimeout))
	_, err := w.Write(chunk)
	return err
}

func writeBody(w http.ResponseWriter, status int, contentType, cacheControl string, body []byte) {
	w.Header().Set("Cache-Control", cacheControl)
	writeHead(w, status, contentType, len(body))
	_ = writeChunk(w, body) // fails only if the client has gone
}

// writeList answers with head, each event's item separated by commas, and tail.
func (a *API) writeList(w http.ResponseWriter, head string, events []*nostr.Event, item func(*nostr.Event) string, tail []byte) {
	length, retainedBytes := len(head)+max(len(events)-1, 0)+len(tail), 0
	for _, e := range events {
		length, retainedBytes = length+len(item(e)), retainedBytes+len(e.JSON)
	}
	if a.node.Memory().IsShort() && !a.config.NoCompression {
		w.Header().Set(gzhttp.HeaderNoCompression, "1")
	}
	watched.SetStoredBytes(w, retainedBytes)
	writeHead(w, http.StatusOK, jsonType, length)
	write := func(chunk []byte) error { return writeChunk(w, chunk) }
	_ = a.writeChunks(write, func(out *chunkWriter) { // fails only if the client has gone
		out.add(head)
		for i, e := range events {
			if i > 0 {
				out.add(",")
			}
			out.add(item(e))
		}
		out.buffer = append(out.buffer, tail...)
	})
}

func getEventJSON(e *nostr.Event) string { return e.JSON }

// appendEnd closes an answer's list and its object, with the members of Completeness between.
func appendEnd(dst []byte, end edge.End) []byte {
	dst = strconv.AppendBool(append(dst, `],"complete":`...), end.Complete())
	if end.Hints == 0 {
		return append(dst, '}')
	}
	dst = append(dst, `,"hints":[`...)
	for _, word := range end.Hints.Words() {
		dst = append(nostr.AppendString(dst, word), ',')
	}
	return append(dst[:len(dst)-1], "]}"...)
}

func writeNoContent(w http.ResponseWriter) {
	w.Header().Set("Cache-Control", cacheNever)
	w.WriteHeader(http.StatusNoContent)
}
