/* An echo server and its client over AF_RDS.
 *
 *     rds_echo serve 127.0.0.1:4000
 *     rds_echo ask 127.0.0.1:0 127.0.0.1:4000 1000
 *
 * An RDS socket must be bound to a specific local address, even to send. The server ends when it
 * has echoed an empty message, which is the client's last.
 */
#include "address.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

static int bound_socket(const char *text)
{
    struct address local = parse_address(text);
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);

    if (fd < 0)
        err(1, "socket(AF_RDS)");
    if (bind(fd, &local.any, local.length) < 0)
        err(1, "bind %s", text);
    return fd;
}

static void serve(int fd)
{
    static char message[65536];
    ssize_t size;

    puts("ready");
    fflush(stdout);
    do {
        struct address peer = { .length = sizeof peer.v6 };

        size = recvfrom(fd, message, sizeof message, 0, &peer.any, &peer.length);
        if (size < 0 || sendto(fd, message, size, 0, &peer.any, peer.length) != size)
            err(1, "echo");
    } while (size > 0);
}

static void round_trip(int fd, const struct address *server, const char *message)
{
    ssize_t size = strlen(message);
    char reply[64];

    if (sendto(fd, message, size, 0, &server->any, server->length) != size)
        err(1, "sendto");
    if (recv(fd, reply, sizeof reply, 0) != size || memcmp(reply, message, size))
        errx(1, "no faithful echo of \"%s\"", message);
}

static void ask(int fd, struct address server, long count)
{
    struct timespec start, end;
    char message[32];

    round_trip(fd, &server, "hello"); /* opens the connection, which is not timed */
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long number = 0; number < count; number++) {
        snprintf(message, sizeof message, "message %ld", number);
        round_trip(fd, &server, message);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    round_trip(fd, &server, "");

    long elapsed_ns = (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
    printf("echoed=%ld round_trip_ns=%ld\n", count, elapsed_ns / count);
}

int main(int argc, char **argv)
{
    if (argc == 3 && !strcmp(argv[1], "serve"))
        serve(bound_socket(argv[2]));
    else if (argc == 5 && !strcmp(argv[1], "ask") && atol(argv[4]) > 0)
        ask(bound_socket(argv[2]), parse_address(argv[3]), atol(argv[4]));
    else
        errx(2, "usage: rds_echo serve LOCAL | rds_echo ask LOCAL SERVER COUNT");
}
