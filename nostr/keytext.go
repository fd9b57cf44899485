package nostr

import (
	"errors"
	"fmt"
	"strings"

	"github.com/btcsuite/btcd/btcutil/bech32"
)

// ReadPubKey reads a public key in hex or npub, in either case.
func ReadPubKey(s string) (PubKey, error) { return readKey(s, "npub") }

// ReadSecretKey reads a secret key in hex or nsec, in either case.
func ReadSecretKey(s string) (*SecretKey, error) {
	scalar, err := readKey(s, "nsec")
	if err != nil {
		return nil, err
	}
	return NewSecretKey(scalar)
}

// readKey never quotes its input, which may be a secret even where a public key is expected.
func readKey(s, prefix string) (key [32]byte, err error) {
	s = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "nostr:")
	if decodeHex(key[:], s) {
		return key, nil
	}
	found, data, err := bech32.DecodeToBase256(s)
	switch {
	case err != nil && strings.HasPrefix(s, prefix):
		return [32]byte{}, fmt.Errorf("the %s is mistyped or truncated: its checksum fails", prefix)
	case err != nil:
		return [32]byte{}, fmt.Errorf("expected 64 hex digits or an %s, found %d other characters", prefix, len(s))
	case found != prefix:
		return [32]byte{}, fmt.Errorf("expected an %s, found an %.8s", prefix, found)
	case len(data) != len(key):
		return [32]byte{}, errors.New("the key is not 32 bytes long")
	}
	return [32]byte(data), nil
}
