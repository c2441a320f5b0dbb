/* An ordinary program, for tools to watch: threads that datagrams keep in step, a worker process, waits
 * that time out, and one that a signal ends. With an argument it also has a data race. */
#include "../cases/guest.h"

static struct pair there, back;
static long shared, raced;

static void *answer(void *unused)
{
    raced++;
    for (int turn = 0; turn < 50; turn++)
        take(there.server), put(back.client, ++shared);
    return unused;
}

static void ignore(int signal) { (void)signal; }

int main(int argc, char **argv)
{
    struct epoll_event event = { .events = EPOLLIN };
    int epoll = epoll_create1(0);

    there = pair_on(FIRST_PORT), back = pair_on(FIRST_PORT + 1);
    reap(IN_CHILD(pass(there, 1)));
    pthread_t thread = start(answer, 0);

    if (argc > 1 && *argv[1])
        usleep(100000), raced++;
    for (int turn = 0; turn < 50; turn++)
        put(there.client, ++shared), take(back.server);
    CHECK(!pthread_join(thread, NULL) && shared == 100 && raced);

    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, there.server, &event) && epoll_wait(epoll, &event, 1, 10) == 0);
    CHECK(poll(&(struct pollfd){ there.server, POLLIN, 0 }, 1, 10) == 0);
    CHECK(!setsockopt(back.server, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 10000 }, sizeof(struct timeval)));
    CHECK(recv(back.server, NULL, 0, 0) < 0 && errno == EAGAIN);
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
    ualarm(20000, 20000);
    CHECK(recv(there.server, NULL, 0, 0) < 0 && errno == EINTR);
    ualarm(0, 0);
}
