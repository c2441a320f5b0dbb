/* One sender and its members on loopback.
 *
 *   port=N  milliseconds=N  client_cpu=N  server_cpu=N
 *   members=N    the sender goes flat out, and this many processes count what they get
 *   members=0    half round trips with one member, which answers to a second group
 *   unicast=1    the same round trips between two addresses
 */
#include "common.h"

enum { MOST_MEMBERS = 64, MOST_SAMPLES = 1 << 23, WARM_UP_NS = 300000000, CLOCK_EVERY = 256 };

static struct shared {
    atomic_int ready;
    struct { long count; int64_t last_at; } members[MOST_MEMBERS];
} *shared;

static char message[MESSAGE_BYTES];

static int member_of(struct sockaddr_in address)
{
    struct ip_mreq request = { address.sin_addr, { htonl(INADDR_LOOPBACK) } };
    int fd = udp_socket(), on = 1;
    CHECK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof address));
    if (IN_MULTICAST(ntohl(address.sin_addr.s_addr)))
        CHECK(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
    shared->ready++;
    return fd;
}

/* Its address chooses the interface. */
static int sender_after(int members)
{
    while (shared->ready < members) {
        if (waitpid(-1, NULL, WNOHANG) > 0)
            errx(1, "a member ended early");
        usleep(1000);
    }
    return udp_bound_to(address_of("127.0.0.1", 0));
}

static void send_to(int fd, const struct sockaddr_in *to)
{
    CHECK(sendto(fd, message, sizeof message, 0, (const struct sockaddr *)to, sizeof *to));
}

static int ascending(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static void time_round_trips(char **argv, int port, int64_t duration_ns)
{
    bool is_unicast = option(argv, "unicast", 0);
    struct sockaddr_in ends[] = { address_of(is_unicast ? "127.0.0.2" : "239.1.1.2", port),
                                  address_of(is_unicast ? "127.0.0.3" : "239.1.1.3", port) };
    pid_t server = fork_follower();
    pin(option(argv, server ? "client_cpu" : "server_cpu", -1));
    int in = member_of(ends[!server]), out = sender_after(2);
    while (!server) {
        CHECK(recv(in, message, sizeof message, 0));
        send_to(out, &ends[0]);
    }
    uint32_t *samples = shared_memory(MOST_SAMPLES * sizeof *samples);
    memset(samples, 0, MOST_SAMPLES * sizeof *samples);
    size_t count = 0;
    for (int64_t sent = now(), start = sent + WARM_UP_NS; sent < start + duration_ns && count < MOST_SAMPLES;) {
        send_to(out, &ends[1]);
        CHECK(recv(in, message, sizeof message, 0));
        int64_t answered = now();
        samples[count] = answered - sent;
        count += sent >= start;
        sent = answered;
    }
    kill(server, SIGKILL);
    qsort(samples, count, sizeof *samples, ascending);
    printf("{\"datagrams\": %zu, \"median_us\": %g, \"p99_us\": %g, \"p999_us\": %g}\n", 2 * count,
           samples[count / 2] / 2e3, samples[count * 99 / 100] / 2e3, samples[count * 999 / 1000] / 2e3);
}

static _Noreturn void count_datagrams(struct sockaddr_in group, int member)
{
    int fd = member_of(group);
    long count = 0;
    int64_t last_at = 0;
    CHECK(recv(fd, message, sizeof message, 0));
    give_up_receiving_after(fd, 500);
    while (recv(fd, message, sizeof message, 0) > 0)
        if (++count % CLOCK_EVERY == 0)
            last_at = now();
    shared->members[member].count = count;
    shared->members[member].last_at = last_at;
    exit(0);
}

/* Nothing is pinned, since there are more processes than a small machine has cores. */
static void time_feed(int members, int port, int64_t duration_ns)
{
    struct sockaddr_in group = address_of("239.1.1.1", port);
    for (int i = 0; i < members; i++)
        if (!fork_follower())
            count_datagrams(group, i);
    int fd = sender_after(members);
    send_to(fd, &group);
    long sent = 0, received = 0;
    int64_t started = now(), ended = 0;
    for (; sent % CLOCK_EVERY || now() < started + duration_ns; sent++)
        send_to(fd, &group);
    while (wait(NULL) > 0)
        ;
    for (int i = 0; i < members; i++) {
        received += shared->members[i].count;
        ended = shared->members[i].last_at > ended ? shared->members[i].last_at : ended;
    }
    printf("{\"datagrams\": %ld, \"per_second\": %g, \"loss_percent\": %g}\n", received,
           1e9 * received / (ended - started), 100.0 * (members * sent - received) / members / sent);
}

int main(int argc, char **argv)
{
    int members = option(argv, "members", 0), port = option(argv, "port", 5000);
    int64_t duration_ns = option(argv, "milliseconds", 500) * 1000000;
    if (members > MOST_MEMBERS)
        errx(1, "at most %d members", MOST_MEMBERS);
    shared = shared_memory(sizeof *shared);
    if (members)
        time_feed(members, port, duration_ns);
    else
        time_round_trips(argv, port, duration_ns);
}
