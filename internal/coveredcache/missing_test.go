package coveredcache

import (
	"testing"
	"time"

	"github.com/perch/perch/cache"
)

func TestAnEventThatAConcurrentPageCommitsIsNotMissing(t *testing.T) {
	c, e := newTestCache(t, 1<<30), newNote(alice, 1)
	isMissing := make(chan bool)
	c.mu.Lock() // as a commit does
	go func() { isMissing <- c.IsMissing(0, e) }()
	time.Sleep(20 * time.Millisecond) // for it to reach the lock; otherwise the test is only weaker
	c.store.Put(e, cache.Source{Archives: 1}, true)
	c.archives[0].coverage.Grant(new(filterByAuthor(alice)), c.Now(), int64(maxAge))
	c.mu.Unlock()
	if <-isMissing {
		t.Error("the event is reported missing")
	}
}
