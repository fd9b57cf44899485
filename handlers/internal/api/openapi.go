package api

import (
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/danielgtaylor/huma/v2"

	"github.com/perch/perch/nostr"
)

// event is the wire form of a nostr.Event, which keeps its JSON rather than these fields.
type event struct {
	ID        string     `json:"id" pattern:"^[0-9a-f]{64}$"`
	PubKey    string     `json:"pubkey" pattern:"^[0-9a-f]{64}$"`
	CreatedAt int64      `json:"created_at" minimum:"0"`
	Kind      nostr.Kind `json:"kind" maximum:"65535"`
	Tags      [][]string `json:"tags" nullable:"false"`
	Content   string     `json:"content"`
	Sig       string     `json:"sig" pattern:"^[0-9a-f]{128}$"`
}

// eventFilter is the wire form of a nostr.Filter, and names the parameters of its URL form.
type eventFilter struct {
	IDs     []nostr.ID     `json:"ids,omitempty" nullable:"false" doc:"Event ids, in hex."`
	Authors []nostr.PubKey `json:"authors,omitempty" nullable:"false" doc:"Public keys, in hex."`
	Kinds   []nostr.Kind   `json:"kinds,omitempty" nullable:"false"`
	Since   int64          `json:"since,omitempty" doc:"The oldest created_at, inclusive."`
	Until   int64          `json:"until,omitempty" doc:"The newest created_at, inclusive."`
	Limit   int            `json:"limit,omitempty" minimum:"0" doc:"The most stored events to return."`
	Search  string         `json:"search,omitempty" doc:"NIP-50, answered by an archive."`
}

// TransformSchema adds the members whose names the caller chooses.
func (eventFilter) TransformSchema(_ huma.Registry, s *huma.Schema) *huma.Schema {
	s.Description = `A NIP-01 filter. "#NAME" lists values of which an event must carry one in a tag of that name, ` +
		`and "&NAME" values that it must all carry. NAME may have any length.`
	s.AdditionalProperties = true
	return s
}

// filterList is the body of a query.
type filterList struct{}

// Schema allows one filter or an array of them.
func (filterList) Schema(registry huma.Registry) *huma.Schema {
	one := getSchema(registry, eventFilter{})
	return &huma.Schema{OneOf: []*huma.Schema{one, {Type: huma.TypeArray, Items: one, MinItems: new(1)}}}
}

func getSchema(registry huma.Registry, value any) *huma.Schema {
	return registry.Schema(reflect.TypeOf(value), true, "")
}

// serveOpenAPI makes the document when it is first asked for, which keeps start-up short.
func serveOpenAPI(routes []route) handler {
	document := sync.OnceValue(func() []byte { return marshal(describe(routes)) })
	return func(c call) error {
		writeBody(c.w, http.StatusOK, jsonType, "public, max-age=300", document())
		return nil
	}
}

func describe(routes []route) *huma.OpenAPI {
	registry := huma.NewMapRegistry("#/components/schemas/", huma.DefaultSchemaNamer)
	registry.RegisterTypeAlias(reflect.TypeFor[nostr.Event](), reflect.TypeFor[event]())
	registry.RegisterTypeAlias(reflect.TypeFor[nostr.ID](), reflect.TypeFor[string]())
	registry.RegisterTypeAlias(reflect.TypeFor[nostr.PubKey](), reflect.TypeFor[string]())
	document := &huma.OpenAPI{
		OpenAPI: "3.1.0",
		Info:    &huma.Info{Title: "perch", Version: "1", Description: "Nostr over HTTP and server-sent events."},
		Components: &huma.Components{Schemas: registry, SecuritySchemes: map[string]*huma.SecurityScheme{
			"nostr":   {Type: "http", Scheme: "nostr", Description: "A NIP-98 event in base64."},
			"channel": {Type: "http", Scheme: "bearer", Description: "The token that a channel sends first."},
		}},
	}
	for _, r := range routes {
		operation := &huma.Operation{
			OperationID: r.id, Method: r.method, Path: r.path, Summary: r.summary,
			Parameters: r.parameters(registry), Responses: r.responses(registry), Security: r.security(),
		}
		if r.body != nil {
			operation.RequestBody = &huma.RequestBody{Required: true, Content: content(jsonType, getSchema(registry, r.body))}
		}
		document.AddOperation(operation)
	}
	return document
}

func content(mediaType string, schema *huma.Schema) map[string]*huma.MediaType {
	return map[string]*huma.MediaType{mediaType: {Schema: schema}}
}

func (r route) security() []map[string][]string {
	switch {
	case r.needsToken:
		return []map[string][]string{{"channel": {}}}
	case r.messages != nil:
		return []map[string][]string{{}, {"nostr": {}}}
	}
	return []map[string][]string{{}, {"nostr": {}}, {"channel": {}}}
}

func (r route) parameters(registry huma.Registry) (parameters []*huma.Param) {
	text := getSchema(registry, "")
	add := func(in, name string, schema *huma.Schema, description string) *huma.Param {
		p := &huma.Param{In: in, Name: name, Schema: schema, Description: description, Required: in == "path"}
		parameters = append(parameters, p)
		return p
	}
	if _, name, ok := strings.Cut(strings.TrimSuffix(r.path, "}"), "{"); ok {
		add("path", name, text, "")
	}
	if r.urlFilter {
		members := registry.Schema(reflect.TypeFor[eventFilter](), false, "").Properties
		for _, name := range slices.Sorted(maps.Keys(members)) {
			add("query", name, members[name], members[name].Description).Explode = new(false)
		}
		add("query", "tags", &huma.Schema{Type: huma.TypeObject, AdditionalProperties: text},
			anyOfPrefix+"NAME=a,b for any of the values, and "+allOfPrefix+"NAME=a,b for all of them.").Explode = new(true)
		add("query", "filter", text, "A filter or an array of filters in JSON, in place of every other parameter.")
	}
	if _, ok := r.answer.(channelAnswer); ok {
		add("query", "full", getSchema(registry, false), "Send events in place of ids.")
	}
	if r.messages != nil {
		add("header", "Last-Event-ID", text, "Resume after this message.")
	} else if r.method == http.MethodGet {
		add("header", "If-None-Match", text, "The ETag of an earlier answer.")
	}
	return parameters
}

func (r route) responses(registry huma.Registry) map[string]*huma.Response {
	responses := map[string]*huma.Response{
		"default": {Description: "A refusal.", Content: content(problemType, getSchema(registry, problem{}))},
	}
	switch {
	case r.messages != nil:
		responses["200"] = &huma.Response{Description: "Server-sent events.", Content: content(sseType, r.messageSchema(registry))}
	case r.answer == nil:
		responses["204"] = &huma.Response{Description: "Done."}
	default:
		responses["200"] = &huma.Response{Description: "The answer.", Content: content(jsonType, getSchema(registry, r.answer))}
		if r.method == http.MethodGet {
			responses["304"] = &huma.Response{Description: "The answer is as it was."}
		}
	}
	return responses
}

func (r route) messageSchema(registry huma.Registry) *huma.Schema {
	message := &huma.Schema{}
	for _, name := range slices.Sorted(maps.Keys(r.messages)) {
		message.OneOf = append(message.OneOf, &huma.Schema{
			Title: name, Type: huma.TypeObject, Required: []string{"event", "data"},
			Properties: map[string]*huma.Schema{
				"id":    {Type: huma.TypeString},
				"event": {Type: huma.TypeString, Enum: []any{name}},
				"data":  getSchema(registry, r.messages[name]),
			},
		})
	}
	return &huma.Schema{Type: huma.TypeArray, Items: message}
}
