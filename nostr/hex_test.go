package nostr_test

import (
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
)

func TestOnlyLowercaseHexDigitsAreTakenAtEveryPosition(t *testing.T) {
	for position := range 64 {
		for c := range 256 {
			text := []byte(strings.Repeat("0123456789abcdef", 4))
			text[position] = byte(c)
			id, err := nostr.ParseID(string(text))
			if isDigit := strings.IndexByte("0123456789abcdef", byte(c)) >= 0; isDigit != (err == nil) || (isDigit && id.String() != string(text)) {
				t.Fatalf("%q: got %s, %v", text, id, err)
			}
		}
	}
}
