// A program of 100 MB that does nothing.
package main

import (
	"net"
	"os"
)

var padding = [100 << 20]byte{1}

func main() {
	if len(os.Args) > 1 {
		net.Dial("udp", string(padding[:len(os.Args[1])]))
	}
}
