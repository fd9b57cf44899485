package handlers

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"strings"

	"github.com/labstack/echo/v4"
)

const relayInfoType = "application/nostr+json"

func acceptsRelayInfo(r *http.Request) bool {
	return strings.Contains(strings.ToLower(strings.Join(r.Header.Values("Accept"), ",")), relayInfoType)
}

// serveRelayInfo answers with the NIP-11 document.
func (h *Handler) serveRelayInfo(c echo.Context) error {
	// The member "fees" is passed on as an archive wrote it.
	document, err := json.Marshal(h.node.Info(h.proxy != nil), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true))
	if err != nil {
		return err
	}
	allowAnyOrigin(c.Response().Header())
	return c.Blob(http.StatusOK, relayInfoType, document)
}

func servePreflight(c echo.Context) error {
	allowAnyOrigin(c.Response().Header())
	c.Response().Header().Set("Access-Control-Max-Age", "86400")
	return c.NoContent(http.StatusNoContent)
}

// allowAnyOrigin sets the headers that NIP-11 requires even without an Origin,
// when Echo's middleware is silent. The wildcard does not cover Authorization,
// which NIP-86 uses.
func allowAnyOrigin(header http.Header) {
	header.Set("Access-Control-Allow-Origin", "*")
	header.Set("Access-Control-Allow-Headers", "*, Authorization")
	header.Set("Access-Control-Allow-Methods", "GET, HEAD, POST, OPTIONS")
}

// serveFrontPage tells a person with a browser what this address is. It is
// plain text because the name and the description may come from an archive.
func (h *Handler) serveFrontPage(c echo.Context) error {
	info := h.node.Info(false)
	about := strings.TrimSpace(cmp.Or(info.Name, "perch") + "\n\n" + info.Description)
	c.Response().Header().Set("X-Content-Type-Options", "nosniff")
	return c.String(http.StatusOK, fmt.Sprintf(
		"%s\n\nThis is a Nostr relay. To use it, add %s to your Nostr client.\nIts HTTP API is described at /openapi.json.\n",
		about, h.node.PublicURL()))
}
