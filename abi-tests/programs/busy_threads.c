/* Threads that each keep one socket busy with numbered datagrams, on consecutive ports.
 *
 *     busy_threads udp|rds serve LOCAL:PORT THREADS WINDOW
 *     busy_threads udp|rds call|share LOCAL:0 THREADS WINDOW SERVER:PORT       until SIGTERM
 *
 * A caller sends WINDOW datagrams and then reads their echoes. With 0 it only sends. With `share`, a
 * second thread reads them. Every other server thread waits in epoll. Both ends fail at a number that
 * is out of turn.
 */
#define _GNU_SOURCE
#include "../../examples/address.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

enum { MOST_THREADS = 8, LAST = -1 };

static struct worker {
    int fd;
    struct address peer;
    long count;
    pthread_t thread, reader;
    sem_t sent, read;
} workers[MOST_THREADS];
static long window;
static atomic_bool is_ending, is_shared;

static long take(struct worker *worker, long expected)
{
    long number;
    if (recvfrom(worker->fd, &number, sizeof number, 0, &worker->peer.any, &worker->peer.length) < 0)
        err(1, "recvfrom");
    if (number != expected && number != LAST)
        errx(1, "got %ld in place of %ld", number, expected);
    return number;
}

static void give(struct worker *worker, long number)
{
    if (sendto(worker->fd, &number, sizeof number, 0, &worker->peer.any, worker->peer.length) < 0)
        err(1, "sendto");
}

static void *serve(void *argument)
{
    struct worker *worker = argument;
    struct epoll_event event = { .events = EPOLLIN };
    int epoll = (worker - workers) % 2 ? epoll_create1(0) : -1;
    if (epoll >= 0 && epoll_ctl(epoll, EPOLL_CTL_ADD, worker->fd, &event))
        err(1, "epoll_ctl");
    for (;; worker->count++) {
        if (epoll >= 0 && epoll_wait(epoll, &event, 1, -1) != 1)
            err(1, "epoll_wait");
        if (take(worker, worker->count) == LAST)
            return NULL;
        if (window)
            give(worker, worker->count);
    }
}

static void take_echoes(struct worker *worker)
{
    for (long left = window; left; left--)
        take(worker, worker->count - left);
}

static void *read_for_caller(void *argument)
{
    for (struct worker *worker = argument; sem_wait(&worker->sent) == 0; sem_post(&worker->read))
        take_echoes(worker);
    err(1, "sem_wait");
}

static void *call(void *argument)
{
    struct worker *worker = argument;
    sem_init(&worker->sent, 0, 0);
    sem_init(&worker->read, 0, 0);
    if (is_shared && pthread_create(&worker->reader, NULL, read_for_caller, worker))
        errx(1, "no thread");
    while (!is_ending) {
        do
            give(worker, worker->count++);
        while (window && worker->count % window);
        if (!is_shared)
            take_echoes(worker);
        else if (sem_post(&worker->sent) || sem_wait(&worker->read))
            err(1, "sem_wait");
    }
    give(worker, LAST);
    return NULL;
}

static struct address ports_on(struct address address, int step)
{
    return address.v4.sin_port ? with_port(address, ntohs(address.v4.sin_port) + step) : address;
}

int main(int argc, char **argv)
{
    if (argc < 6 || atoi(argv[4]) > MOST_THREADS)
        errx(2, "see the first lines of the source");
    int is_rds = !strcmp(*++argv, "rds");
    is_shared = !strcmp(argv[1], "share");
    int is_server = !strcmp(argv[1], "serve"), threads = atoi(argv[3]), caught;
    window = atol(argv[4]);
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    if (!is_server)
        sigprocmask(SIG_BLOCK, &term, NULL);
    for (int i = 0; i < threads; i++) {
        struct address local = ports_on(parse_address(argv[2]), i);
        workers[i].peer = is_server ? local : ports_on(parse_address(argv[5]), i);
        workers[i].fd = is_rds ? socket(AF_RDS, SOCK_SEQPACKET, 0) : socket(AF_INET, SOCK_DGRAM, 0);
        if (bind(workers[i].fd, &local.any, local.length))
            err(1, "bind");
        if (pthread_create(&workers[i].thread, NULL, is_server ? serve : call, &workers[i]))
            errx(1, "no thread");
    }
    puts("ready");
    fflush(stdout);
    if (!is_server)
        is_ending = sigwait(&term, &caught) == 0;
    long count = 0;
    for (int i = 0; i < threads; i++) {
        pthread_join(workers[i].thread, NULL);
        count += workers[i].count;
    }
    printf("%s=%ld\n", is_server ? "received" : "sent", count);
}
