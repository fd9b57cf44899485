package handlers

import (
	"net/http"

	"github.com/perch/perch/handlers/internal/admin"
)

// AdminConfig is what the admin port shows, and to whom.
type AdminConfig = admin.Config

// NewAdmin returns the handler of the admin port: the dashboard, status, metrics and actions.
func NewAdmin(config AdminConfig) (http.Handler, error) { return admin.New(config) }
