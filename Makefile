LINT_VERSION := v2.16.0
LINT         := bin/golangci-lint-$(LINT_VERSION)
SUITES       := test/suites
CLIENTS      := $(SUITES)/e2e/clients
VERSION      ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
SOAK         ?= 20m
FUZZ         ?= 20000x

.PHONY: build run test lint demo bench soak fuzz dist clients tidy

build: ## Build bin/perch
	CGO_ENABLED=0 go build -trimpath -ldflags '-X main.version=$(VERSION)' -o bin/perch ./cmd/perch

run: build ## Start a standalone node; ARGS adds settings
	bin/perch serve $(ARGS)

test: export PERCH_TEST_BINARY := $(CURDIR)/bin/perch-race
test: export GORACE := atexit_sleep_ms=0
test: export RAPID_SEED := 1
test: clients ## Run the tests of both modules with the race detector
	go build -race -buildvcs=false -ldflags=-w -o $(PERCH_TEST_BINARY) ./cmd/perch
	go test -race -vet=off -timeout 9m ./...
	go -C $(SUITES) test -race -vet=off -timeout 9m ./...

# The tests of the JavaScript client libraries require Node.js 26, and are skipped without npm.
clients:
	@if command -v npm >/dev/null && [ ! $(CLIENTS)/node_modules -nt $(CLIENTS)/package-lock.json ]; then \
		npm ci --prefix $(CLIENTS) --ignore-scripts --no-audit --no-fund; fi

# With -race, the linters load the packages that `make test` has already compiled.
lint: $(LINT) clients ## Run golangci-lint, which includes go vet, and oxlint
	GOFLAGS="$$(go env GOFLAGS) -race" $(LINT) run ./...
	cd $(SUITES) && GOFLAGS="$$(go env GOFLAGS) -race" $(CURDIR)/$(LINT) run ./...
	npm run --prefix $(CLIENTS) lint

$(LINT):
	GOBIN=$(CURDIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv bin/golangci-lint $@

demo: build ## Start an archive and three clustered edges under generated traffic
	go -C $(SUITES) build -o $(CURDIR)/bin/demo ./demo
	bin/demo -perch bin/perch $(ARGS)

bench: build ## Measure perch beside the floor server, and any relay given in ARGS
	go -C $(SUITES) build -o $(CURDIR)/bin/bench ./bench
	bin/bench -perch bin/perch $(ARGS)

soak: clients ## Run the long tests, then a cluster under load and faults for SOAK
	PERCH_SOAK=1 go test -timeout 60m -p 1 -parallel 12 ./...
	PERCH_SOAK=1 go -C $(SUITES) test -timeout 60m -p 1 -parallel 12 -skip '^TestSoak$$' ./...
	PERCH_SOAK=1 PERCH_SOAK_DURATION=$(SOAK) go -C $(SUITES) test -timeout 0 -v -run '^TestSoak$$' ./soak

fuzz: ## Run each fuzz target for FUZZ
	@set -e; for directory in $$(go list -f '{{.Dir}}' ./...) $$(go -C $(SUITES) list -f '{{.Dir}}' ./...); do \
		for target in $$(grep -hos '^func Fuzz[A-Za-z0-9_]*' $$directory/*_test.go | cut -c6-); do \
			echo "$$directory $$target"; go -C $$directory test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZ); \
		done; \
	done

tidy: ## Update go.mod and go.sum of both modules
	go mod tidy
	go -C $(SUITES) mod tidy

dist: ## Build release archives and their checksums in dist/
	deploy/dist.sh $(VERSION)
