/* What the C case files share. abi-tests/src/cases.rs says how they are run. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define CASE(name, words) { #name, words, name }

enum { FIRST_PORT = 47000, NOBODY = 65534 };

struct pair {
    int server, client;
};

struct test_case {
    const char *name, *words;
    void (*run)(void);
};

static inline struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
}

static inline int bound_to(struct sockaddr_in address)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    CHECK(!bind(fd, (void *)&address, sizeof address));
    return fd;
}

static inline int client_of(int port)
{
    struct sockaddr_in address = loopback(port);
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    CHECK(!connect(fd, (void *)&address, sizeof address));
    return fd;
}

static inline struct pair pair_on(int port) { return (struct pair){ bound_to(loopback(port)), client_of(port) }; }
static inline void put(int fd, long number) { CHECK(send(fd, &number, sizeof number, 0) == sizeof number); }

static inline long take(int fd)
{
    long number;

    CHECK(recv(fd, &number, sizeof number, 0) == sizeof number);
    return number;
}

static inline void pass(struct pair pair, long number)
{
    put(pair.client, number);
    CHECK(take(pair.server) == number);
}

static inline pthread_t start(void *(*run)(void *), long argument)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, run, (void *)argument));
    return thread;
}

static inline void reap(pid_t child)
{
    int status;

    CHECK(waitpid(child, &status, 0) == child);
    if (status)
        errx(1, "a child ended with wait status %#x", status);
}

/* Runs a statement in a new process, and evaluates to its id. */
#define IN_CHILD(...) ({ pid_t id_ = fork(); if (!id_) { __VA_ARGS__; exit(0); } id_; })

static inline int run_cases(const struct test_case *cases, int count, char **argv)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int i = 0; i < count; i++) {
        if (!argv[1]) {
            printf("%s %s\n", cases[i].name, cases[i].words);
        } else if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            puts("ok");
        }
    }
    return 0;
}
