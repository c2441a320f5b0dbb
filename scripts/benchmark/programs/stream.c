/* Senders going flat out into one socket, counted by the receiver.
 *
 *   over=udp|unix  port=N  milliseconds=N  senders=N  client_cpu=N  server_cpu=N
 */
#include "common.h"

enum { MOST_SENDERS = 1024, WARM_UP_NS = 200000000, CLOCK_EVERY = 256 };

static struct shared {
    atomic_bool should_stop;
    _Alignas(64) atomic_long sent;
} *shared;

static _Noreturn void flood(int fd, const struct sockaddr_in *to, int sender)
{
    int message[MESSAGE_BYTES / sizeof(int)] = { sender };
    long sent = 0;
    for (; !shared->should_stop; sent++)
        CHECK(sendto(fd, message, sizeof message, 0, (const struct sockaddr *)to, to ? sizeof *to : 0));
    shared->sent += sent;
    exit(0);
}

/* Receives until `end`, or until the socket falls silent. Counts by sender and returns the sum. */
static long receive(int fd, int64_t end, long *shares)
{
    int message[MESSAGE_BYTES / sizeof(int)];
    long count = 0;
    while ((count % CLOCK_EVERY || now() < end) && recv(fd, message, sizeof message, 0) > 0) {
        shares[message[0]]++;
        count++;
    }
    return count;
}

static int64_t cpu_of_all(const pid_t *senders, int count)
{
    int64_t sum = cpu_used(0);
    while (count--)
        sum += cpu_used(senders[count]);
    return sum;
}

int main(int argc, char **argv)
{
    static long shares[MOST_SENDERS], uncounted[MOST_SENDERS];
    static pid_t senders[MOST_SENDERS];
    bool over_unix = !strcmp(text_option(argv, "over", "udp"), "unix");
    int count = option(argv, "senders", 1), unix_pair[2];
    if (count > MOST_SENDERS)
        errx(1, "at most %d senders", MOST_SENDERS);
    struct sockaddr_in address = address_of("127.0.0.1", option(argv, "port", 5000));
    shared = shared_memory(sizeof *shared);
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, unix_pair));
    int fd = over_unix ? unix_pair[0] : udp_bound_to(address);
    give_up_receiving_after(fd, 300);

    for (int i = 0; i < count; i++) {
        if ((senders[i] = fork_follower()))
            continue;
        close(fd);
        pin(option(argv, "client_cpu", -1));
        flood(over_unix ? unix_pair[1] : udp_socket(), over_unix ? NULL : &address, i);
    }
    pin(option(argv, "server_cpu", -1));

    long total = receive(fd, now() + WARM_UP_NS, uncounted);
    int64_t cpu = -cpu_of_all(senders, count), started = now();
    long delivered = receive(fd, started + option(argv, "milliseconds", 500) * 1000000, shares);
    double seconds = (now() - started) / 1e9;
    cpu += cpu_of_all(senders, count);
    shared->should_stop = true;
    total += delivered + receive(fd, INT64_MAX, uncounted);
    while (wait(NULL) > 0)
        ;
    if (!delivered)
        errx(1, "nothing arrived");

    printf("{\"datagrams\": %ld, \"per_second\": %g, \"loss_percent\": %g, \"cpu_us\": %g", total,
           delivered / seconds, 100.0 * (shared->sent - total) / shared->sent, cpu / 1e3 / delivered);
    if (count > 1) {
        long least = delivered;
        for (int i = 0; i < count; i++)
            least = shares[i] < least ? shares[i] : least;
        printf(", \"least_share\": %g", (double)least * count / delivered);
    }
    puts("}");
}
