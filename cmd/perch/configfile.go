package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v3"

	"github.com/perch/perch/finder"
	"github.com/perch/perch/nostr"
)

// finderKey is the only key that is a section rather than a flag.
const finderKey = "finder"

// configFile is the YAML file, with its values still unparsed.
type configFile struct {
	name     string
	settings map[string]*kong.Flag // the valid keys
	entries  map[string]fileValue  // by flag name
	finder   finder.Config
}

// fileValue is a value as it would be written after its flag.
type fileValue struct {
	text string
	line int
}

func (f *configFile) formatPosition(line int) string { return fmt.Sprintf("%s:%d", f.name, line) }

// read loads the file called name, unless name is empty.
func (f *configFile) read(name string) error {
	if f.name = name; name == "" {
		return nil
	}
	text, err := readTextFile(name)
	if err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	var root yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil && strings.Contains(text, "\n\t") {
			return fmt.Errorf("%s: %w (YAML is indented with spaces, and this file has tabs)", name, err)
		} else if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		switch content := document.Content[0]; {
		case isNull(content):
		case !root.IsZero():
			return fmt.Errorf("%s: a second YAML document starts here; remove the --- before it", f.formatPosition(content.Line))
		case content.Kind != yaml.MappingNode:
			return fmt.Errorf(`%s: expected lines of the form "key: value"`, f.formatPosition(content.Line))
		default:
			root = *content
		}
	}
	for pair := range slices.Chunk(root.Content, 2) {
		if problem := f.add(pair[0], pair[1]); problem != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", f.formatPosition(pair[0].Line), problem))
		} else if strings.EqualFold(pair[0].Value, finderKey) {
			err = errors.Join(err, f.readFinder(pair[1]))
		}
	}
	return err
}

func (f *configFile) add(key, value *yaml.Node) error {
	name := strings.ReplaceAll(strings.ToLower(key.Value), "_", "-")
	if first, twice := f.entries[name]; twice {
		return fmt.Errorf("%s is given again, after line %d", name, first.line)
	}
	f.entries[name] = fileValue{line: key.Line}
	switch {
	case name == finderKey:
		return nil
	case name == "config":
		return errors.New("config: one file cannot name another")
	case f.settings[name] == nil:
		return newUnknownKeyError(name, append(slices.Sorted(maps.Keys(f.settings)), finderKey))
	}
	text, err := toFlagText(value, f.settings[name])
	if err != nil {
		return fmt.Errorf("%s %w", name, err)
	}
	f.entries[name] = fileValue{text: text, line: key.Line}
	return nil
}

func (f *configFile) readFinder(section *yaml.Node) error {
	if err := f.checkKeys(section, reflect.TypeOf(f.finder)); err != nil {
		return err
	}
	err := section.Decode(&f.finder)
	if err == nil {
		err = f.finder.Validate()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	return nil
}

// checkKeys refuses keys that the type has no field for, which Node.Decode
// would ignore, and normalizes the others to match their fields' tags.
func (f *configFile) checkKeys(node *yaml.Node, of reflect.Type) (err error) {
	switch node = followAlias(node); {
	case node.Kind == yaml.SequenceNode && of.Kind() == reflect.Slice:
		for _, item := range node.Content {
			err = errors.Join(err, f.checkKeys(item, of.Elem()))
		}
	case node.Kind == yaml.MappingNode && of.Kind() == reflect.Struct:
		fields := map[string]reflect.Type{}
		for field := range of.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
			fields[name] = field.Type
		}
		for pair := range slices.Chunk(node.Content, 2) {
			key := pair[0]
			key.Value = strings.ReplaceAll(strings.ToLower(key.Value), "-", "_")
			if field, known := fields[key.Value]; known {
				err = errors.Join(err, f.checkKeys(pair[1], field))
			} else if key.ShortTag() == "!!merge" {
				err = errors.Join(err, f.checkKeys(pair[1], of))
			} else {
				err = errors.Join(err, fmt.Errorf("%s: %w", f.formatPosition(key.Line), newUnknownKeyError(key.Value, slices.Sorted(maps.Keys(fields)))))
			}
		}
	}
	return err
}

// toFlagText takes scalars as they were typed, so that 0123 or 1e5 in a key stays so.
func toFlagText(value *yaml.Node, flag *kong.Flag) (string, error) {
	value = followAlias(value)
	isKinds := flag.Target.Type() == reflect.TypeFor[*nostr.KindSet]()
	switch {
	case isNull(value) && flag.IsSlice():
		return "", nil
	case isNull(value):
		return "", errors.New("has no value; give one or remove the line")
	case value.Kind == yaml.ScalarNode:
		return value.Value, nil
	case value.Kind == yaml.MappingNode:
		return "", errors.New("takes a value, not keys of its own")
	case !flag.IsSlice() && !isKinds:
		return "", errors.New("takes one value, not a list; quote a value that starts with [")
	case isKinds && len(value.Content) == 0:
		return "none", nil
	}
	items := make([]string, len(value.Content))
	for i, item := range value.Content {
		if item = followAlias(item); item.Kind != yaml.ScalarNode {
			return "", fmt.Errorf("takes a list of plain values, and the one on line %d is not", item.Line)
		}
		items[i] = item.Value
	}
	return strings.Join(items, ","), nil
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func newUnknownKeyError(key string, known []string) error {
	// What follows a colon with no space, or an equals sign, may be a secret.
	if cut := strings.IndexAny(key, ":= "); cut >= 0 {
		return fmt.Errorf(`expected a colon and a space after %q`, key[:cut])
	}
	nearest := slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(key, a) - levenshtein.ComputeDistance(key, b)
	})
	if levenshtein.ComputeDistance(key, nearest) > max(2, len(key)/2) {
		return fmt.Errorf("unknown key %q", key)
	}
	return fmt.Errorf("unknown key %q; did you mean %q?", key, nearest)
}
