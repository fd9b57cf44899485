package finder

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// seenResolution is the precision of first and last seen, in seconds. Any finer, and
// every relay in use would have to be saved again in every cycle.
const seenResolution = 3600

// Candidate is a relay that might serve as an archive.
type Candidate struct {
	URL     string  `json:"url"`
	Network Network `json:"network"`
	// Authors is how many distinct authors name it: exact below 256, an estimate from there.
	Authors int `json:"authors"`
	// FirstSeen and LastSeen are the hours in which its first and last mention reached this node.
	FirstSeen time.Time `json:"first_seen"`
	LastSeen  time.Time `json:"last_seen"`
	// Sources names the archives and APIs that have mentioned it.
	Sources []string `json:"sources"`
	// Check is the latest probe, if there was one. It is shared, and must not be changed.
	Check *Check `json:"check,omitempty"`
}

// entry is a candidate as it is stored.
type entry struct {
	Network   Network  `json:"network"`
	Authors   sketch   `json:"authors,omitempty"`
	FirstSeen int64    `json:"first_seen"`
	LastSeen  int64    `json:"last_seen"`
	Sources   []string `json:"sources"` // sorted
	Check     *Check   `json:"check,omitempty"`

	url string
}

func compareByRank(a, b *entry) int {
	return cmp.Or(
		cmp.Compare(b.Authors.count(), a.Authors.count()),
		cmp.Compare(len(b.Sources), len(a.Sources)),
		cmp.Compare(b.LastSeen, a.LastSeen),
		strings.Compare(a.url, b.url),
	)
}

// candidateList holds the candidates. It is safe for concurrent use.
type candidateList struct {
	capacity, maxPerAuthor int
	metrics                *metrics

	mu               sync.Mutex
	entries          map[string]*entry
	soleAuthorCounts map[author]int // how many entries each author alone has named
	ranking          []*entry       // nil when out of date

	// The persister updates these without mu, while the list is not being changed.
	dirtyURLs    map[string]struct{} // added, changed or evicted since the last save
	savedDigests map[string]uint64   // each saved entry's term of progress.Digest
}

func newCandidateList(capacity, perAuthor int, m *metrics) *candidateList {
	return &candidateList{
		capacity: capacity, maxPerAuthor: perAuthor, metrics: m,
		entries: map[string]*entry{}, soleAuthorCounts: map[author]int{},
		dirtyURLs: map[string]struct{}{}, savedDigests: map[string]uint64{},
	}
}

// add records that a source mentioned relays at the Unix time seenAt. by is nil for an API source. It is idempotent.
func (l *candidateList) add(source string, seenAt int64, by *author, relays []relay) {
	l.mu.Lock()
	defer l.mu.Unlock()
	hour := seenAt - seenAt%seenResolution
	for _, r := range relays {
		e := l.entries[r.url]
		if e == nil {
			if by != nil && l.soleAuthorCounts[*by] >= l.maxPerAuthor {
				l.metrics.dropped[dropAuthorQuota].Inc()
				continue
			}
			if len(l.entries) >= l.capacity {
				// A tenth at a time, so that sorting is amortized over the insertions.
				l.evictTo(l.capacity - max(1, l.capacity/10))
			}
			e = &entry{url: r.url, Network: r.network, FirstSeen: hour, LastSeen: hour}
			l.entries[e.url] = e
			l.metrics.found.Inc()
		}
		changed := by != nil && l.addAuthor(e, *by)
		if at, found := slices.BinarySearch(e.Sources, source); !found {
			e.Sources, changed = slices.Insert(e.Sources, at, source), true
		}
		if hour < e.FirstSeen || hour > e.LastSeen {
			e.FirstSeen, e.LastSeen, changed = min(e.FirstSeen, hour), max(e.LastSeen, hour), true
		}
		if changed {
			l.dirtyURLs[e.url], l.ranking = struct{}{}, nil
		}
	}
	l.metrics.candidates.Set(float64(len(l.entries)))
}

func (l *candidateList) addAuthor(e *entry, a author) bool {
	l.countSoleAuthor(e, -1)
	defer l.countSoleAuthor(e, +1)
	return e.Authors.add(a)
}

// countSoleAuthor counts an entry against its author's quota until a second author
// names it. A private event is no second author: the first may have sent it.
func (l *candidateList) countSoleAuthor(e *entry, n int) {
	if len(e.Authors) > 2 || (len(e.Authors) == 2 && e.Authors[1] != anonymous) {
		return
	}
	for _, a := range e.Authors {
		if l.soleAuthorCounts[a] += n; l.soleAuthorCounts[a] == 0 {
			delete(l.soleAuthorCounts, a)
		}
	}
}

// evictTo keeps the best n entries.
func (l *candidateList) evictTo(n int) {
	if len(l.entries) <= n {
		return
	}
	for _, e := range l.getRanking()[n:] {
		l.countSoleAuthor(e, -1)
		delete(l.entries, e.url)
		if _, isSaved := l.savedDigests[e.url]; isSaved {
			l.dirtyURLs[e.url] = struct{}{}
		} else {
			delete(l.dirtyURLs, e.url)
		}
		l.metrics.dropped[dropListFull].Inc()
	}
	l.ranking = nil
}

func (l *candidateList) getRanking() []*entry {
	if l.ranking == nil {
		l.ranking = slices.SortedFunc(maps.Values(l.entries), compareByRank)
	}
	return l.ranking
}

// Candidates returns the list, best first. It does not wait for a cycle.
func (f *Finder) Candidates() []Candidate {
	l := f.list
	l.mu.Lock()
	defer l.mu.Unlock()
	candidates := make([]Candidate, len(l.entries))
	for i, e := range l.getRanking() {
		candidates[i] = Candidate{
			URL: e.url, Network: e.Network, Authors: e.Authors.count(),
			FirstSeen: time.Unix(e.FirstSeen, 0).UTC(), LastSeen: time.Unix(e.LastSeen, 0).UTC(),
			Sources: slices.Clone(e.Sources), Check: e.Check,
		}
	}
	return candidates
}

// setCheck requires url to be listed. Nothing is evicted while candidates are probed.
func (l *candidateList) setCheck(url string, c *Check) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries[url].Check, l.dirtyURLs[url] = c, struct{}{}
}
