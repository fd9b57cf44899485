package nostr

import (
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/btcsuite/btcd/btcec/v2"
	"github.com/btcsuite/btcd/btcec/v2/schnorr"
)

// Verify reports whether the author signed the event's id (BIP-340).
func (e *Event) Verify() bool {
	sig := e.Signature()
	// btcec reduces s modulo the group order, where BIP-340 refuses it.
	var s btcec.ModNScalar
	if overflow := s.SetByteSlice(sig[32:]); overflow {
		return false
	}
	point, err := schnorr.ParsePubKey(e.PubKey[:])
	if err != nil {
		return false
	}
	parsed, err := schnorr.ParseSignature(sig[:])
	return err == nil && parsed.Verify(e.ID[:], point)
}

// Draft holds the fields of an event that its author chooses.
type Draft struct {
	CreatedAt int64
	Kind      Kind
	Tags      [][]string
	Content   string
}

func (d Draft) toParts(author PubKey) *eventParts {
	p := &eventParts{pubKey: author, createdAt: d.CreatedAt, kind: d.Kind, content: AppendString(nil, d.Content)}
	p.tags = appendList(nil, d.Tags, func(dst []byte, tag []string) []byte { return appendList(dst, tag, AppendString) })
	p.id = p.computeID()
	return p
}

// Unsigned returns the event with its correct id and a signature of zeros.
func (d Draft) Unsigned(author PubKey) *Event { return d.toParts(author).toEvent() }

// SecretKey signs events. Printing one shows only its public key.
type SecretKey struct {
	secret *btcec.PrivateKey
	public PubKey
}

// NewSecretKey returns the key with that scalar.
func NewSecretKey(scalar [32]byte) (*SecretKey, error) {
	var n btcec.ModNScalar
	if overflow := n.SetBytes(&scalar); overflow != 0 || n.IsZero() {
		return nil, errors.New("the secret key is outside the range of secp256k1")
	}
	secret := btcec.PrivKeyFromScalar(&n)
	return &SecretKey{secret: secret, public: PubKey(schnorr.SerializePubKey(secret.PubKey()))}, nil
}

// GenerateSecretKey returns a random key.
func GenerateSecretKey() *SecretKey {
	for {
		var scalar [32]byte
		rand.Read(scalar[:])
		if key, err := NewSecretKey(scalar); err == nil {
			return key
		}
	}
}

// PubKey returns the public key.
func (k *SecretKey) PubKey() PubKey { return k.public }

func (k *SecretKey) String() string { return "secret key of " + k.public.String() }

// Sign makes the draft an event. Equal drafts give equal events.
func (k *SecretKey) Sign(d Draft) (*Event, error) {
	p := d.toParts(k.public)
	secret := *k.secret // signing may negate the scalar in place
	sig, err := schnorr.Sign(&secret, p.id[:], schnorr.FastSign())
	if err != nil {
		return nil, fmt.Errorf("signing an event: %w", err)
	}
	p.sig = [64]byte(sig.Serialize())
	return p.toEvent(), nil
}
