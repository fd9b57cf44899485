// Package soak tests whole nodes under faults: archives that misbehave, clients
// that flood, and a cluster of real processes under mixed load while its nodes
// are killed and its links are broken. All traffic stays on loopback.
//
// Three variables steer it:
//
//	PERCH_SOAK_DURATION  how long the cluster runs, such as 20m; a few seconds if not set
//	PERCH_SOAK_SEED      the seed of its load and its faults; 1 if not set
//	PERCH_SOAK           if set, also runs the tests of the 256 MB memory limit
package soak
