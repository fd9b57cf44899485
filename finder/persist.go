package finder

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/cache"
)

const (
	progressKey     = "finder/progress"
	candidatePrefix = "finder/candidate/"
)

// cursor is the last event that was read for an archive.
type cursor struct {
	Seq       uint64 `json:"seq"`
	FirstSeen int64  `json:"first_seen"`
	ID        string `json:"id"`
}

func newCursor(stored *cache.Entry) cursor {
	return cursor{Seq: stored.Seq, FirstSeen: stored.FirstSeen, ID: stored.Event.ID.String()}
}

// progress is the position that the saved candidates correspond to. A crash keeps any
// subset of the records written, so it is valid only if Digest matches those found.
type progress struct {
	Store       string               `json:"store"`
	Digest      uint64               `json:"digest"`
	Cursors     map[string]cursor    `json:"cursors"`     // by archive; zero until an event is read
	Checkpoints map[string]time.Time `json:"checkpoints"` // by source: its last successful response
}

// record is one saved candidate. Each carries the salt of its sketch, which
// therefore cannot be lost while any sketch survives.
type record struct {
	Salt uint64 `json:"salt"`
	entry
}

// persister keeps the list and the progress in the store's state: one record for
// each candidate, written when it changes, and one for the progress.
type persister struct {
	progress
	store Store
	list  *candidateList
	salt  uint64
}

func newPersister(store Store, candidates *candidateList, log *slog.Logger) *persister {
	p := &persister{
		store: store, list: candidates, salt: rand.Uint64(),
		progress: progress{Store: store.ID(), Cursors: map[string]cursor{}, Checkpoints: map[string]time.Time{}},
	}
	p.loadCandidates()
	text, found := store.State(progressKey)
	var saved progress
	isComplete := json.Unmarshal([]byte(text), &saved) == nil && saved.Digest == p.Digest
	if isComplete {
		maps.Copy(p.Checkpoints, saved.Checkpoints)
	} else if found {
		log.Info("the finder's last save is incomplete: it will read its sources again")
	}
	for name, c := range saved.Cursors {
		// A store that crashed gives the numbers of its unwritten events to
		// new ones, so a cursor counts only if its own event is still there.
		if at := store.Scan(nil, c.Seq-1, 1); !isComplete || saved.Store != p.Store || len(at) == 0 || newCursor(&at[0]) != c {
			c = cursor{}
		}
		p.Cursors[name] = c
	}
	return p
}

func (p *persister) loadCandidates() {
	for _, key := range p.store.StateKeys(candidatePrefix) {
		text, _ := p.store.State(key)
		var r record
		if json.Unmarshal([]byte(text), &r) != nil || (len(p.list.entries) > 0 && r.Salt != p.salt) {
			_ = p.store.DeleteState(key) // if it stays, the next load skips it too
			continue
		}
		r.url, p.salt = strings.TrimPrefix(key, candidatePrefix), r.Salt
		p.updateDigest(r.url, text)
		p.list.entries[r.url] = &r.entry
		p.list.countSoleAuthor(&r.entry, +1)
	}
	p.list.evictTo(p.list.capacity)
	p.list.metrics.candidates.Set(float64(len(p.list.entries)))
}

// updateDigest replaces the term of url in Digest. An empty text means that the record is deleted.
func (p *persister) updateDigest(url, text string) {
	p.Digest ^= p.list.savedDigests[url]
	delete(p.list.savedDigests, url)
	if text != "" {
		sum := sha256.Sum256([]byte(url + " " + text))
		p.list.savedDigests[url] = binary.BigEndian.Uint64(sum[:])
		p.Digest ^= p.list.savedDigests[url]
	}
}

// beginCycle removes the archives and sources that are no longer configured, and
// resets the cursors if the store was emptied, which deleted the saved state too.
func (p *persister) beginCycle(archives []Archive, sources []sourceConfig) {
	if id := p.store.ID(); id != p.Store {
		p.Store = id
		clear(p.Cursors)
		for url := range p.list.entries {
			p.list.dirtyURLs[url] = struct{}{}
		}
	}
	cursors := map[string]cursor{}
	for _, a := range archives {
		cursors[a.Name] = p.Cursors[a.Name]
	}
	p.Cursors = cursors
	maps.DeleteFunc(p.Checkpoints, func(key string, _ time.Time) bool {
		return !slices.ContainsFunc(sources, func(s sourceConfig) bool { return s.getCheckpointKey() == key })
	})
}

// save writes the changes since the last save, including those that it failed
// to write. The list must not change meanwhile.
func (p *persister) save() error {
	for url := range p.list.dirtyURLs {
		text, err := p.writeCandidate(url)
		if err != nil {
			return err
		}
		p.updateDigest(url, text)
		delete(p.list.dirtyURLs, url)
	}
	encoded, err := json.Marshal(p.progress)
	if saved, _ := p.store.State(progressKey); err != nil || saved == string(encoded) {
		return err
	}
	return p.store.SetState(progressKey, string(encoded))
}

// writeCandidate saves the record of url and returns its text, or deletes the record of an evicted candidate.
func (p *persister) writeCandidate(url string) (text string, err error) {
	e := p.list.entries[url]
	if e == nil {
		return "", p.store.DeleteState(candidatePrefix + url)
	}
	encoded, err := json.Marshal(record{Salt: p.salt, entry: *e})
	if err != nil {
		return "", err
	}
	text = string(encoded)
	return text, p.store.SetState(candidatePrefix+url, text)
}
