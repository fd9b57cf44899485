package disk

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/google/renameio/v2"
)

// format is the version of the directory's layout that this package writes.
const format = 1

// Role says whether a directory holds the only copy of its events.
type Role string

const (
	// RoleArchive is a directory whose events may exist nowhere else.
	RoleArchive Role = "archive"
	// RoleCache is a directory that can be emptied at any time.
	RoleCache Role = "cache"
)

// meta is the metadata of a data directory, stored in metaName.
type meta struct {
	Format int  `json:"format"`
	Role   Role `json:"role"`
	// Identity is hashed because an archive's URL may hold a token.
	Identity string `json:"identity"`
	ID       string `json:"id"`
	Checksum uint32 `json:"checksum"`
}

func newMeta(role Role, identity string) meta {
	return meta{Format: format, Role: role, Identity: hashIdentity(identity)}.withNewID()
}

func hashIdentity(identity string) string {
	sum := sha256.Sum256([]byte(identity))
	return hex.EncodeToString(sum[:])
}

// withNewID returns m with a new ID.
func (m meta) withNewID() meta {
	m.ID = strings.ToLower(rand.Text()[:16])
	m.Checksum = m.sum()
	return m
}

func (m meta) sum() uint32 {
	return checksum(fmt.Appendf(nil, "%d %s %s %s", m.Format, m.Role, m.Identity, m.ID), nil)
}

// readMeta returns the zero meta if the file is missing or damaged.
func (d directory) readMeta() (meta, error) {
	text, err := os.ReadFile(d.getPath(metaName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return meta{}, err
	}
	// A later format may give the other fields other types, which fails the
	// decoding but still fills in the version.
	var m meta
	intact := json.Unmarshal(text, &m) == nil && m.Checksum == m.sum()
	if m.Format > format {
		return meta{}, fmt.Errorf("%w: it has format %d and this release reads format %d; upgrade perch, or use another directory",
			errNewerFormat, m.Format, format)
	}
	if !intact {
		return meta{}, nil
	}
	return m, nil
}

func (d directory) writeMeta(m meta) error {
	text, err := json.Marshal(m)
	if err != nil {
		return err
	}
	err = renameio.WriteFile(d.getPath(metaName), append(text, '\n'), fileMode,
		renameio.WithTempDir(d.path), renameio.WithStaticPermissions(fileMode))
	if err != nil {
		return err
	}
	return d.sync()
}

// checkRole fails if requested is set and differs from the directory's role.
func (m meta) checkRole(requested Role) error {
	switch {
	case requested == "" || requested == m.Role:
		return nil
	case m.Role == RoleArchive:
		return fmt.Errorf("%w: it belongs to an archive, and a cache would evict what may be the only copy of its events; "+
			"give the cache another directory with --data, or start without --archive", errWrongRole)
	default:
		return fmt.Errorf("%w: it belongs to a cache, which holds only part of its archives' events; "+
			"start with --archive, or give the archive another directory with --data", errWrongRole)
	}
}

// isOutdatedBy reports whether the directory is a cache with another identity than cfg.Identity.
func (m meta) isOutdatedBy(cfg Config) bool {
	return cfg.Role == RoleCache && m.Identity != hashIdentity(cfg.Identity)
}
