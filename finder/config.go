package finder

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/url"
	"time"

	"github.com/jmespath-community/go-jmespath"
	"go.yaml.in/yaml/v3"

	"github.com/perch/perch/archiveclient"
)

// Config is the YAML under "finder:". Decode it over DefaultConfig.
type Config struct {
	// Interval is the delay between two cycles.
	Interval Duration `yaml:"interval"`
	// MaxCandidates bounds the list.
	MaxCandidates int `yaml:"max_candidates"`
	// MaxPerAuthor bounds the candidates that only one author mentions.
	MaxPerAuthor int          `yaml:"max_per_author"`
	Events       eventsConfig `yaml:"events"`
	API          apiConfig    `yaml:"api"`
	Checks       checksConfig `yaml:"checks"`
}

// eventsConfig configures the mining of stored events.
type eventsConfig struct {
	Enabled        bool `yaml:"enabled"`
	BatchSize      int  `yaml:"batch_size"`
	ParallelRelays int  `yaml:"parallel_relays"`
	// MaxRelayTime bounds one archive's share of a cycle. Zero is no bound.
	MaxRelayTime Duration `yaml:"max_relay_time"`
	// MaxDuration bounds all the mining of a cycle.
	MaxDuration Duration `yaml:"max_duration"`
}

// apiConfig configures the HTTP sources.
type apiConfig struct {
	Enabled         bool           `yaml:"enabled"`
	Cooldown        Duration       `yaml:"cooldown"`
	RequestDelay    Duration       `yaml:"request_delay"`
	MaxResponseSize int64          `yaml:"max_response_size"`
	Sources         []sourceConfig `yaml:"sources"`
}

// sourceConfig is an HTTP endpoint that lists relays. Zero values mean the defaults.
type sourceConfig struct {
	URL     string `yaml:"url"`
	Enabled *bool  `yaml:"enabled,omitempty"`
	// Expression is the JMESPath that picks the URLs out of the response.
	Expression     string   `yaml:"expression,omitempty"`
	Timeout        Duration `yaml:"timeout,omitempty"`
	ConnectTimeout Duration `yaml:"connect_timeout,omitempty"`
	// AllowInsecure accepts any TLS certificate, and a redirect from https to http.
	AllowInsecure bool `yaml:"allow_insecure,omitempty"`
	// AllowPrivate lets the host name in URL resolve into the operator's own network.
	AllowPrivate bool `yaml:"allow_private,omitempty"`
}

// checksConfig configures the probing of candidates.
type checksConfig struct {
	Enabled bool `yaml:"enabled"`
	// Top is how many of the best candidates are probed.
	Top      int      `yaml:"top"`
	Parallel int      `yaml:"parallel"`
	Cooldown Duration `yaml:"cooldown"`
	// Timeout bounds each step of a probe.
	Timeout Duration `yaml:"timeout"`
}

// DefaultConfig mines stored events and touches no network.
func DefaultConfig() Config {
	const day = Duration(24 * time.Hour)
	return Config{
		Interval: Duration(5 * time.Minute), MaxCandidates: 10_000, MaxPerAuthor: 50,
		Events: eventsConfig{Enabled: true, BatchSize: 100, ParallelRelays: 50, MaxDuration: day},
		API:    apiConfig{Enabled: true, Cooldown: day, RequestDelay: Duration(time.Second), MaxResponseSize: 5 << 20},
		Checks: checksConfig{Top: 100, Parallel: 4, Cooldown: day, Timeout: Duration(10 * time.Second)},
	}
}

// Validate names every setting that is wrong.
func (c Config) Validate() error {
	errs := []error{
		checkMinimum("interval", c.Interval, 1),
		checkRange("max_candidates", c.MaxCandidates, 1, 1_000_000),
		checkMinimum("max_per_author", c.MaxPerAuthor, 1),
		checkRange("events.batch_size", c.Events.BatchSize, 1, 100_000),
		checkMinimum("events.parallel_relays", c.Events.ParallelRelays, 1),
		checkMinimum("events.max_relay_time", c.Events.MaxRelayTime, 0),
		checkMinimum("events.max_duration", c.Events.MaxDuration, 1),
		checkMinimum("api.cooldown", c.API.Cooldown, 0),
		checkMinimum("api.request_delay", c.API.RequestDelay, 0),
		checkRange("api.max_response_size", c.API.MaxResponseSize, 1, 1<<30),
		checkMinimum("checks.top", c.Checks.Top, 1),
		checkRange("checks.parallel", c.Checks.Parallel, 1, 256),
		checkMinimum("checks.cooldown", c.Checks.Cooldown, 0),
		checkMinimum("checks.timeout", c.Checks.Timeout, 1),
	}
	for i, s := range c.API.Sources {
		if err := s.withDefaults().validate(); err != nil {
			errs = append(errs, fmt.Errorf("finder.api.sources[%d] (%s): %w", i, s.getRedactedURL(), err))
		}
	}
	return errors.Join(errs...)
}

func checkMinimum[T int | Duration](field string, value, minimum T) error {
	if value < minimum {
		return fmt.Errorf("finder.%s is %v: it must be at least %v", field, value, minimum)
	}
	return nil
}

func checkRange[T int | int64](field string, value, minimum, maximum T) error {
	if value < minimum || value > maximum {
		return fmt.Errorf("finder.%s is %d: it must be from %d to %d", field, value, minimum, maximum)
	}
	return nil
}

// getRedactedURL is the source's URL without its credentials.
func (s sourceConfig) getRedactedURL() string { return archiveclient.Redact(s.URL) }

func (s sourceConfig) isEnabled() bool { return s.Enabled == nil || *s.Enabled }

func (s sourceConfig) withDefaults() sourceConfig {
	s.Expression = cmp.Or(s.Expression, "[*]")
	s.Timeout = cmp.Or(s.Timeout, Duration(30*time.Second))
	s.ConnectTimeout = cmp.Or(s.ConnectTimeout, min(s.Timeout, Duration(10*time.Second)))
	return s
}

func (s sourceConfig) validate() error {
	u, err := url.Parse(s.URL)
	switch {
	case err != nil || u.Hostname() == "" || (u.Scheme != "http" && u.Scheme != "https"):
		return errors.New("url must be an http:// or https:// address")
	case s.Timeout < 0 || s.ConnectTimeout < 0:
		return errors.New("timeout and connect_timeout must not be negative")
	case s.ConnectTimeout > s.Timeout:
		return fmt.Errorf("connect_timeout (%v) is longer than timeout (%v)", s.ConnectTimeout, s.Timeout)
	}
	if _, err := recoverPanic(func() (any, error) { return jmespath.Compile(s.Expression) }); err != nil {
		return fmt.Errorf("expression %q is not JMESPath: %w", s.Expression, err)
	}
	return nil
}

// Duration is a time.Duration that YAML may give as seconds (300, 0.5) or with a unit (5m).
type Duration time.Duration

func (d Duration) String() string { return time.Duration(d).String() }

// UnmarshalYAML reads either form.
func (d *Duration) UnmarshalYAML(node *yaml.Node) error {
	var seconds float64
	if node.Decode(&seconds) == nil && math.Abs(seconds) < math.MaxInt64/float64(time.Second) {
		*d = Duration(math.Round(seconds * float64(time.Second)))
		return nil
	}
	parsed, err := time.ParseDuration(node.Value)
	if err != nil {
		return fmt.Errorf("line %d: %q is neither a number of seconds nor a duration such as 5m", node.Line, node.Value)
	}
	*d = Duration(parsed)
	return nil
}
