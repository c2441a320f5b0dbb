// A Go program for the tests to run. Its first argument names what it does.
package main

import (
	"fmt"
	"os"
	"strconv"
)

var modes = map[string]func(arguments []string){
	"serve":       serve,
	"ask":         ask,
	"rds":         rds,
	"stress":      stress,
	"profile":     profile,
	"describe":    describe,
	"run":         run,
	"again":       again,
	"hand-over":   handOver,
	"inherit":     inherit,
	"drop-rights": dropRights,
}

func main() {
	modes[os.Args[1]](os.Args[2:])
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func expect[T comparable](got, wanted T) {
	if got != wanted {
		panic(fmt.Sprintf("got %v, not %v", got, wanted))
	}
}

func number(text string) int {
	return must(strconv.Atoi(text))
}
