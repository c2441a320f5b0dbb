/* What the benchmark's programs share. They use ordinary sockets and know nothing of Keelgram.
 * Each prints its result as one JSON object. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 64 };

#define CHECK(call) ({ long result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

/* The value of the argument NAME=VALUE. */
static inline const char *text_option(char **argv, const char *name, const char *otherwise)
{
    size_t length = strlen(name);
    for (argv++; *argv; argv++)
        if (!strncmp(*argv, name, length) && (*argv)[length] == '=')
            return *argv + length + 1;
    return otherwise;
}

static inline long option(char **argv, const char *name, long otherwise)
{
    const char *text = text_option(argv, name, NULL);
    return text ? atol(text) : otherwise;
}

static inline int64_t nanoseconds(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline int64_t now(void)
{
    return nanoseconds(CLOCK_MONOTONIC);
}

/* Process 0 is the caller. */
static inline int64_t cpu_used(pid_t process)
{
    clockid_t clock;
    if ((errno = clock_getcpuclockid(process, &clock)))
        err(1, "clock_getcpuclockid");
    return nanoseconds(clock);
}

/* Proportional set size, which counts shared memory and shared code fairly. */
static inline long resident_kib(void)
{
    char line[256];
    long kib = 0, part;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    if (!file)
        err(1, "smaps_rollup");
    /* Not the files' pages, of which a process's share falls as others start. */
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "Pss_Anon: %ld", &part) == 1 || sscanf(line, "Pss_Shmem: %ld", &part) == 1)
            kib += part;
    fclose(file);
    return kib;
}

/* A negative number leaves the process free. */
static inline void pin(int cpu)
{
    if (cpu < 0)
        return;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK(sched_setaffinity(0, sizeof set, &set));
}

static inline void *shared_memory(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        err(1, "mmap");
    return memory;
}

/* The child dies with its parent. */
static inline pid_t fork_follower(void)
{
    pid_t child = CHECK(fork());
    if (!child)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static inline struct sockaddr_in address_of(const char *host, int port)
{
    return (struct sockaddr_in){ AF_INET, htons(port), { inet_addr(host) }, { 0 } };
}

static inline int udp_socket(void)
{
    return CHECK(socket(AF_INET, SOCK_DGRAM, 0));
}

static inline int udp_bound_to(struct sockaddr_in address)
{
    int fd = udp_socket();
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof address));
    return fd;
}

static inline void give_up_receiving_after(int fd, long milliseconds)
{
    struct timeval limit = { milliseconds / 1000, milliseconds % 1000 * 1000 };
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
}
