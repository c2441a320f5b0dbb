/* As a library, uses its host's sockets. As a program, loads that library with RTLD_DEEPBIND. */
#include "../cases/guest.h"
#include <dlfcn.h>

long plugin_takes(int fd) { return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1) == 1 ? take(fd) : -1; }
int plugin_binds(int port) { return bound_to(loopback(port)); }
int plugin_closes(int fd) { return close(fd); }

int main(int argc, char **argv)
{
    struct pair pair = pair_on(FIRST_PORT);
    void *plugin = dlopen(argv[argc - 1], RTLD_LAZY | RTLD_DEEPBIND);

    CHECK(plugin);
    long (*takes)(int) = dlsym(plugin, "plugin_takes");
    int (*binds)(int) = dlsym(plugin, "plugin_binds"), (*closes)(int) = dlsym(plugin, "plugin_closes");

    for (long number = 0; number < 5; number++) {
        put(pair.client, number);
        CHECK(takes(pair.server) == number);
    }
    pass((struct pair){ binds(FIRST_PORT + 1), client_of(FIRST_PORT + 1) }, 1);
    CHECK(!closes(pair.client) && open("file", O_WRONLY | O_CREAT, 0600) == pair.client);
    CHECK(write(pair.client, "text", 4) == 4 && lseek(pair.client, 0, SEEK_END) == 4);
}
