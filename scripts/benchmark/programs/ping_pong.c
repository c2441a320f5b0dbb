/* Half round trips between two processes, for what sockperf cannot stage.
 *
 *   over=udp|unix|ring  port=N  milliseconds=N  client_cpu=N  server_cpu=N
 *   sockets=N    the server waits in epoll on N sockets, of which the first is active
 *   fresh=1      the client opens and closes a socket for each request
 *   pause_us=N   the client sleeps between requests
 */
#include "ring.h"
#include <sys/epoll.h>

enum { MOST_SAMPLES = 1 << 23, WARM_UP_NS = 50000000 };

static struct shared {
    struct ring requests, replies;
    atomic_bool is_ready;
    long setup_ns, setup_kib;
} *shared;

static bool over_ring, over_unix;
static int unix_pair[2];
static struct sockaddr_in server_address;
static char message[MESSAGE_BYTES];

static int epoll_over_sockets(int count)
{
    long started = now(), kib = resident_kib();
    int epoll = CHECK(epoll_create1(0));
    for (int i = 0; i < count; i++) {
        /* Addresses rather than ports, so that one port serves any count. */
        struct sockaddr_in address = server_address;
        address.sin_addr.s_addr = htonl(ntohl(address.sin_addr.s_addr) + i);
        struct epoll_event event = { EPOLLIN, { .fd = udp_bound_to(address) } };
        CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, event.data.fd, &event));
    }
    shared->setup_ns = (now() - started) / count;
    shared->setup_kib = resident_kib() - kib;
    return epoll;
}

static _Noreturn void serve(int sockets)
{
    int epoll = sockets ? epoll_over_sockets(sockets) : -1;
    int fd = sockets || over_ring ? -1 : over_unix ? unix_pair[1] : udp_bound_to(server_address);
    shared->is_ready = true;
    while (over_ring) {
        ring_take(&shared->requests, message);
        ring_put(&shared->replies, message);
    }
    for (;;) {
        if (sockets) {
            struct epoll_event events[16];
            CHECK(epoll_wait(epoll, events, 16, -1));
            fd = events[0].data.fd;
        }
        struct sockaddr_storage peer;
        socklen_t length = sizeof peer;
        CHECK(recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&peer, &length));
        CHECK(sendto(fd, message, sizeof message, 0, length ? (struct sockaddr *)&peer : NULL, length));
    }
}

static void exchange(int fd)
{
    if (over_ring) {
        ring_put(&shared->requests, message);
        ring_take(&shared->replies, message);
        return;
    }
    struct sockaddr *to = over_unix ? NULL : (struct sockaddr *)&server_address;
    CHECK(sendto(fd, message, sizeof message, 0, to, to ? sizeof server_address : 0));
    CHECK(recvfrom(fd, message, sizeof message, 0, NULL, NULL));
}

/* Fills `samples` with round trips in nanoseconds and returns how many. */
static size_t measure(int fd, int64_t duration_ns, long pause_us, uint32_t *samples)
{
    size_t count = 0;
    for (int64_t sent = now(), end = sent + duration_ns; sent < end && count < MOST_SAMPLES;) {
        int used = fd < 0 ? udp_socket() : fd;
        exchange(used);
        if (fd < 0)
            close(used);
        int64_t answered = now();
        samples[count++] = answered - sent;
        if (pause_us)
            usleep(pause_us);
        sent = pause_us ? now() : answered;
    }
    return count;
}

static int ascending(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv)
{
    over_ring = !strcmp(text_option(argv, "over", "udp"), "ring");
    over_unix = !strcmp(text_option(argv, "over", "udp"), "unix");
    server_address = address_of("127.0.0.1", option(argv, "port", 5000));
    long sockets = option(argv, "sockets", 0), pause_us = option(argv, "pause_us", 0);
    shared = shared_memory(sizeof *shared);
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, unix_pair));

    pid_t server = fork_follower();
    pin(option(argv, server ? "client_cpu" : "server_cpu", -1));
    if (!server)
        serve(sockets);
    while (!shared->is_ready) {
        if (waitpid(server, NULL, WNOHANG))
            errx(1, "the server ended early");
        usleep(1000);
    }

    int fd = option(argv, "fresh", 0) ? -1 : over_unix ? unix_pair[0] : udp_socket();
    uint32_t *samples = shared_memory(MOST_SAMPLES * sizeof *samples);
    memset(samples, 0, MOST_SAMPLES * sizeof *samples);
    measure(fd, WARM_UP_NS, pause_us, samples);
    int64_t cpu = -cpu_used(0) - cpu_used(server);
    size_t count = measure(fd, option(argv, "milliseconds", 500) * 1000000, pause_us, samples);
    cpu += cpu_used(0) + cpu_used(server);
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);

    qsort(samples, count, sizeof *samples, ascending);
    printf("{\"datagrams\": %zu, \"median_us\": %g, \"p99_us\": %g, \"p999_us\": %g, \"cpu_us\": %g",
           2 * count, samples[count / 2] / 2e3, samples[count * 99 / 100] / 2e3,
           samples[count * 999 / 1000] / 2e3, cpu / 2e3 / count);
    if (sockets > 1)
        printf(", \"setup_us\": %g, \"each_kib\": %g", shared->setup_ns / 1e3,
               (double)shared->setup_kib / sockets);
    puts("}");
}
