/* Requests and replies between a client and a server that are started apart.
 *
 *   role=client|server|both  address=IP  port=N  milliseconds=N
 *   workers=N    each with a socket and a port of its own: processes, or with threads=1, threads
 *   user=N       become this user first
 *   fresh=1      the client opens and closes a socket for each request
 *   beside=IP    the client first has one exchange with a server there, on the same port
 *   burst=N      the client sends and receives this many at a time, with sendmmsg and recvmmsg
 *
 * With role=both, one thread plays both ends for callgrind, which dumps the count for `calls` datagrams.
 */
#include "common.h"
#include <pthread.h>
#include <valgrind/callgrind.h>

enum { MOST_WORKERS = 8, MOST_BURST = 64, PORT_STEP = 1000, MOST_SAMPLES = 1 << 22, WARM_UP_NS = 200000000 };

static char **options;
static struct worker {
    struct sockaddr_in server;
    size_t count;
    uint32_t samples[MOST_SAMPLES];
} *workers;

static void echo_one(int fd)
{
    char message[MESSAGE_BYTES];
    struct sockaddr_in peer;
    socklen_t length = sizeof peer;
    CHECK(recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&peer, &length));
    CHECK(sendto(fd, message, sizeof message, 0, (struct sockaddr *)&peer, length));
}

static void *serve(void *argument)
{
    int fd = udp_bound_to(((struct worker *)argument)->server);
    puts("ready");
    for (;;)
        echo_one(fd);
    return NULL;
}

static void exchange(int fd, struct sockaddr_in *server, int burst, int own_server)
{
    char message[MESSAGE_BYTES] = { 0 };
    if (burst == 1) {
        CHECK(sendto(fd, message, sizeof message, 0, (struct sockaddr *)server, sizeof *server));
        if (own_server >= 0)
            echo_one(own_server);
        CHECK(recvfrom(fd, message, sizeof message, 0, NULL, NULL));
        return;
    }
    struct iovec part = { message, sizeof message };
    struct mmsghdr messages[MOST_BURST];
    for (int i = 0; i < burst; i++)
        messages[i].msg_hdr = (struct msghdr){ server, sizeof *server, &part, 1 };
    if (CHECK(sendmmsg(fd, messages, burst, 0)) != burst)
        errx(1, "a burst was cut short");
    for (int i = 0; i < burst; i++)
        messages[i].msg_hdr.msg_name = NULL;
    for (int left = burst; left;)
        left -= CHECK(recvmmsg(fd, messages, left, MSG_WAITFORONE, NULL));
}

static void *ask(void *argument)
{
    struct worker *worker = argument;
    long is_fresh = option(options, "fresh", 0), burst = option(options, "burst", 1);
    int fd = is_fresh ? -1 : udp_socket();
    int64_t sent = now(), start = sent + WARM_UP_NS, end = start + option(options, "milliseconds", 700) * 1000000;
    while (sent < end && worker->count < MOST_SAMPLES) {
        int used = is_fresh ? udp_socket() : fd;
        exchange(used, &worker->server, burst, -1);
        if (is_fresh)
            close(used);
        int64_t answered = now();
        if (sent >= start)
            worker->samples[worker->count++] = answered - sent;
        sent = answered;
    }
    return NULL;
}

static void run_workers(int count, void *(*work)(void *))
{
    pthread_t threads[MOST_WORKERS];
    bool are_threads = option(options, "threads", 0);
    for (int i = 1; i < count; i++) {
        if (are_threads && (errno = pthread_create(&threads[i], NULL, work, &workers[i])))
            err(1, "pthread_create");
        if (!are_threads && !fork_follower())
            exit(work(&workers[i]) != NULL);
    }
    work(&workers[0]);
    for (int i = 1, status; i < count; i++)
        if (are_threads ? pthread_join(threads[i], NULL) : CHECK(wait(&status)) && status)
            errx(1, "a worker failed");
}

static void count_instructions(long calls)
{
    int server = udp_bound_to(workers->server), client = udp_socket();
    for (int round = 0; round < 2; round++) {
        CALLGRIND_ZERO_STATS;
        for (long i = 0; i < calls / 2; i++)
            exchange(client, &workers->server, 1, server);
    }
    CALLGRIND_DUMP_STATS_AT("datagrams");
}

static int ascending(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv)
{
    options = argv;
    const char *role = text_option(argv, "role", "client"), *beside = text_option(argv, "beside", NULL);
    long count = option(argv, "workers", 1), port = option(argv, "port", 5000), burst = option(argv, "burst", 1);
    if (count > MOST_WORKERS || burst > MOST_BURST)
        errx(1, "too many workers, or too long a burst");
    if (option(argv, "user", 0))
        CHECK(setuid(option(argv, "user", 0)));
    workers = shared_memory(count * sizeof *workers);
    for (int i = 0; i < count; i++)
        workers[i].server = address_of(text_option(argv, "address", "127.0.0.1"), port + i * PORT_STEP);
    if (!strcmp(role, "both")) {
        count_instructions(option(argv, "calls", 10000));
        return 0;
    }
    if (beside) {
        struct sockaddr_in far = address_of(beside, port);
        exchange(udp_socket(), &far, 1, -1);
    }
    run_workers(count, strcmp(role, "server") ? ask : serve);

    size_t requests = 0, own = workers->count;
    for (int i = 0; i < count; i++)
        requests += workers[i].count * burst;
    qsort(workers->samples, own, sizeof *workers->samples, ascending);
    printf("{\"datagrams\": %zu, \"per_second\": %g, \"median_us\": %g, \"p99_us\": %g}\n", 2 * requests,
           2e3 * requests / option(argv, "milliseconds", 700), workers->samples[own / 2] / 2e3,
           workers->samples[own * 99 / 100] / 2e3);
}
