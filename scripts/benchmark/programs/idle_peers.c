/* What peers that have said hello and gone quiet cost the process that they greeted.
 *
 *   role=hub|peers  address=HUB  port=N  peers=N  milliseconds=N
 */
#include "common.h"

/* A session counts as busy for a second after its last datagram. */
enum { SETTLE_US = 1500000 };

static char message[MESSAGE_BYTES];

/* Each peer is a process. They greet one after another, and stay until this one is ended. */
static _Noreturn void be_peers(struct sockaddr_in hub, long count)
{
    int greeted[2];
    CHECK(pipe(greeted));
    while (count--) {
        if (fork_follower()) {
            CHECK(read(greeted[0], message, 1));
            continue;
        }
        int fd = udp_socket();
        CHECK(sendto(fd, message, sizeof message, 0, (struct sockaddr *)&hub, sizeof hub));
        CHECK(recv(fd, message, sizeof message, 0));
        CHECK(write(greeted[1], "", 1));
        break;
    }
    for (;;)
        pause();
}

static void answer(int fd)
{
    struct sockaddr_in peer;
    socklen_t length = sizeof peer;
    CHECK(recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&peer, &length));
    CHECK(sendto(fd, message, sizeof message, 0, (struct sockaddr *)&peer, length));
}

int main(int argc, char **argv)
{
    struct sockaddr_in hub = address_of(text_option(argv, "address", ""), option(argv, "port", 5000));
    long count = option(argv, "peers", 250);
    if (!strcmp(text_option(argv, "role", "hub"), "peers"))
        be_peers(hub, count);

    int fd = udp_bound_to(hub);
    give_up_receiving_after(fd, 10000);
    long kib = resident_kib();
    puts("ready");
    fflush(stdout);
    int64_t setup = -cpu_used(0);
    for (long i = 0; i < count; i++)
        answer(fd);
    /* Every session's first heartbeats count, not only those that fall before the last greeting. */
    usleep(SETTLE_US);
    setup += cpu_used(0);

    int64_t cpu = -cpu_used(0), started = now();
    give_up_receiving_after(fd, option(argv, "milliseconds", 4000));
    if (recv(fd, message, sizeof message, 0) >= 0)
        errx(1, "a peer spoke twice");
    cpu += cpu_used(0);
    double core_percent = 100.0 * cpu / (now() - started);
    printf("{\"each_kib\": %g, \"core_percent\": %g, \"setup_us\": %g}\n",
           (double)(resident_kib() - kib) / count, core_percent, setup / 1e3 / count);
}
