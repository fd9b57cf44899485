package main

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/nostr"
)

// A batch is large enough for signatures to be checked cheaply together.
const (
	batchRecords = 1024
	batchBytes   = 2 << 20
)

// batch is a run of records from one import file.
type batch struct {
	file     string
	records  []record
	readErr  error          // why the file was not read past these records; io.EOF at its end
	checking sync.WaitGroup // done once each record's event and err are set
}

func (b *batch) check(verifier *verify.Verifier) {
	var events []*nostr.Event
	var parsed []*record // at the same indexes
	for i := range b.records {
		r := &b.records[i]
		if r.err == nil {
			r.event, r.err = parseRecord(r.text)
		}
		if r.text = nil; r.event != nil {
			events, parsed = append(events, r.event), append(parsed, r)
		}
	}
	for i, valid := range verifier.Batch(events) {
		if !valid {
			parsed[i].err = errors.New("sig: is not the author's signature of the id")
		}
	}
}

// parseRecord reads an event, bare or in an EVENT message. The other messages
// of a relay's answer give neither an event nor an error.
func parseRecord(text []byte) (*nostr.Event, error) {
	if text[0] != '[' {
		return nostr.ParseEvent(text)
	}
	var message []jsontext.Value
	if err := json.Unmarshal(text, &message, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)); err != nil {
		return nil, fmt.Errorf("not JSON: %w", err)
	}
	switch {
	case len(message) < 2:
	case string(message[0]) == `"EVENT"` && len(message) <= 3:
		return nostr.ParseEvent(message[len(message)-1])
	case slices.Contains([]string{`"EOSE"`, `"OK"`, `"NOTICE"`, `"CLOSED"`, `"AUTH"`}, string(message[0])):
		return nil, nil
	}
	return nil, errors.New(`expected an event or an ["EVENT",…] message`)
}
