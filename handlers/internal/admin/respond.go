package admin

import (
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
)

// object is a JSON object in a response.
type object map[string]any

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.MarshalWrite(w, body, json.Deterministic(true), // fails only when the client has gone
		jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true), // in archives' NIP-11 documents
		jsonv1.FormatDurationAsNano(true), jsonv1.OmitEmptyWithLegacySemantics(true)) // for archiveclient's types
}

func writeError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, object{"error": message})
}

// serveAction authorizes a request, passes its body to run, and writes the result. An error is the client's fault.
func (s *server) serveAction(run func(r *http.Request, body []byte) (object, error)) http.Handler {
	return s.protectAction(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, int64(s.Node.Limits().MaxMessage)))
		if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
			writeError(w, http.StatusRequestEntityTooLarge, fmt.Sprintf("the body is over the limit of %d bytes (max-message)", tooLarge.Limit))
		} else if err != nil {
			writeError(w, http.StatusBadRequest, "reading the body: "+err.Error())
		} else if result, err := run(r, body); err != nil {
			writeError(w, http.StatusBadRequest, err.Error())
		} else {
			writeJSON(w, http.StatusOK, result)
		}
	})
}
