// Package nginx runs nginx on a loopback port for tests.
package nginx

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/perch/perch/test/fixture"
)

const configTemplate = `
daemon off;
pid nginx.pid;
error_log stderr;
events {}
http {
	access_log off;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	%s
}`

// Listener is a bound socket that nginx inherits, so no other process can take its port first.
type Listener struct {
	Address string // host:port
	socket  *os.File
}

// Listen binds a loopback port until the test ends.
func Listen(t *testing.T) Listener {
	listener := fixture.Must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close()
	socket := fixture.Must(listener.File())
	t.Cleanup(func() { socket.Close() })
	return Listener{Address: listener.Addr().String(), socket: socket}
}

// Serve runs nginx until the test ends. httpBlock is the body of the http
// block, and must listen on l.Address.
func (l Listener) Serve(t *testing.T, httpBlock string) {
	program, directory := fixture.FindProgram(t, "nginx", "/usr/sbin/nginx"), t.TempDir()
	configPath := filepath.Join(directory, "nginx.conf")
	fixture.Check(t, os.WriteFile(configPath, fmt.Appendf(nil, configTemplate, httpBlock), 0o600))
	cmd := exec.Command(program, "-p", directory, "-c", configPath, "-e", "stderr")
	cmd.Stderr = t.Output()
	cmd.ExtraFiles, cmd.Env = []*os.File{l.socket}, append(os.Environ(), "NGINX=3;")
	fixture.Check(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
	})
	// nginx writes its pid file once it is listening.
	fixture.WaitUntil(t, "nginx listens", func() bool {
		_, err := os.Stat(filepath.Join(directory, "nginx.pid"))
		return err == nil
	})
}
