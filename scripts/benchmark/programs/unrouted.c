/* Calls on descriptors that are not routed, for callgrind to count: one dump for each call.
 *
 *   port=N   also hold a socket on this port, as a program that routes something would
 *   calls=N
 */
#include "common.h"
#include <fcntl.h>
#include <poll.h>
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

int main(int argc, char **argv)
{
    long calls = option(argv, "calls", 1000);
    udp_bound_to(address_of("127.0.0.1", option(argv, "port", 5000)));

    char byte = 0;
    int zero = CHECK(open("/dev/zero", O_RDWR)), epoll = CHECK(epoll_create1(0));
    struct sockaddr_in self = address_of("127.0.0.1", 0);
    socklen_t length = sizeof self;
    int udp = udp_bound_to(self);
    CHECK(getsockname(udp, (struct sockaddr *)&self, &length));
    struct pollfd watched = { udp, POLLIN, 0 };
    struct epoll_event event = { EPOLLIN, { 0 } };
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, udp, &event));
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(udp, &readable);

    COUNT("read", read(zero, &byte, 1));
    COUNT("write", write(zero, &byte, 1));
    COUNT("sendto", sendto(udp, &byte, 1, 0, (struct sockaddr *)&self, length));
    COUNT("recvfrom", recvfrom(udp, &byte, 1, MSG_PEEK, NULL, NULL));
    COUNT("poll", poll(&watched, 1, -1));
    COUNT("select", select(udp + 1, &readable, NULL, NULL, NULL));
    COUNT("epoll_wait", epoll_wait(epoll, &event, 1, -1));
}
