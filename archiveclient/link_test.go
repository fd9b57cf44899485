package archiveclient_test

import (
	"net"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
)

func TestAServerThatAcceptsAndSaysNothingDoesNotHoldUpReady(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	r := runArchive(t, nil, archiveclient.Config{URL: "ws://" + silent.Addr().String(), Timeout: 100 * time.Millisecond})
	_, err = r.Fetch(t.Context(), nostr.All())
	expectError(t, err, archiveclient.ErrUnavailable)
	_, err = r.Publish(t.Context(), newSignedNote(""))
	expectError(t, err, archiveclient.ErrUnavailable)
}
