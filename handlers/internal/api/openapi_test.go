package api_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/danielgtaylor/huma/v2"
)

type document struct {
	Paths map[string]map[string]struct {
		Responses map[string]struct {
			Content map[string]struct{ Schema *huma.Schema }
		}
	}
	Components struct{ Schemas map[string]*huma.Schema }
}

func (d *document) schema(method, path, status, mediaType string) *huma.Schema {
	return d.Paths[path][strings.ToLower(method)].Responses[status].Content[mediaType].Schema
}

// faults returns how a JSON text departs from a schema of the document.
func (d *document) faults(schema *huma.Schema, text string) []error {
	registry := huma.NewMapRegistry("#/components/schemas/", huma.DefaultSchemaNamer)
	for name, s := range d.Components.Schemas {
		s.PrecomputeMessages()
		registry.Map()[name] = s
	}
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return []error{err}
	}
	var result huma.ValidateResult
	schema.PrecomputeMessages()
	huma.Validate(registry, schema, huma.NewPathBuffer(nil, 0), huma.ModeReadFromServer, value, &result)
	return result.Errors
}

func TestWhatTheAPISendsIsWhatItsOpenAPIDocumentSays(t *testing.T) {
	s := startNode(t)
	var d document
	if err := json.Unmarshal([]byte(s.getJSON("/openapi.json").body), &d); err != nil {
		t.Fatal(err)
	}
	check := func(schema *huma.Schema, text string) {
		t.Helper()
		if faults := d.faults(schema, text); len(faults) > 0 {
			t.Errorf("%s: %v", text, faults)
		}
	}
	e := newNote(1, "", []string{"t", "x"})
	channel := s.openChannel()
	messages := []string{`{"event":"token","data":` + channel.data + `}`}
	for _, c := range []struct{ method, route, path, body string }{
		{"POST", "/v1/events", "/v1/events", e.JSON},
		{"GET", "/v1/events/{id}", "/v1/events/" + e.ID.String(), ""},
		{"GET", "/v1/query", "/v1/query?kinds=7", ""},
		{"POST", "/v1/query", "/v1/query", "{}"},
		{"POST", "/v1/channel/query", "/v1/channel/query", "{}"},
		{"POST", "/v1/channel/query", "/v1/channel/query?full=1", "{}"},
	} {
		r := s.expectStatus(http.StatusOK, c.method, c.path, c.body, channel.bearer...)
		check(d.schema(c.method, c.route, "200", "application/json"), r.body)
	}
	protected := s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/events", newNote(2, "", []string{"-"}).JSON, channel.bearer...)
	check(d.schema("POST", "/v1/events", "default", "application/problem+json"), protected.body)

	s.publishEvents(newNote(3, ""))
	for name := ""; name != "message"; {
		name, _ = channel.next()
		messages = append(messages, `{"event":"`+name+`","data":`+channel.data+`}`)
	}
	check(d.schema("GET", "/v1/channel", "200", "text/event-stream"), "["+strings.Join(messages, ",")+"]")

	for _, wrong := range []string{`{"events":[]}`, `{"events":[],"complete":true,"more":1}`, `{"events":[{}],"complete":true}`} {
		if d.faults(d.schema("GET", "/v1/query", "200", "application/json"), wrong) == nil {
			t.Errorf("the document allows %s", wrong)
		}
	}
}
