package nostr

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Kind says what an event means, and by its range how it is stored.
type Kind uint16

// The kinds that a relay acts on.
const (
	KindDeletion Kind = 5     // NIP-09
	KindVanish   Kind = 62    // NIP-62
	KindGiftWrap Kind = 1059  // NIP-59
	KindAuth     Kind = 22242 // NIP-42
	KindHTTPAuth Kind = 27235 // NIP-98
)

// Replaceable kinds keep one event for each author.
func (k Kind) Replaceable() bool { return k == 0 || k == 3 || (k >= 10000 && k < 20000) }

// Ephemeral kinds reach subscribers and are never stored.
func (k Kind) Ephemeral() bool { return k >= 20000 && k < 30000 }

// Addressable kinds keep one event for each author and d tag.
func (k Kind) Addressable() bool { return k >= 30000 && k < 40000 }

// KindSet is some kinds, or all of them. Its zero value is empty.
type KindSet struct {
	All   bool
	Kinds []Kind
}

// Has reports whether k is in the set.
func (s KindSet) Has(k Kind) bool { return s.All || slices.Contains(s.Kinds, k) }

// Empty reports whether the set has no kind.
func (s KindSet) Empty() bool { return !s.All && len(s.Kinds) == 0 }

func (s KindSet) String() string {
	switch {
	case s.All:
		return "all"
	case s.Empty():
		return "none"
	}
	return string(appendEach(nil, s.Kinds, appendKind))
}

// UnmarshalText reads "all", "none" or kinds separated by commas.
func (s *KindSet) UnmarshalText(text []byte) error {
	list := strings.ToLower(strings.TrimSpace(string(text)))
	*s = KindSet{All: list == "all"}
	if s.All || list == "none" {
		return nil
	}
	for item := range strings.SplitSeq(list, ",") {
		kind, err := strconv.ParseUint(strings.TrimSpace(item), 10, 16)
		if err != nil {
			return fmt.Errorf(`%q is not a kind from 0 to 65535, "all" or "none"`, item)
		}
		s.Kinds = append(s.Kinds, Kind(kind))
	}
	s.Kinds = sortedSet(s.Kinds)
	return nil
}

func appendKind(dst []byte, k Kind) []byte { return strconv.AppendUint(dst, uint64(k), 10) }
