package gossip

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/big"
)

var errWrongKey = errors.New("the peer does not have the cluster key")

// deriveSecrets returns memberlist's key, and the TLS configuration for both ends of the link.
// That accepts only a peer that signs its handshake with the same derived key. The
// certificate merely carries the key, so names and validity periods are not checked.
func deriveSecrets(clusterKey [32]byte) (membershipKey []byte, link *tls.Config, err error) {
	derived, err := hkdf.Key(sha256.New, clusterKey[:], nil, "perch cluster 2", 32+ed25519.SeedSize)
	if err != nil {
		return nil, nil, err
	}
	private := ed25519.NewKeyFromSeed(derived[32:])
	public := ed25519.PublicKey(private[ed25519.SeedSize:])
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return derived[:32], &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		InsecureSkipVerify:     true, // VerifyConnection pins the key instead
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errWrongKey
			}
			return nil
		},
	}, err
}
