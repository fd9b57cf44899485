package deploy

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/nginx"
)

// writeCertificate writes httptest's certificate, valid for *.example.com, under certbot's file names.
func writeCertificate(t *testing.T) (directory string, roots *x509.CertPool) {
	server := httptest.NewTLSServer(nil)
	server.Close()
	directory, roots = t.TempDir(), x509.NewCertPool()
	roots.AddCert(server.Certificate())
	for name, block := range map[string]*pem.Block{
		"fullchain.pem": {Type: "CERTIFICATE", Bytes: server.Certificate().Raw},
		"privkey.pem":   {Type: "PRIVATE KEY", Bytes: fixture.Must(x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey))},
	} {
		fixture.Check(t, os.WriteFile(filepath.Join(directory, name), pem.EncodeToMemory(block), 0o600))
	}
	return directory, roots
}

// queryThroughNginx sends long query strings through deploy/nginx/perch.conf.
func queryThroughNginx(t *testing.T) {
	node := harness.StartProcess(t)
	note := fixture.Event(fixture.Key(1), 1, 1_700_000_000, "hello")
	node.Dial().MustPublish(note)
	certificateDirectory, roots := writeCertificate(t)
	listener := nginx.Listen(t)
	listener.Serve(t, strings.NewReplacer(
		"listen 443", "listen "+listener.Address,
		"listen [::]:443", "# listen [::]:443",
		"127.0.0.1:7447", node.Addr,
		"/etc/letsencrypt/live/relay.example.com", certificateDirectory,
	).Replace(readRepositoryFile(t, "deploy/nginx/perch.conf")))

	for _, protocolMajor := range []int{1, 2} {
		transport := &http.Transport{
			TLSClientConfig:   &tls.Config{RootCAs: roots, ServerName: "relay.example.com"},
			ForceAttemptHTTP2: protocolMajor == 2,
		}
		t.Cleanup(transport.CloseIdleConnections)
		client := http.Client{Transport: transport, Timeout: fixture.Timeout}
		for _, authorCount := range []int{130, 300, 6000} {
			t.Run(fmt.Sprintf("HTTP%d, %d authors", protocolMajor, authorCount), func(t *testing.T) {
				authors := []string{note.PubKey.String()}
				for i := 1; i < authorCount; i++ {
					authors = append(authors, fmt.Sprintf("%x", fixture.Scalar(i)))
				}
				response, err := client.Get("https://" + listener.Address + "/v1/query?authors=" + strings.Join(authors, ","))
				if err != nil {
					t.Fatalf("%.100v", errors.Unwrap(err)) // the outer error repeats the URL
				}
				defer response.Body.Close()
				body := string(fixture.Must(io.ReadAll(response.Body)))
				if response.StatusCode != http.StatusOK || response.ProtoMajor != protocolMajor || !strings.Contains(body, note.JSON) {
					t.Errorf("got %s %s, expected 200 with the note: %.200s", response.Proto, response.Status, body)
				}
			})
		}
	}
}
