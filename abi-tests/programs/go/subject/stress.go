package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// Makes the goroutine's stack grow, and calls work near its end.
func descend(depth int, work func()) byte {
	var padding [200]byte
	padding[depth%len(padding)] = byte(depth)
	if depth == 0 {
		work()
		return 0
	}
	return descend(depth-1, work) + padding[depth/2%len(padding)]
}

// Calls nothing, so only a signal can preempt it.
//
//go:noinline
func spin(isOver *atomic.Bool) {
	for !isOver.Load() {
	}
}

// stress MILLISECONDS: exchanges datagrams while the runtime does all that it can to its threads.
func stress(arguments []string) {
	check(pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	for port := 5000; port < 5004; port++ {
		go echo(listen(strconv.Itoa(port)), -1)
	}
	var isOver atomic.Bool
	var workers sync.WaitGroup
	var echoed atomic.Int64
	repeat := func(work func(turn int)) {
		workers.Add(1)
		go func() {
			defer workers.Done()
			for turn := 0; turn < 2 || !isOver.Load(); turn++ {
				work(turn)
			}
		}()
	}
	for worker := 0; worker < 100; worker++ {
		worker, socket := worker, dial(strconv.Itoa(5000+worker%4))
		repeat(func(turn int) {
			descend(turn*worker%300, func() { exchange(socket, fmt.Sprint(worker, turn)) })
			echoed.Add(1)
		})
	}
	repeat(func(int) { spin(&isOver) })
	repeat(func(int) { runtime.GC() })
	repeat(func(int) {
		done := make(chan struct{})
		go func() {
			// The thread ends with this goroutine.
			runtime.LockOSThread()
			defer close(done)
			socket := dial("5000")
			exchange(socket, "last words")
			check(socket.Close())
		}()
		<-done
	})
	repeat(func(int) {
		expect(string(must(exec.Command(must(os.Executable()), "ask", "5001", "3").Output())), "echoed=3\n")
		expect(exec.Command("/no/such/program").Run() != nil, true)
		check(exec.Command("/bin/true").Run())
	})
	time.Sleep(time.Duration(number(arguments[0])) * time.Millisecond)
	isOver.Store(true)
	workers.Wait()
	fmt.Printf("echoed=%d\n", echoed.Load())
}

// profile FILE: profiles a loop that holds the only processor, beside an exchange that needs it.
func profile(arguments []string) {
	runtime.GOMAXPROCS(1)
	check(pprof.StartCPUProfile(must(os.Create(arguments[0]))))
	defer pprof.StopCPUProfile()
	go echo(listen("5000"), -1)
	go spin(new(atomic.Bool))
	ask([]string{"5000", "20"})
}
