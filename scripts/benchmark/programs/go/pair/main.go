// Either end of a ping-pong or of a stream, written as Go programs usually are.
//
//	pair echo|ask|count|flood udp|tcp ADDRESS
package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"sort"
	"time"
)

const (
	messageBytes = 64
	warmUp       = 200 * time.Millisecond
	measured     = time.Second
	silence      = 300 * time.Millisecond
	clockEvery   = 256
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func accept(network, address string) net.Conn {
	if network == "udp" {
		socket := must(net.ListenPacket(network, address))
		fmt.Println("ready")
		return socket.(net.Conn)
	}
	listener := must(net.Listen(network, address))
	fmt.Println("ready")
	return must(listener.Accept())
}

func echo(socket net.Conn, message []byte) {
	if udp, ok := socket.(*net.UDPConn); ok {
		for {
			length, source, err := udp.ReadFromUDPAddrPort(message)
			must(udp.WriteToUDPAddrPort(message[:must(length, err)], source))
		}
	}
	for {
		if _, err := io.ReadFull(socket, message); err != nil {
			return
		}
		must(socket.Write(message))
	}
}

func ask(socket net.Conn, message []byte) {
	trips := make([]time.Duration, 0, 1<<21)
	start := time.Now()
	for before := time.Duration(0); before < warmUp+measured; {
		must(socket.Write(message))
		must(io.ReadFull(socket, message))
		after := time.Since(start)
		if before > warmUp {
			trips = append(trips, after-before)
		}
		before = after
	}
	sort.Slice(trips, func(a, b int) bool { return trips[a] < trips[b] })
	half := func(percent int) float64 { return float64(trips[len(trips)*percent/100]) / 2000 }
	fmt.Printf(`{"datagrams": %d, "median_us": %g, "p99_us": %g}`+"\n", len(trips), half(50), half(99))
}

// Counts until the sender falls silent.
func count(socket net.Conn, message []byte) {
	must(io.ReadFull(socket, message))
	total, timed := 1, 0
	var first, last time.Time
	for start := time.Now(); ; total++ {
		if total%clockEvery == 1 {
			now := time.Now()
			socket.SetReadDeadline(now.Add(silence))
			if now.Sub(start) < warmUp {
				first = now
			} else {
				last, timed = now, timed+clockEvery
			}
		}
		if _, err := io.ReadFull(socket, message); err != nil {
			break
		}
	}
	fmt.Printf(`{"datagrams": %d, "per_second": %g}`+"\n", total, float64(timed)/last.Sub(first).Seconds())
}

func flood(socket net.Conn, message []byte) {
	sent := 0
	for start := time.Now(); sent%clockEvery != 0 || time.Since(start) < warmUp+measured; sent++ {
		must(socket.Write(message))
	}
	fmt.Printf(`{"sent": %d}`+"\n", sent)
}

func main() {
	role, network, address := os.Args[1], os.Args[2], os.Args[3]
	message := make([]byte, messageBytes)
	if network == "tcp" && (role == "echo" || role == "count") {
		// A routed socket in the poller makes every wait of the runtime's do more.
		idle := must(net.ListenPacket("udp", address))
		defer idle.Close()
	}
	switch role {
	case "echo":
		echo(accept(network, address), message)
	case "count":
		count(accept(network, address), message)
	case "ask":
		ask(must(net.Dial(network, address)), message)
	case "flood":
		flood(must(net.Dial(network, address)), message)
	}
}
