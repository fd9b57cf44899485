// Package nostr holds the protocol's values: events, filters, wire messages and
// signatures. It does no I/O.
//
// An event is kept as its canonical wire JSON, so that serving it is a copy.
// Nothing that a parser returns aliases its input.
package nostr
