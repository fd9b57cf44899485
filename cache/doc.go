// Package cache holds a node's events and answers filters from memory.
//
// The data directory has one record for each event. Everything else is derived at start: for every
// author, every tag and the store as a whole there is one posting list for each kind. Package
// internal/query evaluates filters over those lists.
//
// An archive writes with [Store.Commit], which waits for fsync and never evicts. A cache writes
// with [Store.Put], which does not wait, and frees memory with [Store.Evict]. Both apply
// replacement, deletion (NIP-09), expiration (NIP-40) and vanish requests (NIP-62). A gift wrap
// (NIP-59) may be deleted by its recipients as well as by its author.
package cache
