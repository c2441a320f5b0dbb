/* Calls on descriptors that are not routed, for callgrind to count: one dump for each call.
 *
 *   port=N     also hold a socket on this port, as a program that routes something would
 *   over=unix|udp  the kind of socket that the calls are made on
 *   thread=1   start an idle thread, which makes glibc's own calls longer
 *   calls=N
 */
#include "common.h"
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <valgrind/callgrind.h>

/* The first call may look its symbol up, so it is left out. */
#define COUNT(name, call)                    \
    do {                                     \
        CHECK(call);                         \
        CALLGRIND_ZERO_STATS;                \
        for (long i = 0; i < calls; i++)     \
            CHECK(call);                     \
        CALLGRIND_DUMP_STATS_AT(name);       \
    } while (0)

static void *idle(void *unused)
{
    pause();
    return unused;
}

int main(int argc, char **argv)
{
    long calls = option(argv, "calls", 1000);
    udp_bound_to(address_of("127.0.0.1", option(argv, "port", 5000)));
    if (option(argv, "thread", 0))
        pthread_create(&(pthread_t) { 0 }, NULL, idle, NULL);

    bool over_udp = !strcmp(text_option(argv, "over", "unix"), "udp");
    int fd = over_udp ? udp_bound_to(address_of("127.0.0.1", 0)) : CHECK(socket(AF_UNIX, SOCK_DGRAM, 0));
    if (!over_udp)
        CHECK(bind(fd, &(struct sockaddr) { AF_UNIX }, sizeof(sa_family_t)));
    struct sockaddr_storage self;
    socklen_t length = sizeof self;
    CHECK(getsockname(fd, (struct sockaddr *)&self, &length));
    CHECK(connect(fd, (struct sockaddr *)&self, length));

    char byte = 0;
    int epoll = CHECK(epoll_create1(0));
    struct pollfd watched = { fd, POLLIN, 0 };
    struct epoll_event event = { EPOLLIN, { 0 } };
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);

    /* A full or an empty queue fails these calls, in the kernel and at the same cost. */
    CHECK(fcntl(fd, F_SETFL, O_NONBLOCK));
    COUNT("read", read(fd, &byte, 1) + 1);
    COUNT("write", write(fd, &byte, 1) + 1);
    COUNT("sendto", sendto(fd, &byte, 1, 0, (struct sockaddr *)&self, length) + 1);
    COUNT("recvfrom", recvfrom(fd, &byte, 1, MSG_PEEK, NULL, NULL));
    COUNT("poll", poll(&watched, 1, -1));
    COUNT("select", select(fd + 1, &readable, NULL, NULL, NULL));
    COUNT("epoll_wait", epoll_wait(epoll, &event, 1, -1));
}
