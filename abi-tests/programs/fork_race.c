/* Forks without pause while another thread makes the first routed sockets, and with them a thread. */
#include "../cases/guest.h"

static atomic_bool done;

static void *use_sockets(void *unused)
{
    struct pair pair = { bound_to((struct sockaddr_in){ AF_INET, htons(FIRST_PORT), { 0 }, { 0 } }), client_of(FIRST_PORT) };

    pass(pair, 1);
    CHECK(!fclose(fdopen(pair.client, "r")));
    done = true;
    return unused;
}

int main(void)
{
    pthread_t thread = start(use_sockets, 0);

    while (!done)
        reap(IN_CHILD(_exit(0)));
    return pthread_join(thread, NULL);
}
