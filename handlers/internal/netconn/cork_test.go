package netconn

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestACorkedConnectionDefersShortWritesAndLosesNone(t *testing.T) {
	for name, c := range map[string]struct {
		sizes      []int
		header     http.Header
		isDeferred bool // after the last write
	}{
		"one short write":     {sizes: []int{4096}, isDeferred: true},
		"any short size":      {sizes: []int{1234}, isDeferred: true},
		"short, then long":    {sizes: []int{4096, 100_000}},
		"three short writes":  {sizes: []int{1, 2, 3}, isDeferred: true},
		"one long write":      {sizes: []int{maxDeferredBytes + 1}},
		"an interim response": {sizes: []int{25}, header: http.Header{"Expect": {"100-continue"}}},
	} {
		t.Run(name, func(t *testing.T) {
			server, client := net.Pipe()
			defer client.Close()
			conn := &Corkable{Conn: server}
			request := httptest.NewRequestWithContext(WithCorkable(t.Context(), conn), http.MethodPost, "/", nil)
			request.Header = c.header
			var expected strings.Builder
			handler := Cork(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				for i, size := range c.sizes {
					if _, err := io.WriteString(io.MultiWriter(conn, &expected), strings.Repeat("abc"[i:i+1], size)); err != nil {
						t.Error(err)
					}
				}
				if isDeferred := conn.deferred != nil; isDeferred != c.isDeferred {
					t.Errorf("the last write is deferred: %v, expected %v", isDeferred, c.isDeferred)
				}
			}))
			go func() {
				defer server.Close()
				handler(httptest.NewRecorder(), request)
			}()
			if received, _ := io.ReadAll(client); string(received) != expected.String() {
				t.Errorf("received %d bytes, expected %d", len(received), expected.Len())
			}
		})
	}
}
