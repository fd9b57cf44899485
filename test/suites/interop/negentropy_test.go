package interop

import (
	"context"
	"encoding/hex"
	"slices"
	"sync"
	"testing"

	gonostr "github.com/nbd-wtf/go-nostr"
	gonegentropy "github.com/nbd-wtf/go-nostr/nip77/negentropy"
	"github.com/nbd-wtf/go-nostr/nip77/negentropy/storage/vector"
	"pgregory.net/rapid"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/generate"
)

// maxPrefixLength is short because go-nostr looks at only 16 bytes when it separates two ids.
const maxPrefixLength = 4

func newGoNostrSet(items []negentropy.Item, frameLimit int) *gonegentropy.Negentropy {
	storage := vector.New()
	for _, item := range items {
		storage.Insert(gonostr.Timestamp(item.CreatedAt), item.ID.String())
	}
	storage.Seal()
	return gonegentropy.New(storage, frameLimit)
}

// A wrong fingerprint would only cost rounds, so it is checked on equal sets.
func TestFingerprintsEqualThoseOfGoNostr(t *testing.T) {
	items := generate.NewSetPair(6, 5000, 0, 0, 100, 0).Local
	reply, err := newGoNostrSet(items, 0).Reconcile(hex.EncodeToString(negentropy.NewSet(items).Open()))
	if err != nil || reply != "61" {
		t.Errorf("replied %.60s, %v", reply, err)
	}
}

func TestReconcileWithGoNostrServer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p, limit := generate.DrawSetPair(t, maxPrefixLength), rapid.SampledFrom([]int{0, 4096, 20_000}).Draw(t, "limit")
		remote := newGoNostrSet(p.Remote, limit)
		have, need, err := negentropy.NewSet(p.Local).Reconcile(context.Background(), limit, len(p.Need),
			func(_ context.Context, message []byte) ([]byte, error) {
				reply, err := remote.Reconcile(hex.EncodeToString(message))
				return decodeHex(reply), err
			})
		p.ExpectDifferences(t, have, need, err)
	})
}

func TestRespondToGoNostrClient(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p, limit := generate.DrawSetPair(t, maxPrefixLength), rapid.SampledFrom([]int{0, 4096, 20_000}).Draw(t, "limit")
		client, set := newGoNostrSet(p.Local, limit), negentropy.NewSet(p.Remote)
		var found [2][]nostr.ID
		var group sync.WaitGroup
		for i, ids := range []chan string{client.Haves, client.HaveNots} {
			group.Go(func() {
				for id := range ids {
					found[i] = append(found[i], nostr.ID(decodeHex(id)))
				}
			})
		}
		for message := client.Start(); message != ""; {
			reply, err := set.Respond(decodeHex(message), limit)
			if err == nil {
				message, err = client.Reconcile(hex.EncodeToString(reply))
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		group.Wait()
		p.ExpectDifferences(t, slices.Compact(generate.SortIDs(found[0])), slices.Compact(generate.SortIDs(found[1])), nil)
	})
}

func decodeHex(text string) []byte { return fixture.Must(hex.DecodeString(text)) }
