/* Talks to rds_echo before a fork, then from both processes, then after the child has gone.
 * Prints how many low descriptors the library took, and what the child inherited of RDMA devices.
 *
 *     forking_client LOCAL:PORT SERVER:PORT
 */
#define _GNU_SOURCE
#include "../../examples/address.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

static struct address local, server;

static void ask(void)
{
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0), answer;

    if (fd < 0 || bind(fd, &local.any, local.length) < 0)
        err(1, "socket");
    for (int number = 0; number < 100; number++)
        if (sendto(fd, &number, sizeof number, 0, &server.any, server.length) < 0
            || recv(fd, &answer, sizeof answer, 0) != sizeof answer || answer != number)
            err(1, "exchange %d", number);
    close(fd);
}

static int device_references(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char text[4096], name[64];
    int count = 0;

    while (fgets(text, sizeof text, maps))
        count += strstr(text, "/dev/infiniband/") != NULL;
    fclose(maps);
    for (int fd = 0; fd < 17000 && fd < getdtablesize(); fd++) {
        if (fcntl(fd, F_GETFD) < 0)
            continue;
        snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
        memset(text, 0, sizeof text);
        count += readlink(name, text, sizeof text - 1) > 0 && strstr(text, "infiniband");
    }
    return count;
}

static int low_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < 200; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

int main(int argc, char **argv)
{
    int before = low_descriptors(), status;

    if (argc != 3)
        errx(2, "usage: forking_client LOCAL:PORT SERVER:PORT");
    local = parse_address(argv[1]);
    server = parse_address(argv[2]);
    ask();
    if (fork() == 0) {
        printf("child_holds=%d\n", device_references());
        ask();
        return 0;
    }
    ask();
    if (wait(&status) < 0 || status != 0)
        errx(1, "the child failed");
    ask();
    printf("low_descriptors=%d\n", low_descriptors() - before);
}
