package edge_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// listDeclarations returns the product's functions, methods and types, as package.name or package.Type.name.
func listDeclarations(t *testing.T) map[string]bool {
	t.Helper()
	declared := map[string]bool{}
	err := filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if path == filepath.Join("..", "test") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			prefix := file.Name.Name + "."
			switch node := node.(type) {
			case *ast.TypeSpec:
				declared[prefix+node.Name.Name] = true
			case *ast.FuncDecl:
				if node.Recv != nil {
					prefix += strings.TrimPrefix(types.ExprString(node.Recv.List[0].Type), "*") + "."
				}
				declared[prefix+node.Name.Name] = true
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return declared
}

func TestArchitectureTracesNameExistingFunctions(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	_, traces, _ := strings.Cut(string(page), "### A hit")
	names, declared := regexp.MustCompile("`([a-z]+(?:\\.\\w+)+)`").FindAllStringSubmatch(traces, -1), listDeclarations(t)
	if len(names) < 40 {
		t.Fatalf("found %d names in the traces, expected at least 40", len(names))
	}
	for _, name := range names {
		if !declared[name[1]] {
			t.Errorf("docs/architecture.md names %s, which is not declared", name[1])
		}
	}
}
