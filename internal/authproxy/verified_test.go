package authproxy

import (
	"strings"
	"testing"

	"github.com/perch/perch/test/fixture"
)

func TestCopiesOfAVerifiedEventShareTheFirstAndAForgedOneIsNoCopy(t *testing.T) {
	var pool Pool
	first := fixture.Event(fixture.Key(1), 1, 1, "hello")
	again, forged := *first, *first
	forged.JSON = first.JSON[:len(first.JSON)-130] + strings.Repeat("0", 128) + `"}`
	if pool.Verify(&forged) != nil || pool.Verify(first) != first || pool.Verify(&again) != first || pool.Verify(&forged) != nil {
		t.Error("expected the first for its copy, and nothing for a forgery before or after it")
	}
	for at := range int64(5) {
		pool.Verify(fixture.Event(fixture.Key(1), 1, at, strings.Repeat("x", (maxVerifiedBytes/2)/2)))
	}
	if pool.Verify(&again) != &again {
		t.Error("the first is never forgotten")
	}
}
