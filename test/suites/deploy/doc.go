// Package deploy tests the files in deploy/ by reading them and running what they would run.
package deploy
