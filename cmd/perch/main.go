// Command perch runs a Nostr relay or a caching edge in front of one, and loads,
// dumps and examines its data. docs/configuration.md is its reference.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/alecthomas/kong"
)

// Exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
)

type commands struct {
	Serve   serveCommand   `cmd:"" help:"Run a node."`
	Import  importCommand  `cmd:"" help:"Load events into a standalone node's data directory."`
	Export  exportCommand  `cmd:"" help:"Write a data directory's events as JSON Lines, oldest first."`
	Finder  finderCommand  `cmd:"" help:"Discover relays, and print the candidates as JSON Lines."`
	Check   checkCommand   `cmd:"" help:"Validate the settings and report what each archive allows."`
	Version versionCommand `cmd:"" help:"Print the version."`

	file configFile
}

// process is a command's environment.
type process struct {
	args           []string
	lookupEnv      func(name string) (string, bool)
	stdin          io.Reader
	stdout, stderr io.Writer
	memory         int64 // bytes allowed
}

func main() {
	memory, err := limitMemory()
	if err != nil {
		fmt.Fprintln(os.Stderr, "perch:", err)
		os.Exit(exitFailure)
	}
	os.Exit(run(&process{
		args: os.Args[1:], lookupEnv: os.LookupEnv,
		stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, memory: memory,
	}))
}

// run executes a command line and returns the exit status.
func run(p *process) int {
	status := exitUsage
	_, selected, err := p.parse()
	if err == nil {
		status, err = exitFailure, selected.Run(p)
	}
	if err == nil || errors.Is(err, errHelpShown) {
		return 0
	}
	fmt.Fprintln(p.stderr, "perch:", err)
	return status
}

// errHelpShown ends a command line after printing help.
var errHelpShown = errors.New("help was shown")

// parse reads the flags, the variables and the configuration file from the start.
func (p *process) parse() (*commands, *kong.Context, error) {
	var cli commands
	parser := kong.Must(&cli, append(newTypeMappers(),
		kong.Name("perch"),
		kong.Description("A Nostr relay, and a cache in front of one.\n\n"+
			"A setting such as --max-age is also the variable PERCH_MAX_AGE and the key max-age in the --config file."),
		kong.Writers(p.stdout, p.stderr),
		kong.Bind(p),
		computeDefaults(p.memory),
		kong.ValueFormatter(formatHelp),
	)...)
	args := p.args
	if len(args) == 0 {
		args = []string{"--help"}
	}
	helped := false
	parser.Exit = func(int) { helped = true }
	selected, err := parser.Parse(args)
	if helped {
		err = errHelpShown
	}
	return &cli, selected, err
}

func formatHelp(v *kong.Value) string {
	if v.Default == "" {
		return v.Help
	}
	return fmt.Sprintf("%s Default: %s.", v.Help, v.Default)
}
