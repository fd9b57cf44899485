package nostr_test

import (
	"encoding/csv"
	"encoding/hex"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/btcsuite/btcd/btcutil/bech32"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestPublishedSignatureVectorsGetTheirVerdict(t *testing.T) {
	data, err := os.ReadFile(fixture.RealData(t, "bip340.csv"))
	equal(t, "error", err, nil)
	rows, err := csv.NewReader(strings.NewReader(string(data))).ReadAll()
	equal(t, "error", err, nil)
	equal(t, "rows", len(rows), 20)
	for _, row := range rows[1:] {
		raw, _ := hex.DecodeString(row[2] + row[4] + row[5])
		if len(raw) == 128 { // Nostr signs only 32-byte messages
			e := nostr.Draft{}.Unsigned(nostr.PubKey(raw))
			e.ID, e.JSON = nostr.ID(raw[32:]), strings.Replace(e.JSON, strings.Repeat("0", 128), hex.EncodeToString(raw[64:]), 1)
			equal(t, "vector "+row[0], e.Verify(), row[6] == "TRUE")
		}
		if row[1] != "" {
			key, err := nostr.ReadSecretKey(row[1])
			equal(t, "error", err, nil)
			equal(t, "key of vector "+row[0], key.PubKey(), nostr.PubKey(raw))
		}
	}
}

func TestAForgedCopyHasTheRealIDButDoesNotVerify(t *testing.T) {
	e, other := fixture.Event(fixture.Key(1), 1, 1, "a"), fixture.Event(fixture.Key(1), 1, 1, "b")
	forged, err := nostr.ParseEvent([]byte(strings.Replace(e.JSON, fmt.Sprintf("%x", e.Signature()), fmt.Sprintf("%x", other.Signature()), 1)))
	equal(t, "error", err, nil)
	equal(t, "id", forged.ID, e.ID)
	equal(t, "verdicts", []bool{e.Verify(), forged.Verify()}, []bool{true, false})
}

func TestKeysAreReadAsPeopleWriteThemAndSecretsAreNeverShown(t *testing.T) {
	scalar, public := fixture.Scalar(1), fixture.Key(1).PubKey()
	secret := hex.EncodeToString(scalar[:])
	nsec, _ := bech32.EncodeFromBase256("nsec", scalar[:])
	npub, _ := bech32.EncodeFromBase256("npub", public[:])
	for _, text := range []string{npub, "nostr:" + npub, " " + strings.ToUpper(public.String()) + "\r\n"} {
		got, err := nostr.ReadPubKey(text)
		equal(t, text, []any{got, err}, []any{public, nil})
	}
	key, err := nostr.ReadSecretKey(nsec + "\n")
	equal(t, "error", err, nil)
	equal(t, "printed", fmt.Sprintf("%+v", key), "secret key of "+public.String())

	_, err = nostr.ReadPubKey(nsec)
	equal(t, "error", fmt.Sprint(err), "expected an npub, found an nsec")
	for text, cause := range map[string]string{
		nsec[:60]: "checksum", secret[:63]: "64 hex digits", npub: "found an npub",
		strings.Repeat("0", 64): "range", strings.Repeat("f", 64): "range",
	} {
		_, err := nostr.ReadSecretKey(text)
		expectError(t, text, err, cause)
		equal(t, "the error quotes the key", strings.Contains(fmt.Sprint(err), text[8:20]), false)
	}
}
