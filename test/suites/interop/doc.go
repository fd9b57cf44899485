// Package interop tests perch's encodings and protocols against go-nostr.
package interop
