package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
)

func command(path string, arguments ...string) *exec.Cmd {
	child := exec.Command(path, arguments...)
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	return child
}

// Prints what a program can learn of itself.
func describe([]string) {
	path := must(os.Executable())
	fmt.Printf("%q %s\n", os.Args, path)
	for _, name := range []string{"cmdline", "comm"} {
		fmt.Printf("%q\n", must(os.ReadFile("/proc/self/"+name)))
	}
	link := fmt.Sprintf("/proc/%d/exe", os.Getpid())
	fmt.Println(len(must(os.ReadFile("/proc/self/exe"))), os.SameFile(must(os.Stat(link)), must(os.Stat(path))))
	for _, line := range strings.Split(string(must(os.ReadFile("/proc/self/status"))), "\n") {
		if strings.HasPrefix(line, "SigIgn") {
			fmt.Println(line)
		}
	}
	fmt.Println(os.LookupEnv("_KEELGRAM_PROGRAM"))
}

// run plain|namespaces PROGRAM ARGUMENT...
func run(arguments []string) {
	expect(os.IsNotExist(command("/no/such/program").Run()), true)
	child := command(arguments[1], arguments[2:]...)
	if arguments[0] == "namespaces" {
		child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS}
	}
	check(child.Run())
}

// again kept|removed ARGUMENT...: executes its own file, which it may first remove.
func again(arguments []string) {
	if arguments[0] == "removed" {
		check(os.Remove(must(os.Executable())))
	}
	check(syscall.Exec("/proc/self/exe", append([]string{"again"}, arguments[1:]...), os.Environ()))
}

// Gives a child a socket on which a datagram is already waiting, as in a graceful restart.
func handOver([]string) {
	server, client := listen("5000"), dial("5000")
	go echo(server, 3)
	for turn := 0; turn < 3; turn++ {
		exchange(client, "parent")
	}
	must(client.Write([]byte("queued")))
	child := command(must(os.Executable()), "inherit")
	child.ExtraFiles = []*os.File{must(server.File())}
	check(child.Start())
	check(server.Close())
	check(child.ExtraFiles[0].Close())
	room := make([]byte, 64)
	expect(string(room[:must(client.Read(room))]), "queued")
	exchange(client, "child")
	check(child.Wait())
}

func inherit([]string) {
	echo(must(net.FilePacketConn(os.NewFile(3, "inherited"))), 2)
}

// Gives up root as a daemon does, and prints the rights and the root of each thread.
func dropRights([]string) {
	// The change then starts on another thread than the one that opens the socket.
	runtime.LockOSThread()
	go echo(listen("5000"), -1)
	client := dial("5000")
	exchange(client, "as root")
	// From a descriptor, since the new root has no /proc.
	check(os.Chdir("/proc/self/task"))
	var isDone atomic.Bool
	go func() {
		check(syscall.Chroot("/usr"))
		check(syscall.Setgroups([]int{7, 8}))
		check(syscall.Setgid(65534))
		check(syscall.Setuid(65534))
		isDone.Store(true)
	}()
	for !isDone.Load() {
		exchange(client, "meanwhile")
	}
	exchange(client, "as nobody")
	exchange(dial("5000"), "from a new socket")
	for _, thread := range must(filepath.Glob("*")) {
		var words []string
		for _, line := range strings.Split(string(must(os.ReadFile(thread+"/status"))), "\n") {
			switch name, value, _ := strings.Cut(line, ":"); name {
			case "Name", "Uid", "Gid", "Groups", "CapPrm":
				words = append(words, strings.Join(strings.Fields(value), ","))
			}
		}
		fmt.Println(strings.Join(words, " "), must(os.Readlink(thread+"/root")))
	}
}
