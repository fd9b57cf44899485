package disk

import (
	"fmt"
	"slices"
	"strings"
)

// State returns the value stored under key.
func (db *DB) State(key string) (string, bool) {
	db.mu.Lock()
	value, found := db.table.get(encodeStateKey(key))
	db.mu.Unlock()
	if !found {
		return "", false
	}
	return decodeStateText(value), true
}

// SetState stores value under key, without fsync. Both may hold any bytes.
func (db *DB) SetState(key, value string) error {
	change := encodeText(encodeStateKey(key), value)
	if size := max(len(change.key), len(change.value)); size > maxField {
		return fmt.Errorf("state size %d exceeds limit %d", size, maxField)
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	return db.commit([]entry{change})
}

// DeleteState removes key, if it is there, without fsync.
func (db *DB) DeleteState(key string) error {
	db.mu.Lock()
	defer db.mu.Unlock()
	return db.commit([]entry{{key: encodeStateKey(key)}})
}

// StateKeys returns the keys that start with prefix, sorted.
func (db *DB) StateKeys(prefix string) []string {
	var keys []string
	db.mu.Lock()
	db.table.ascend(encodeStatePrefix(prefix), "", func(e entry) bool {
		// The check at the end of a shorter key may happen to complete the prefix.
		if name := decodeStateName(e.key); strings.HasPrefix(name, prefix) {
			keys = append(keys, name)
		}
		return true
	})
	db.mu.Unlock()
	slices.Sort(keys)
	return keys
}
