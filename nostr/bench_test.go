package nostr_test

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func someKey(n int) nostr.PubKey { return sha256.Sum256(fmt.Append(nil, n)) }

func mentions(n int) (tags [][]string) {
	for i := range n {
		tags = append(tags, []string{"p", someKey(i).String()})
	}
	return tags
}

func BenchmarkParse(b *testing.B) {
	publish := func(content string, tags [][]string) []byte {
		return nostr.AppendPublish(nil, nostr.VerbEvent, fixture.Event(fixture.Key(1), 1, 1_700_000_000, content, tags...))
	}
	feed := fixture.Filter(`{"kinds":[1,6],"limit":100}`)
	for i := range 200 {
		feed.Authors = append(feed.Authors, someKey(i)) // unsorted, as clients send them
	}
	for _, c := range []struct {
		name    string
		message []byte
	}{
		{"one id", nostr.AppendRequest(nil, nostr.VerbReq, "s", nostr.ByIDs(nostr.ID(someKey(1))))},
		{"200 authors", nostr.AppendRequest(nil, nostr.VerbReq, "s", feed)},
		{"note", publish(strings.Repeat("A line of an ordinary note, café.\n", 6), mentions(3))},
		{"450 kB of tags", publish("", mentions(6200))},
		{"450 kB of text", publish(strings.Repeat("A \"line\" of a long article, which goes on and on.\n", 8500), nil)},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.SetBytes(int64(len(c.message)))
			b.ReportAllocs()
			for b.Loop() {
				if _, err := nostr.ParseClientMessage(c.message, nostr.Limits{}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// A zap receipt carries a whole event, escaped, in a tag that filters do not ask about.
func BenchmarkMatchAZapReceipt(b *testing.B) {
	request := fixture.Event(fixture.Key(1), 9734, 1, "", mentions(2)...)
	zap := fixture.Event(fixture.Key(2), 9735, 1, "", []string{"description", request.JSON}, mentions(1)[0])
	f := fixture.Filter(`{"#p":["%s"]}`, someKey(0))
	b.ReportAllocs()
	for b.Loop() {
		if !f.Match(zap) {
			b.Fatal("no match")
		}
	}
}
