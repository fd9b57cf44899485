package main

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/perch/perch/nostr"
)

// readKeyFile passes addKey each line that holds more than space and a comment. Its errors begin with setting.
func readKeyFile(setting string, name path, addKey func(text string) error) error {
	text, err := readTextFile(string(name))
	if _, isKey := nostr.ReadSecretKey(string(name)); errors.Is(err, fs.ErrNotExist) && (isKey == nil || strings.HasPrefix(string(name), "nsec1")) {
		return fmt.Errorf("%s: takes the name of a file, and was given a key", setting)
	} else if err != nil {
		return fmt.Errorf("%s: %w", setting, err)
	}
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(strings.TrimPrefix(line, byteOrderMark), "#")
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		if err := addKey(line); err != nil {
			return fmt.Errorf("%s: %s:%d: %w", setting, name, i+1, err)
		}
	}
	return nil
}

// readMembers never returns a nil list, which would admit everyone.
func readMembers(name path) ([]nostr.PubKey, error) {
	members := []nostr.PubKey{}
	err := readKeyFile("members", name, func(text string) error {
		key, err := nostr.ReadPubKey(text)
		if err != nil {
			return fmt.Errorf("%w (one key a line; a note goes after #)", err)
		}
		members = append(members, key)
		return nil
	})
	return members, err
}

func readArchiveKey(name path) (key *nostr.SecretKey, err error) {
	err = readKeyFile("archive-key", name, func(text string) (err error) {
		if key != nil {
			return errors.New("the file holds more than its one key")
		}
		key, err = nostr.ReadSecretKey(text)
		return err
	})
	if key == nil && err == nil {
		return nil, fmt.Errorf("archive-key: %s holds no key", name)
	}
	return key, err
}
