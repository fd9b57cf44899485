package api

import (
	"crypto/rand"
	"encoding/base64"
	"strconv"
	"strings"
)

// A token is "NODE.SECRET": the name of the node that holds a mailbox, in
// base64, and 130 random bits. A message's id is "NODE.SECRET.NUMBER". Either
// gives access to the mailbox, so neither may be logged or echoed.

func newToken(peers Peers) string {
	node := "local"
	if peers != nil {
		node = peers.Name()
	}
	return base64.RawURLEncoding.EncodeToString([]byte(node)) + "." + rand.Text()
}

// parseNodeName returns the node that a token or a message's id names.
func parseNodeName(token string) (string, bool) {
	encoded, _, found := strings.Cut(token, ".")
	node, err := base64.RawURLEncoding.DecodeString(encoded)
	return string(node), found && err == nil
}

func appendMessageID(dst []byte, token string, number uint64) []byte {
	return strconv.AppendUint(append(append(dst, token...), '.'), number, 10)
}

func parseMessageID(id string) (token string, number uint64, ok bool) {
	dot := strings.LastIndexByte(id, '.')
	number, err := strconv.ParseUint(id[dot+1:], 10, 64)
	return id[:max(dot, 0)], number, err == nil
}
