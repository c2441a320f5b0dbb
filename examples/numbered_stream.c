/* Sends numbered datagrams over UDP or AF_RDS, and checks that each arrives once, whole and in
 * order. Each side ends with a line of NAME=NUMBER words, and exits with 1 if anything was wrong.
 */
#define _GNU_SOURCE
#include "address.h"

#include <errno.h>
#include <net/if.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char usage[] =
    "usage: numbered_stream send --to ADDRESS:PORT [OPTION...]\n"
    "       numbered_stream receive --bind ADDRESS:PORT [OPTION...]\n"
    "Both sides:\n"
    "  --bind ADDRESS:PORT  the local address, which an RDS sender needs too\n"
    "  --rds                use AF_RDS instead of UDP\n"
    "  --family N           use RDS under this address family\n"
    "  --buffer BYTES       SO_SNDBUF of the sender, SO_RCVBUF of the receiver\n"
    "  --second-port PORT   run a second stream, of 200 datagrams a second, to this port\n"
    "  --interface NAME     the destination is a multicast group, on this interface\n"
    "Sender, which also stops in good order on SIGINT and SIGTERM:\n"
    "  --count N            stop after N datagrams\n"
    "  --seconds N          stop after N seconds\n"
    "  --rate N             datagrams a second (default: flat out)\n"
    "  --min-size BYTES     (default 64)\n"
    "  --max-size BYTES     up to 65507, or 1048576 for RDS (default: --min-size)\n"
    "  --pause-ms N         stop once, as a receiver can\n"
    "  --first N            the first number (default 0)\n"
    "Receiver, which prints `ready` once bound and `flowing` at the first datagram:\n"
    "  --pause-ms N         stop reading the first port once, for this long\n"
    "  --pause-after N      ... after this many datagrams (default 10)\n"
    "  --idle-ms N          give up after this much silence (default 30000)\n"
    "  --allow-loss         gaps and a missing end are not failures";

enum { LARGEST = 1 << 20, PATTERN_PERIOD = 251, SECOND_RATE = 200 };
#define MS 1000000L
#define SECOND (1000 * MS)
#define END (-1L)

/* Starts every datagram, as far as it fits. A last one, numbered END, carries the totals. */
struct header {
    long number, size;
};
struct ending {
    struct header header;
    long next_number, count, bytes;
};

struct stream {
    int fd;
    struct address local, peer;
    long rate, min_size, max_size, pause_ms;
    long next_number, count, bytes, longest_pause;
    long failed, lost, repeated, damaged, first_seen, during_pause;
    bool ended;
    unsigned char buffer[LARGEST + 1];
};

static struct stream first = { .min_size = 64 }, second = { .min_size = 64, .rate = SECOND_RATE };
static long family, buffer_size, second_port, seconds, allow_loss;
static long count_limit = -1, pause_after = 10, idle_ms = 30000;
static const char *interface;
static atomic_bool stopping, paused;
static unsigned char pattern[LARGEST + PATTERN_PERIOD];

static long now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void sleep_until(long time)
{
    struct timespec until = { time / SECOND, time % SECOND };

    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) { }
}

static void note_pause(struct stream *stream, long since)
{
    long pause = now() - since;

    if (pause > stream->longest_pause)
        stream->longest_pause = pause;
}

static void announce(const char *word)
{
    puts(word);
    fflush(stdout);
}

static long smaller(long a, long b)
{
    return a < b ? a : b;
}

static const unsigned char *body_of(long number)
{
    return pattern + (unsigned long)number % PATTERN_PERIOD;
}

/* Both extremes come often; the rest is spread over every order of magnitude. */
static long size_of(const struct stream *stream, long number)
{
    unsigned long mixed = (number + 1) * 0x9E3779B97F4A7C15ul;
    unsigned long span = stream->max_size - stream->min_size;

    if (number % 16 < 2)
        return number % 16 ? stream->max_size : stream->min_size;
    return stream->min_size + ((mixed >> 20) % (span + 1) >> (mixed >> 60));
}

/* A receiver joins the group to which it is bound. */
static void use_interface(const struct stream *stream, int ip_family)
{
    struct group_req request = { .gr_interface = if_nametoindex(interface) };
    int level = ip_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6, on = 1;

    memcpy(&request.gr_group, &stream->local.any, stream->local.length);
    if (setsockopt(stream->fd, SOL_SOCKET, SO_BINDTODEVICE, interface, strlen(interface)) < 0
        || setsockopt(stream->fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0
        || (!stream->peer.length && setsockopt(stream->fd, level, MCAST_JOIN_GROUP, &request, sizeof request) < 0))
        err(1, "%s", interface);
}

static void open_socket(struct stream *stream, int buffer_option, int forced_option)
{
    int ip_family = (stream->local.length ? stream->local : stream->peer).any.sa_family;
    int size = buffer_size ? buffer_size : family && stream->max_size > 65536 ? LARGEST : 0;

    stream->fd = family ? socket(family, SOCK_SEQPACKET, 0) : socket(ip_family, SOCK_DGRAM, 0);
    if (stream->fd < 0)
        err(1, "socket");
    if (size && setsockopt(stream->fd, SOL_SOCKET, forced_option, &size, sizeof size) < 0
        && setsockopt(stream->fd, SOL_SOCKET, buffer_option, &size, sizeof size) < 0)
        err(1, "setting the buffer size");
    if (interface)
        use_interface(stream, ip_family);
    if (stream->local.length && bind(stream->fd, &stream->local.any, stream->local.length) < 0)
        err(1, "bind");
}

static void pause_if_due(struct stream *stream)
{
    if (stream->pause_ms && stream->count >= pause_after) {
        paused = true;
        sleep_until(now() + stream->pause_ms * MS);
        paused = false;
        stream->pause_ms = 0;
    }
}

static bool transmit(struct stream *stream, const void *datagram, long size)
{
    long start = now(), sent;

    do
        sent = sendto(stream->fd, datagram, size, 0, &stream->peer.any, stream->peer.length);
    while (sent < 0 && errno == EINTR);
    if (sent != size && !stream->failed++)
        warn("sending number %ld", stream->next_number);
    note_pause(stream, start);
    return sent == size;
}

static void *send_stream(void *argument)
{
    struct stream *stream = argument;
    long start = now();

    for (long tries = 0; !stopping; tries++) {
        struct header header = { stream->next_number, size_of(stream, stream->next_number) };

        if (stream == &first && (tries == count_limit || (seconds && now() - start > seconds * SECOND)))
            break;
        if (stream->rate)
            sleep_until(start + tries * SECOND / stream->rate);
        memcpy(stream->buffer, body_of(header.number), header.size);
        memcpy(stream->buffer, &header, sizeof header);
        if (transmit(stream, stream->buffer, header.size)) {
            stream->next_number++;
            stream->count++;
            stream->bytes += header.size;
        }
        pause_if_due(stream);
    }
    stopping = true;
    struct ending ending = { { END, sizeof ending }, stream->next_number, stream->count, stream->bytes };
    transmit(stream, &ending, sizeof ending);
    return NULL;
}

static void check_datagram(struct stream *stream, long size)
{
    struct header header = { stream->next_number, size };
    long header_size = smaller(size, sizeof header);

    /* Of a short datagram's number, the missing high bytes are taken to be as expected. */
    memcpy(&header.number, stream->buffer, smaller(size, sizeof header.number));
    if (memcmp(stream->buffer, &header, header_size)
        || memcmp(stream->buffer + header_size, body_of(header.number) + header_size, size - header_size)) {
        stream->damaged++;
        return;
    }
    if (header.number < stream->next_number) {
        /* After a gap, a number too short to be whole cannot be placed. */
        stream->repeated += size >= (long)sizeof header.number || !allow_loss;
        return;
    }
    if (!stream->count++)
        stream->first_seen = header.number;
    stream->lost += header.number - stream->next_number;
    stream->next_number = header.number + 1;
    stream->bytes += size;
    stream->during_pause += paused;
}

static bool check_ending(struct stream *stream, long size)
{
    struct ending ending;

    memcpy(&ending, stream->buffer, sizeof ending);
    if (size != sizeof ending || ending.header.number != END)
        return false;
    if (ending.next_number < stream->next_number)
        stream->repeated += stream->next_number - ending.next_number;
    else
        stream->lost += ending.next_number - stream->next_number;
    stream->damaged += !stream->lost && ending.count == stream->count && ending.bytes != stream->bytes;
    return true;
}

static void *receive_stream(void *argument)
{
    struct stream *stream = argument;
    struct timeval idle = { idle_ms / 1000, idle_ms % 1000 * 1000 };

    if (setsockopt(stream->fd, SOL_SOCKET, SO_RCVTIMEO, &idle, sizeof idle) < 0)
        err(1, "SO_RCVTIMEO");
    for (;;) {
        long start = now(), size = recv(stream->fd, stream->buffer, sizeof stream->buffer, 0);

        if (size < 0 && errno == EINTR)
            continue;
        if (size < 0) {
            warn("waiting for number %ld", stream->next_number);
            return NULL;
        }
        if (stream->count)
            note_pause(stream, start);
        else if (stream == &first)
            announce("flowing");
        if ((stream->ended = check_ending(stream, size)))
            return NULL;
        check_datagram(stream, size);
        pause_if_due(stream);
    }
}

static bool report_sent(const char *prefix, const struct stream *stream)
{
    printf("%1$ssent=%2$ld %1$sbytes=%3$ld %1$sfailed=%4$ld %1$slongest_pause_ms=%5$ld\n", prefix,
        stream->count, stream->bytes, stream->failed, stream->longest_pause / MS);
    return !stream->failed;
}

static bool report_received(const char *prefix, const struct stream *stream)
{
    printf("%1$sreceived=%2$ld %1$sbytes=%3$ld %1$slost=%4$ld %1$srepeated=%5$ld %1$sdamaged=%6$ld "
           "%1$sfirst=%7$ld %1$snext=%8$ld %1$sended=%9$d %1$slongest_pause_ms=%10$ld "
           "%1$sduring_pause=%11$ld\n",
        prefix, stream->count, stream->bytes, stream->lost, stream->repeated, stream->damaged,
        stream->first_seen, stream->next_number, stream->ended, stream->longest_pause / MS,
        stream->during_pause);
    return !stream->repeated && !stream->damaged && (allow_loss || (stream->ended && !stream->lost));
}

static void parse_options(int argc, char **argv)
{
    const struct {
        const char *name;
        long *value;
    } numbers[] = {
        { "--family", &family }, { "--buffer", &buffer_size }, { "--second-port", &second_port },
        { "--count", &count_limit }, { "--seconds", &seconds }, { "--rate", &first.rate },
        { "--min-size", &first.min_size }, { "--max-size", &first.max_size },
        { "--first", &first.next_number }, { "--pause-ms", &first.pause_ms },
        { "--pause-after", &pause_after }, { "--idle-ms", &idle_ms }, { NULL, NULL },
    };

    for (int i = 2; i < argc; i++) {
        const char *name = argv[i];
        char *rest;
        int n = 0;

        while (numbers[n].name && strcmp(name, numbers[n].name))
            n++;
        if (!strcmp(name, "--rds"))
            family = AF_RDS;
        else if (!strcmp(name, "--allow-loss"))
            allow_loss = true;
        else if (++i < argc && !strcmp(name, "--bind"))
            first.local = parse_address(argv[i]);
        else if (i < argc && !strcmp(name, "--to"))
            first.peer = parse_address(argv[i]);
        else if (i < argc && !strcmp(name, "--interface"))
            interface = argv[i];
        else if (i == argc || !numbers[n].name || (*numbers[n].value = strtol(argv[i], &rest, 10)) < 0 || *rest)
            errx(2, "bad option %s\n%s", name, usage);
    }
    if (first.max_size < first.min_size)
        first.max_size = first.min_size;
    if (first.max_size > LARGEST)
        errx(2, "no datagram is larger than %d bytes", LARGEST);
    second.max_size = second.min_size;
}

static void stop(int signal)
{
    (void)signal;
    stopping = true;
}

int main(int argc, char **argv)
{
    bool sending = argc > 1 && !strcmp(argv[1], "send");
    void *(*run)(void *) = sending ? send_stream : receive_stream;
    bool (*report)(const char *, const struct stream *) = sending ? report_sent : report_received;
    int option = sending ? SO_SNDBUF : SO_RCVBUF, forced = sending ? SO_SNDBUFFORCE : SO_RCVBUFFORCE;
    pthread_t second_thread;

    parse_options(argc, argv);
    if (sending ? !first.peer.length : !first.local.length || strcmp(argv[1], "receive"))
        errx(2, "%s", usage);
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = i * 0x9E3779B1u >> 13;
    if (sending) {
        signal(SIGINT, stop);
        signal(SIGTERM, stop);
    }
    open_socket(&first, option, forced);
    if (second_port) {
        second.local = with_port(first.local, sending ? 0 : second_port);
        second.peer = with_port(first.peer, second_port);
        open_socket(&second, option, forced);
        if ((errno = pthread_create(&second_thread, NULL, run, &second)))
            err(1, "pthread_create");
    }
    announce("ready");
    run(&first);
    if (second_port)
        pthread_join(second_thread, NULL);
    return !(report("", &first) & (!second_port || report("second_", &second)));
}
