/* The time to start and end a program that does nothing, with this process's environment.
 *
 *   path=PROGRAM  through=PATH of the keelgram command
 */
#include "common.h"
#include <spawn.h>

enum { RUNS = 200 };

int main(int argc, char **argv)
{
    char *through = (char *)text_option(argv, "through", NULL);
    char *words[] = { through, "run", "--", (char *)text_option(argv, "path", "/bin/true"), NULL };
    char **command = through ? words : words + 3;
    int64_t started = now();
    for (int i = 0; i < RUNS; i++) {
        pid_t child;
        if ((errno = posix_spawn(&child, command[0], NULL, NULL, command, environ)))
            err(1, "%s", command[0]);
        CHECK(waitpid(child, NULL, 0));
    }
    printf("{\"mean_us\": %g}\n", (now() - started) / 1e3 / RUNS);
}
