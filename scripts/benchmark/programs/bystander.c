/* How long an echo server keeps a healthy client waiting while another client reads no reply.
 *
 *   role=server|clients  address=SERVER  port=N  poll=0|1  milliseconds=N
 */
#include "common.h"

#include <poll.h>

enum { LARGE_BYTES = 1400, BURST = 10, PAUSE_US = 1000, PATIENCE_MS = 10000 };

static char message[LARGE_BYTES];

static _Noreturn void serve(struct sockaddr_in address, bool polls)
{
    int fd = udp_bound_to(address);
    puts("ready");
    fflush(stdout);
    for (;;) {
        struct sockaddr_in peer;
        socklen_t length = sizeof peer;
        if (polls)
            CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1));
        long size = CHECK(recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&peer, &length));
        do
            if (polls)
                CHECK(poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, -1));
        while (sendto(fd, message, size, polls ? MSG_DONTWAIT : 0, (struct sockaddr *)&peer, length) < 0
               && errno == EAGAIN);
    }
}

static int connected_to(struct sockaddr_in server)
{
    int fd = udp_socket();
    CHECK(connect(fd, (struct sockaddr *)&server, sizeof server));
    give_up_receiving_after(fd, PATIENCE_MS);
    /* The first exchange finds the server, which is not what is measured. */
    CHECK(send(fd, message, MESSAGE_BYTES, 0));
    CHECK(recv(fd, message, MESSAGE_BYTES, 0));
    return fd;
}

static _Noreturn void be_stuck(struct sockaddr_in server)
{
    for (int fd = connected_to(server);; usleep(PAUSE_US))
        for (int i = 0; i < BURST; i++)
            CHECK(send(fd, message, LARGE_BYTES, 0));
}

int main(int argc, char **argv)
{
    struct sockaddr_in server = address_of(text_option(argv, "address", ""), option(argv, "port", 5000));
    if (!strcmp(text_option(argv, "role", "server"), "server"))
        serve(server, option(argv, "poll", 0));
    if (!fork_follower())
        be_stuck(server);

    int fd = connected_to(server);
    long asked = 0, lost = 0;
    /* Long enough for the stall timeout to pass. */
    int64_t worst = 0, total = 0, end = now() + option(argv, "milliseconds", 3000) * 1000000;
    for (; now() < end; asked++, usleep(PAUSE_US)) {
        int64_t started = now();
        CHECK(send(fd, message, MESSAGE_BYTES, 0));
        if (recv(fd, message, MESSAGE_BYTES, 0) < 0) {
            lost++;
            continue;
        }
        int64_t waited = now() - started;
        total += waited;
        worst = waited > worst ? waited : worst;
    }
    if (lost == asked)
        errx(1, "the healthy client was never answered");
    printf("{\"datagrams\": %ld, \"mean_us\": %g, \"worst_ms\": %g, \"loss_percent\": %g}\n", 2 * asked,
           total / 1e3 / (asked - lost), worst / 1e6, 100.0 * lost / asked);
}
