/* A UDP echo server that receives through liburing, which makes its system calls without libc.
 *
 *     uring_echo ADDRESS:PORT ring-first|socket-first|after-input
 *
 * With `after-input` it makes its ring only once standard input has a byte.
 */
#include "../../examples/address.h"

#include <liburing.h>
#include <stdio.h>
#include <string.h>

static void make(struct io_uring *ring)
{
    int error = -io_uring_queue_init(4, ring, 0);

    if (error)
        errx(1, "io_uring: %s", strerror(error));
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: uring_echo ADDRESS:PORT ring-first|socket-first|after-input");
    struct address local = parse_address(argv[1]), peer;
    struct io_uring ring;
    char data[100];

    if (!strcmp(argv[2], "ring-first"))
        make(&ring);
    int fd = socket(local.any.sa_family, SOCK_DGRAM, 0);

    if (bind(fd, &local.any, local.length) < 0)
        err(1, "bind");
    if (!strcmp(argv[2], "socket-first"))
        make(&ring);
    puts("ready");
    fflush(stdout);
    if (!strcmp(argv[2], "after-input") && getchar() != EOF)
        make(&ring);
    for (;;) {
        struct iovec room = { data, sizeof data };
        struct msghdr message = { &peer.any, sizeof peer.v6, &room, 1, NULL, 0, 0 };
        struct io_uring_cqe *done;

        io_uring_prep_recvmsg(io_uring_get_sqe(&ring), fd, &message, 0);
        if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &done) || done->res < 0)
            errx(1, "receiving failed");
        sendto(fd, data, done->res, 0, &peer.any, message.msg_namelen);
        io_uring_cqe_seen(&ring, done);
    }
}
