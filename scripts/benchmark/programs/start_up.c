/* The time to start and end a program that does nothing, with this process's environment. */
#include "common.h"
#include <spawn.h>

enum { RUNS = 200 };

int main(void)
{
    char *command[] = { "true", NULL };
    int64_t started = now();
    for (int i = 0; i < RUNS; i++) {
        pid_t child;
        if ((errno = posix_spawn(&child, "/bin/true", NULL, NULL, command, environ)))
            err(1, "/bin/true");
        CHECK(waitpid(child, NULL, 0));
    }
    printf("{\"mean_us\": %g}\n", (now() - started) / 1e3 / RUNS);
}
