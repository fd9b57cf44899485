package testclient

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// ErrNoMetric means that a node exposes no series with the given name.
var ErrNoMetric = errors.New("no such metric")

// ScrapeMetric returns the sum of the series at adminURL that have the given
// name and all the labels, each written as `cache="hit"`.
func ScrapeMetric(adminURL, name string, labels ...string) (sum float64, err error) {
	response, err := NewHTTP(nil, adminURL).Try(http.MethodGet, "/metrics", "")
	if err != nil {
		return 0, err
	}
	found := false
	for line := range strings.SplitSeq(response.Body, "\n") {
		if !strings.HasPrefix(line, name+" ") && !strings.HasPrefix(line, name+"{") {
			continue
		}
		value, err := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64)
		if err != nil {
			return 0, fmt.Errorf("parsing %s: %w", name, err)
		}
		found = true
		if !slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(line, label) }) {
			sum += value
		}
	}
	if !found {
		return 0, fmt.Errorf("%w at %s (status %d): %s", ErrNoMetric, adminURL, response.Status, name)
	}
	return sum, nil
}
