package admin_test

import (
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	dto "github.com/prometheus/client_model/go"
	"go.yaml.in/yaml/v3"

	"github.com/perch/perch/finder"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/test/gossiptest"
)

func repository() fs.FS { return os.DirFS("../../..") }

func readFile(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(repository(), name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// captures returns the first group of each match.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

type description struct {
	help   string
	labels []string
}

// describe lists a collector's metrics, including those that have no series yet.
func describe(c prometheus.Collector) map[string]description {
	descs := make(chan *prometheus.Desc)
	go func() {
		defer close(descs)
		c.Describe(descs)
	}()
	found := map[string]description{}
	for desc := range descs {
		text := desc.String()
		labels := captures(`(\w+)`, captures(`variableLabels: \{(.*)\}\}`, text)[0])
		found[captures(`fqName: "(\w+)"`, text)[0]] = description{captures(`help: "(.*?)", `, text)[0], slices.Sorted(slices.Values(labels))}
	}
	return found
}

// registerAllMetrics starts every part that has metrics.
func registerAllMetrics(t *testing.T) *prometheus.Registry {
	s := startEdge(t)
	s.JoinCluster(new(gossiptest.Network), "alone")
	public := handlers.New(s.Node, handlers.Config{Metrics: s.Registry})
	t.Cleanup(func() { _ = public.Shutdown(t.Context()) })
	if _, err := finder.New(finder.DefaultConfig(), finder.Options{Store: s.Catalog(), Metrics: s.Registry}); err != nil {
		t.Fatal(err)
	}
	return s.Registry
}

func TestEveryMetricIsDocumentedAndFollowsTheConventions(t *testing.T) {
	registry := registerAllMetrics(t)
	registered := describe(registry)
	gathered, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var families []*dto.MetricFamily
	rows := regexp.MustCompile("(?m)^\\| `(\\w+)(\\{.*?\\})?` \\| (counter|gauge|histogram) \\|")
	for _, row := range rows.FindAllStringSubmatch(readFile(t, "docs/monitoring.md"), -1) {
		name, labels, kind := row[1], captures(`(\w+)`, row[2]), dto.MetricType(dto.MetricType_value[strings.ToUpper(row[3])])
		d, exists := registered[name]
		delete(registered, name)
		if slices.Sort(labels); !exists || !slices.Equal(labels, d.labels) {
			t.Errorf("%s%v is documented, but registered: %v, with labels %v", name, labels, exists, d.labels)
		}
		if slices.ContainsFunc(gathered, func(f *dto.MetricFamily) bool { return f.GetName() == name && f.GetType() != kind }) {
			t.Errorf("%s is not a %s", name, row[3])
		}
		series := &dto.Metric{}
		for _, label := range labels {
			series.Label = append(series.Label, &dto.LabelPair{Name: &label})
		}
		families = append(families, &dto.MetricFamily{Name: &name, Help: &d.help, Type: &kind, Metric: []*dto.Metric{series}})
	}
	for name := range registered {
		t.Errorf("%s is not in docs/monitoring.md", name)
	}
	problems, err := promlint.NewWithMetricFamilies(families).Lint()
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range problems {
		// This one keeps the name that existing dashboards know it by.
		if p.Metric != "service_counter" || !strings.Contains(p.Text, "_total") && !strings.Contains(p.Text, "type") {
			t.Errorf("%s: %s", p.Metric, p.Text)
		}
	}
}

// refusalReasons returns the declared reasons.
func refusalReasons(t *testing.T) []string {
	return captures(`Reason = "(\w+)"`, readFile(t, "internal/refusal/reasons.go"))
}

func TestEveryReasonForARefusalIsDocumented(t *testing.T) {
	_, section, _ := strings.Cut(readFile(t, "docs/monitoring.md"), "\n## Refusals\n")
	section, _, _ = strings.Cut(section, "\n## ")
	documented, reasons := captures("(?m)^\\| `(\\w+)` \\|", section), refusalReasons(t)
	for _, reason := range reasons {
		if !slices.Contains(documented, reason) {
			t.Errorf("%s is not in docs/monitoring.md", reason)
		}
	}
	for _, reason := range documented {
		if !slices.Contains(reasons, reason) {
			t.Errorf("%s is documented, but nothing is refused for it", reason)
		}
	}
}

func TestAlertsNameOnlyMetricsAndReasonsThatExist(t *testing.T) {
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	if err := yaml.Unmarshal([]byte(readFile(t, "deploy/prometheus/alerts.yml")), &file); err != nil || len(file.Groups) != 1 {
		t.Fatalf("expected one group of rules: %v", err)
	}
	known := describe(registerAllMetrics(t))
	maps.Copy(known, describe(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{})))
	reasons, manual := refusalReasons(t), readFile(t, "docs/monitoring.md")
	for _, rule := range file.Groups[0].Rules {
		for _, name := range captures(`\b(\w+_\w+)(?:[^\w(]|$)`, regexp.MustCompile(`\{.*?\}`).ReplaceAllString(rule.Expr, "")) {
			if _, exists := known[strings.TrimSuffix(name, "_bucket")]; !exists {
				t.Errorf("%s: there is no metric %s", rule.Alert, name)
			}
		}
		for _, choice := range captures(`perch_refusals_total\{reason=~?"(.*?)"`, rule.Expr) {
			for reason := range strings.SplitSeq(choice, "|") {
				if !slices.Contains(reasons, reason) {
					t.Errorf("%s: nothing is refused for %s", rule.Alert, reason)
				}
			}
		}
		if !strings.Contains(manual, "`"+rule.Alert+"`") {
			t.Errorf("%s is not in docs/monitoring.md", rule.Alert)
		}
	}
}
