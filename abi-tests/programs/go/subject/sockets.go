package main

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const patience = 60 * time.Second

// A port alone means loopback.
func address(port string) string {
	if strings.Contains(port, ":") {
		return port
	}
	return "127.0.0.1:" + port
}

func listen(port string) *net.UDPConn {
	return must(net.ListenPacket("udp4", address(port))).(*net.UDPConn)
}

func dial(port string) net.Conn {
	return must(net.Dial("udp4", address(port)))
}

// Answers for ever if count is negative.
func echo(socket net.PacketConn, count int) {
	room := make([]byte, 2048)
	for ; count != 0; count-- {
		length, source, err := socket.ReadFrom(room)
		check(err)
		must(socket.WriteTo(room[:length], source))
	}
}

func exchange(socket net.Conn, text string) {
	var room [64]byte
	check(socket.SetDeadline(time.Now().Add(patience)))
	must(socket.Write([]byte(text)))
	expect(string(room[:must(socket.Read(room[:]))]), text)
}

// serve PORT
func serve(arguments []string) {
	socket := listen(arguments[0])
	fmt.Println("ready")
	echo(socket, -1)
}

// ask PORT COUNT
func ask(arguments []string) {
	socket, count := dial(arguments[0]), number(arguments[1])
	for turn := 0; turn < count; turn++ {
		exchange(socket, strconv.Itoa(turn))
	}
	fmt.Printf("echoed=%d\n", count)
}

// One RDS socket is read by a blocking call, and the other through the runtime's poller.
func rds([]string) {
	const family, count = 21, 100
	open := func(port, flags int) (int, *syscall.SockaddrInet4) {
		fd := must(syscall.Socket(family, syscall.SOCK_SEQPACKET|flags, 0))
		name := &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}
		check(syscall.Bind(fd, name))
		return fd, name
	}
	server, serverName := open(4000, 0)
	client, _ := open(4001, syscall.SOCK_NONBLOCK)
	expect(syscall.Listen(server, 1) == syscall.EOPNOTSUPP, true)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for room, turn := make([]byte, 64), 0; turn < count; turn++ {
			length, source, err := syscall.Recvfrom(server, room, 0)
			check(err)
			check(syscall.Sendto(server, room[:length], 0, source))
		}
	}()
	file, room := os.NewFile(uintptr(client), "rds"), make([]byte, 64)
	check(file.SetDeadline(time.Now().Add(patience)))
	for turn := 0; turn < count; turn++ {
		check(syscall.Sendto(client, []byte(strconv.Itoa(turn)), 0, serverName))
		expect(string(room[:must(file.Read(room))]), strconv.Itoa(turn))
	}
	<-done
	fmt.Printf("echoed=%d\n", count)
}
