package lww

import (
	"cmp"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

type memoryStorage struct {
	values map[string]string
	err    error
}

func newStorage() *memoryStorage { return &memoryStorage{values: map[string]string{}} }

func (m *memoryStorage) State(key string) (string, bool) {
	value, ok := m.values[key]
	return value, ok
}
func (m *memoryStorage) StateKeys(string) []string    { return slices.Collect(maps.Keys(m.values)) }
func (m *memoryStorage) DeleteState(key string) error { delete(m.values, key); return nil }

func (m *memoryStorage) SetState(key, value string) error {
	if m.err == nil {
		m.values[key] = value
	}
	return m.err
}

// listEntries reads the set one entry per page, and sorts the entries by key.
func listEntries(s *Set) (entries []Entry) {
	for cursor := uint64(0); cursor < s.LastSeq(); {
		var page []Entry
		page, cursor = s.ListChanges(cursor, 1)
		entries = append(entries, page...)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Key, b.Key) })
	return entries
}

func TestMergeInAnyOrderKeepsTheNewestEntriesAcrossReloads(t *testing.T) {
	var entries []Entry
	for i := range int64(50) {
		entries = append(entries, Entry{Key: strconv.FormatInt(100+i, 10), Time: i})
	}
	maxBytes := 10 * entries[0].getSize()
	for seed := range uint64(20) {
		storage := newStorage()
		s := Load(storage, "set.", maxBytes)
		for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(len(entries)) {
			s.Merge(entries[i])
			if err := s.Save(); err != nil {
				t.Fatal(err)
			}
		}
		s = Load(storage, "set.", maxBytes)
		if got := listEntries(s); !slices.Equal(got, entries[40:]) || len(storage.values) != 10 || slices.ContainsFunc(entries, s.Accepts) {
			t.Fatalf("seed %d: %d stored, entries %v; expected only the 10 newest", seed, len(storage.values), got)
		}
	}
}

func TestTheHigherVersionWinsThenTheLowerValue(t *testing.T) {
	s, winner := Load(newStorage(), "", math.MaxInt64), Entry{Key: "k", Version: 2, Value: "b"}
	s.Merge(Entry{Key: "k", Version: 2, Value: "c"}, winner)
	cursor := s.LastSeq()
	s.Merge(Entry{Key: "k", Version: 1, Value: "a", Time: 9}, winner)
	if changes, _ := s.ListChanges(cursor, math.MaxInt64); len(changes) > 0 || !slices.Equal(listEntries(s), []Entry{winner}) {
		t.Errorf("changes %v, entries %v; expected no change to %v", changes, listEntries(s), winner)
	}
}

func TestSaveRetriesAfterAnError(t *testing.T) {
	storage := newStorage()
	s := Load(storage, "", math.MaxInt64)
	s.Merge(Entry{Key: "k"})
	if storage.err = errors.New("disk full"); !errors.Is(s.Save(), storage.err) {
		t.Error("Save did not return the storage error")
	}
	if storage.err = nil; s.Save() != nil || len(storage.values) != 1 {
		t.Errorf("%d entries stored after the retry, expected 1", len(storage.values))
	}
}
