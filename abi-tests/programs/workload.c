/* UDP servers and clients of many habits, which count what reaches them and how late.
 *
 *   workload serve|ask NAME=VALUE...
 *
 * Both:  address=IP port=N style=blocking|poll|epoll|eagain
 * serve: reads `port` at read_rate datagrams a second (0: not at all), and the next port at once in
 *        another thread. When its input closes it reads what is left, and ends.
 * ask:   `clients` processes each send `count` datagrams of `size` bytes at `rate` a second, for
 *        `replies` replies each, with at most `window` unanswered. They read `read_percent` of the
 *        replies, and wait `quiet_ms` for missing ones. With stop=1 they stop themselves instead.
 *        The server counts each `group` (crowd, bystander, nuisance) apart.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MS 1000000L
#define SECOND (1000 * MS)
#define CHECK(call) ({ long result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

enum { LARGEST = 1400, MOST_CLIENTS = 1024, SLOWEST_MS = 30000, GROUPS = 3 };
/* EAGAIN_DRIVEN is an event loop: it queues what is refused, and goes on reading. */
enum style { BLOCKING, POLL, EPOLL, EAGAIN_DRIVEN };
static const char *const styles[] = { "blocking", "poll", "epoll", "eagain", NULL };
static const char *const groups[] = { "crowd", "bystander", "nuisance", NULL };

struct datagram {
    struct datagram *next;
    struct sockaddr_in peer;
    union {
        struct {
            long sent_at;
            int size, group, client, number, replies;
        };
        unsigned char bytes[LARGEST];
    };
};

struct endpoint {
    int fd, epoll;
    struct datagram *first_refused, *last_refused;
};

/* Shared by all threads and children. */
static struct {
    atomic_long sent, disordered;
    struct tally {
        atomic_long received;
        atomic_int delays[SLOWEST_MS + 1];
        int next_number[MOST_CLIENTS];
    } groups[GROUPS];
} *totals;

static char **arguments;
static enum style style;
static atomic_bool ending;

static const char *text_option(const char *name, const char *otherwise)
{
    for (char **word = arguments; *word; word++)
        if (!strncmp(*word, name, strlen(name)) && (*word)[strlen(name)] == '=')
            return *word + strlen(name) + 1;
    return otherwise;
}

static long option(const char *name, long otherwise)
{
    const char *text = text_option(name, NULL);
    return text ? atol(text) : otherwise;
}

static int choice(const char *name, const char *const *choices)
{
    for (int n = 0; choices[n]; n++)
        if (!strcmp(text_option(name, choices[0]), choices[n]))
            return n;
    errx(2, "no such %s", name);
}

static struct sockaddr_in server_address(int port_offset)
{
    in_addr_t host = inet_addr(text_option("address", "127.0.0.1"));
    return (struct sockaddr_in){ AF_INET, htons(option("port", 5000) + port_offset), { host }, { 0 } };
}

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void sleep_until(long time)
{
    if (time > now())
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ time / SECOND, time % SECOND }, NULL);
}

/* The next turn at a steady rate. Time lost to a busy machine is not made up in one burst. */
static long next_turn(long last, long rate)
{
    long earliest = now() - 10 * MS, next = last + SECOND / rate;
    return next > earliest ? next : earliest;
}

static struct endpoint open_endpoint(void)
{
    struct endpoint end = { .fd = CHECK(socket(AF_INET, SOCK_DGRAM | (style == BLOCKING ? 0 : SOCK_NONBLOCK), 0)) };
    if (style == EPOLL) {
        end.epoll = CHECK(epoll_create1(0));
        CHECK(epoll_ctl(end.epoll, EPOLL_CTL_ADD, end.fd, &(struct epoll_event){ .events = EPOLLIN | EPOLLET }));
    }
    return end;
}

/* Says which events came. A negative time is for ever. */
static int await(struct endpoint *end, int events, int milliseconds)
{
    struct pollfd entry = { end->fd, events, 0 };
    struct epoll_event event = { .events = events | EPOLLET };
    int count;

    if (style != EPOLL)
        return poll(&entry, 1, milliseconds) > 0 ? entry.revents : 0;
    if (events != EPOLLIN)
        CHECK(epoll_ctl(end->epoll, EPOLL_CTL_MOD, end->fd, &event));
    count = epoll_wait(end->epoll, &event, 1, milliseconds);
    if (events != EPOLLIN)
        CHECK(epoll_ctl(end->epoll, EPOLL_CTL_MOD, end->fd, &(struct epoll_event){ .events = EPOLLIN | EPOLLET }));
    return count > 0 ? (int)event.events : 0;
}

static bool try_send(struct endpoint *end, const struct datagram *datagram)
{
    if (sendto(end->fd, datagram->bytes, datagram->size, 0, &datagram->peer, sizeof datagram->peer) >= 0)
        return true;
    if (errno != EINTR && (errno != EAGAIN || style == BLOCKING))
        err(1, "sendto");
    return false;
}

static void send_refused(struct endpoint *end)
{
    for (struct datagram *first; (first = end->first_refused) && try_send(end, first); free(first))
        end->first_refused = first->next;
}

static void put(struct endpoint *end, struct datagram *datagram)
{
    datagram->bytes[datagram->size - 1] = datagram->number;
    if (style == POLL)
        await(end, POLLOUT, -1);
    if (style != EAGAIN_DRIVEN) {
        while (!try_send(end, datagram))
            await(end, POLLOUT, -1);
    } else if (end->first_refused || !try_send(end, datagram)) {
        struct datagram *copy = malloc(sizeof *copy);
        *copy = *datagram;
        copy->next = NULL;
        *(end->first_refused ? &end->last_refused->next : &end->first_refused) = copy;
        end->last_refused = copy;
    }
}

static void count(const struct datagram *datagram, long size)
{
    if (size != datagram->size || datagram->bytes[size - 1] != (unsigned char)datagram->number)
        errx(1, "a damaged datagram of %ld bytes", size);
    struct tally *tally = &totals->groups[datagram->group];
    int *next = &tally->next_number[datagram->client];
    long delay = (now() - datagram->sent_at) / MS;

    if (datagram->number < *next) {
        if (!totals->disordered++)
            warnx("%s %d: number %d came after %d", groups[datagram->group], datagram->client, datagram->number, *next - 1);
        return;
    }
    *next = datagram->number + 1;
    tally->delays[delay < SLOWEST_MS ? delay : SLOWEST_MS]++;
    tally->received++;
}

/* Receives and counts one datagram, if one is there by `deadline`. */
static bool get(struct endpoint *end, struct datagram *datagram, long deadline)
{
    for (;;) {
        long left = deadline - now(), size;
        int milliseconds = left > 0 ? (left + MS - 1) / MS : 0, events = POLLIN;
        struct timeval limit = { milliseconds / 1000, milliseconds % 1000 * 1000 };
        socklen_t length = sizeof datagram->peer;

        if (style == BLOCKING && milliseconds)
            CHECK(setsockopt(end->fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
        if (style == POLL || style == EAGAIN_DRIVEN)
            events = await(end, end->first_refused ? POLLIN | POLLOUT : POLLIN, milliseconds);
        if (events & POLLOUT)
            send_refused(end);
        if (events & POLLIN) {
            size = recvfrom(end->fd, datagram->bytes, LARGEST, milliseconds ? 0 : MSG_DONTWAIT, &datagram->peer, &length);
            if (size >= 0)
                return count(datagram, size), true;
            if (errno != EAGAIN && errno != EINTR)
                err(1, "recvfrom");
        }
        if (!milliseconds)
            return false;
        if (style == EPOLL)
            await(end, POLLIN, milliseconds);
    }
}

struct service {
    struct endpoint end;
    long read_rate;
    pthread_t thread;
};

static void *serve_port(void *argument)
{
    struct service *service = argument;
    struct datagram datagram;
    static atomic_flag has_flowed;

    while (!service->read_rate && !ending)
        sleep_until(now() + 20 * MS);
    for (long turn = 0;;) {
        bool was_ending = ending;
        if (!get(&service->end, &datagram, now() + 100 * MS)) {
            if (was_ending)
                return NULL;
            continue;
        }
        if (!atomic_flag_test_and_set(&has_flowed))
            puts("flowing");
        datagram.number *= datagram.replies;
        for (int n = 0; n < datagram.replies && !ending; n++, datagram.number++)
            put(&service->end, &datagram);
        if (service->read_rate > 0 && !ending)
            sleep_until(turn = next_turn(turn, service->read_rate));
    }
}

static void serve(void)
{
    struct service services[2] = { { .read_rate = option("read_rate", -1) }, { .read_rate = -1 } };

    for (int n = 0; n < 2; n++) {
        struct sockaddr_in address = server_address(n);
        services[n].end = open_endpoint();
        CHECK(bind(services[n].end.fd, &address, sizeof address));
        if ((errno = pthread_create(&services[n].thread, NULL, serve_port, &services[n])))
            err(1, "pthread_create");
    }
    puts("ready");
    while (getchar() != EOF) { }
    ending = true;
    for (int n = 0; n < 2; n++)
        pthread_join(services[n].thread, NULL);
}

static void be_client(int client)
{
    long total = option("count", 100), rate = option("rate", 100), window = option("window", 0);
    long read_percent = option("read_percent", 100), quiet = option("quiet_ms", 3000) * MS;
    long received = 0, turn = now();
    struct endpoint end = open_endpoint();
    struct datagram reply, request = { .peer = server_address(0), .size = option("size", 64),
        .group = choice("group", groups), .client = client, .replies = option("replies", 0) };

    for (; request.number < total; request.number++, turn = next_turn(turn, rate)) {
        long asked = (long)request.number * request.replies;
        while (window && asked - received >= window && get(&end, &reply, now() + quiet))
            received++;
        while ((received < asked * read_percent / 100 || end.first_refused) && get(&end, &reply, turn))
            received++;
        sleep_until(turn);
        request.sent_at = now();
        put(&end, &request);
        totals->sent++;
    }
    if (option("stop", 0))
        raise(SIGSTOP);
    while (end.first_refused)
        received += get(&end, &reply, now() + 10 * MS);
    while (received < total * request.replies && get(&end, &reply, now() + quiet))
        received++;
}

static void ask(void)
{
    int clients = option("clients", 1), status;

    if (clients > MOST_CLIENTS || option("size", 64) < 64 || option("size", 64) > LARGEST)
        errx(2, "at most %d clients, and sizes from 64 to %d", MOST_CLIENTS, LARGEST);
    for (int client = 0; client < clients; client++, sleep_until(now() + MS / 2))
        if (!CHECK(fork())) {
            be_client(client);
            exit(0);
        }
    while (wait(&status) > 0)
        if (status)
            errx(1, "a client ended with status %#x", status);
}

static int percentile(const struct tally *tally, int percent)
{
    long wanted = (tally->received * percent + 99) / 100;
    int delay = 0;

    while ((wanted -= tally->delays[delay]) > 0)
        delay++;
    return delay;
}

int main(int argc, char **argv)
{
    if (argc < 2 || (strcmp(argv[1], "serve") && strcmp(argv[1], "ask")))
        errx(2, "usage: workload serve|ask NAME=VALUE...");
    arguments = argv + 2;
    style = choice("style", styles);
    setlinebuf(stdout);
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (totals == MAP_FAILED)
        err(1, "mmap");
    (strcmp(argv[1], "serve") ? ask : serve)();
    for (int n = 0; n < GROUPS; n++) {
        const struct tally *tally = &totals->groups[n];
        printf("%1$s_received=%2$ld %1$s_p99_ms=%3$d %1$s_worst_ms=%4$d ", groups[n], tally->received,
            percentile(tally, 99), percentile(tally, 100));
    }
    printf("sent=%ld disordered=%ld\n", totals->sent, totals->disordered);
}
