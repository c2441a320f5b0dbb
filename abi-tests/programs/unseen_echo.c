/* A UDP echo server that binds through libc, and then receives where no hook can see.
 *
 *     unseen_echo inline|io_uring ADDRESS:PORT
 */
#include "../../examples/address.h"

#include <linux/io_uring.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static long receive_inline(int fd, struct msghdr *message)
{
    long result = SYS_recvmsg;

    __asm__ volatile("syscall" : "+a"(result) : "D"(fd), "S"(message), "d"(0) : "rcx", "r11", "memory");
    return result;
}

/* One ring of one entry for each datagram: slow, and short. */
static long receive_io_uring(int fd, struct msghdr *message)
{
    struct io_uring_params layout = { 0 };
    int ring = syscall(SYS_io_uring_setup, 1, &layout);

    if (ring < 0)
        err(1, "io_uring");
    char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);

    *request = (struct io_uring_sqe){ .opcode = IORING_OP_RECVMSG, .fd = fd, .addr = (long)message, .len = 1 };
    *(unsigned *)(queues + layout.sq_off.tail) = 1;
    if (syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) != 1)
        err(1, "io_uring_enter");
    long result = ((struct io_uring_cqe *)(queues + layout.cq_off.cqes))->res;

    munmap(request, 4096);
    munmap(queues, 4096);
    close(ring);
    return result;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: unseen_echo inline|io_uring ADDRESS:PORT");
    struct address local = parse_address(argv[2]), peer;
    int fd = socket(local.any.sa_family, SOCK_DGRAM, 0);
    char data[100];

    if (bind(fd, &local.any, local.length) < 0)
        err(1, "bind");
    for (;;) {
        struct iovec room = { data, sizeof data };
        struct msghdr message = { &peer.any, sizeof peer.v6, &room, 1, NULL, 0, 0 };
        long size = (strcmp(argv[1], "inline") ? receive_io_uring : receive_inline)(fd, &message);

        if (size < 0)
            errx(1, "receiving: %s", strerror(-size));
        sendto(fd, data, size, 0, &peer.any, message.msg_namelen);
    }
}
