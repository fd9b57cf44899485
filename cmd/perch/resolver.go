package main

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"github.com/alecthomas/kong"

	"github.com/perch/perch/finder"
)

// BeforeResolve is kong's hook between reading the flags and filling in the rest.
func (c *commands) BeforeResolve(ctx *kong.Context, p *process) error {
	c.file = configFile{settings: indexSettings(ctx.Model), entries: map[string]fileValue{}, finder: finder.DefaultConfig()}
	if i := slices.IndexFunc(ctx.Flags(), func(f *kong.Flag) bool { return f.Name == "config" }); i >= 0 {
		flag := ctx.Flags()[i]
		variable, _ := p.lookupVariable(flag)
		if err := c.file.read(cmp.Or(string(ctx.FlagValue(flag).(path)), variable)); err != nil {
			return err
		}
	}
	for _, step := range ctx.Path {
		// As from an unset shell variable, which would turn an edge into a standalone node.
		if f := step.Flag; f != nil && f.Name == "archive" && len(ctx.FlagValue(f).([]relayURL)) == 0 {
			return errors.New("--archive: the URL is empty")
		}
	}
	ctx.AddResolver(kong.ResolverFunc(func(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
		return p.resolveSetting(flag, &c.file)
	}))
	ctx.Bind(c.file.finder)
	return nil
}

// indexSettings returns the flags of serve by name. Other commands take those that
// they share from the same variables and file.
func indexSettings(app *kong.Application) map[string]*kong.Flag {
	flags := map[string]*kong.Flag{}
	serve := slices.IndexFunc(app.Children, func(command *kong.Node) bool { return command.Name == "serve" })
	for _, flag := range app.Children[serve].Flags {
		flags[flag.Name] = flag
	}
	return flags
}

// resolveSetting gives a setting that has no flag its variable, or else its key in file.
// kong's own variables have lower precedence than a file, and its errors about them quote secrets.
func (p *process) resolveSetting(flag *kong.Flag, file *configFile) (any, error) {
	text, found := p.lookupVariable(flag)
	origin := toVariableName(flag.Name)
	if entry, inFile := file.entries[flag.Name]; !found {
		text, found, origin = entry.text, inFile, file.formatPosition(entry.line)
	}
	if !found || file.settings[flag.Name] == nil {
		return nil, nil
	}
	if flag.IsSlice() {
		text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }), ",")
	}
	// Decode once here, so that the error can say where the value came from.
	scan := kong.ScanAsType(kong.FlagValueToken, text)
	if err := flag.Mapper.Decode(&kong.DecodeContext{Value: flag.Value, Scan: scan}, reflect.New(flag.Target.Type()).Elem()); err != nil {
		return nil, fmt.Errorf("%s: %w", origin, err)
	}
	return text, nil
}

// lookupVariable reads a setting's variable. An empty one counts as unset.
func (p *process) lookupVariable(flag *kong.Flag) (string, bool) {
	text, set := p.lookupEnv(toVariableName(flag.Name))
	text = strings.TrimSpace(text)
	return text, text != "" || (set && flag.Tag.Has("notempty"))
}

func toVariableName(setting string) string {
	return "PERCH_" + strings.ToUpper(strings.ReplaceAll(setting, "-", "_"))
}
