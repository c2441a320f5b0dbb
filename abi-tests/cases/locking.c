/* mlockall, in a program small enough for the usual limit of 8 MiB. Cases are run as
 * abi-tests/src/cases.rs says. */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MIB = 1 << 20, NOBODY = 65534 };

static long status_kib(const char *name)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[200];
    long value = -1;

    while (fgets(line, sizeof line, status))
        if (!strncmp(line, name, strlen(name)))
            sscanf(line + strlen(name), ": %ld", &value);
    fclose(status);
    return value;
}

static void exchange_on(int port)
{
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    int server = socket(AF_INET, SOCK_DGRAM, 0), client = socket(AF_INET, SOCK_DGRAM, 0);
    char byte;

    if (bind(server, (void *)&address, sizeof address) || connect(client, (void *)&address, sizeof address))
        err(1, "naming");
    for (int turn = 0; turn < 5; turn++)
        if (send(client, "a", 1, 0) != 1 || recv(server, &byte, 1, 0) != 1)
            err(1, "exchanging");
}

/* A `limit` of 0 stays root, who has none. */
static void lock(rlim_t limit, int flags)
{
    if (limit && (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ limit, limit }) || setuid(NOBODY)))
        err(1, "giving up root");
    char *own = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char is_resident = 0;

    exchange_on(47000);
    printf("%s", mlockall(flags) ? strerror(errno) : "locked");
    exchange_on(47001);
    mincore(own, 1, &is_resident);
    printf(", resident %d, counted %d, little shared memory %d\n", is_resident & 1, status_kib("VmLck") > 1024, status_kib("RssShmem") < 512);
}

static void use_most_of_the_limit(void)
{
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 2 * MIB, 2 * MIB }) || setuid(NOBODY) || mlockall(MCL_FUTURE))
        err(1, "locking");
    exchange_on(47000);
    printf("mapped %d\n", mmap(NULL, 3 * MIB / 2, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

int main(int argc, char **argv)
{
    const struct {
        const char *name;
        rlim_t limit;
        int flags;
    } cases[] = {
        { "what_is_mapped", 8 * MIB, MCL_CURRENT },
        { "what_is_and_will_be_mapped", 8 * MIB, MCL_CURRENT | MCL_FUTURE },
        { "only_what_is_touched", 8 * MIB, MCL_CURRENT | MCL_ONFAULT },
        { "more_than_the_limit", MIB, MCL_CURRENT },
        { "with_an_unknown_flag", 8 * MIB, MCL_CURRENT | 64 },
        { "with_no_limit", 0, MCL_CURRENT | MCL_FUTURE },
    };

    if (argc == 1)
        puts("use_most_of_the_limit root");
    else if (!strcmp(argv[1], "use_most_of_the_limit"))
        use_most_of_the_limit();
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        if (argc == 1)
            printf("%s root\n", cases[index].name);
        else if (!strcmp(argv[1], cases[index].name))
            lock(cases[index].limit, cases[index].flags);
}
