// Command embed mounts a perch node, wholly in memory, in an ordinary Go web
// server beside that server's own pages.
//
//	go run ./examples/embed [-listen ADDR] [-archive wss://relay.example.com]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/examples/page"
	"github.com/perch/perch/handlers"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	archive := flag.String("archive", "", "a relay to cache; without one, the node keeps what is published to it until it stops")
	flag.Parse()

	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("Open http://%s/notes/\n", listener.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = serve(ctx, listener, *archive)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, listener net.Listener, archive string) error {
	// With no DataDir, nothing touches the disk.
	config := edge.Config{PublicURL: "ws://" + listener.Addr().String()}
	if archive != "" {
		config.Archives = []edge.ArchiveConfig{{URL: archive}}
	}
	node, err := edge.Start(config)
	if err != nil {
		return err
	}
	perch := handlers.New(node, handlers.Config{})

	mux := http.NewServeMux()
	mux.Handle("/notes/", http.StripPrefix("/notes/", http.FileServerFS(page.Files)))
	mux.Handle("/", perch) // WebSocket, NIP-11 and /v1
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	// perch goes first: the server would wait for its streams, which never end by themselves.
	grace, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return errors.Join(err, perch.Shutdown(grace), server.Shutdown(grace), node.Close())
}
