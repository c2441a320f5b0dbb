/* Small stacks, and the descriptor numbers, buffers and tokens that a program may choose. */
#include "guest.h"
#include <sys/uio.h>

#define SESSIONS "KEELGRAM_LINKS=tcp mixed"

enum { SMALL_STACK = 8192, GUARD = 1 << 20 };

static void *small_stack(void)
{
    char *guard = mmap(NULL, GUARD + SMALL_STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    CHECK(!mprotect(guard + GUARD, SMALL_STACK, PROT_READ | PROT_WRITE));
    return guard + GUARD;
}

static void a_sockets_whole_life(void)
{
    struct pair pair = { bound_to((struct sockaddr_in){ AF_INET, htons(FIRST_PORT), { 0 }, { 0 } }), client_of(FIRST_PORT) };
    struct epoll_event event = { .events = EPOLLIN };
    int epoll = epoll_create1(0);

    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, pair.server, &event));
    for (long number = 0; number < 5; number++) {
        put(pair.client, number);
        while (poll(&(struct pollfd){ pair.server, POLLIN, 0 }, 1, -1) != 1 || epoll_wait(epoll, &event, 1, -1) != 1) { }
        CHECK(take(pair.server) == number);
    }
    CHECK(!close(pair.client) && !close(pair.server) && !close(epoll));
}

static void live(int signal) { (void)signal, a_sockets_whole_life(); }
static void scribble(int signal) { memset((char *volatile){ (char[200]){ 0 } }, signal, 200); }

static void on_small_stack(int signal, void (*handler)(int))
{
    CHECK(!sigaction(signal, &(struct sigaction){ .sa_handler = handler, .sa_flags = SA_ONSTACK | SA_RESTART }, NULL));
}

static void handlers_fit_a_small_signal_stack(void)
{
    stack_t stack = { small_stack(), 0, SMALL_STACK }, after;

    CHECK(!sigaltstack(&stack, NULL));
    close(socket(AF_INET, SOCK_DGRAM, 0));
    on_small_stack(SIGUSR1, live);
    on_small_stack(SIGSEGV, live);
    raise(SIGUSR1);
    raise(SIGSEGV);
    CHECK(!sigaltstack(NULL, &after) && after.ss_sp == stack.ss_sp && after.ss_flags == 0);
}

static void the_same_over_a_session(void) { handlers_fit_a_small_signal_stack(); }

static struct pair awaited;

static void await_datagram(int signal)
{
    volatile long canary = signal;

    CHECK(take(awaited.server) == 1 && canary == signal);
}

static void a_signal_in_a_waiting_handler_spares_its_frames(void)
{
    awaited = pair_on(FIRST_PORT);
    CHECK(!sigaltstack(&(stack_t){ malloc(20000), 0, 20000 }, NULL));
    on_small_stack(SIGUSR1, await_datagram);
    on_small_stack(SIGUSR2, scribble);
    pid_t child = IN_CHILD(usleep(50000), kill(getppid(), SIGUSR2), usleep(50000), put(awaited.client, 1));

    raise(SIGUSR1);
    reap(child);
}

static void *take_in_a_way(void *way)
{
    struct epoll_event event = { .events = EPOLLIN };
    int epoll = epoll_create1(0);

    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, awaited.server, &event));
    for (long number = 0; number < 3; number++) {
        CHECK((long)way != 1 || poll(&(struct pollfd){ awaited.server, POLLIN, 0 }, 1, -1) == 1);
        CHECK((long)way != 2 || epoll_wait(epoll, &event, 1, -1) == 1);
        CHECK(take(awaited.server) == number);
    }
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_DEL, awaited.server, NULL));
    put(awaited.client, 3);
    CHECK(take(awaited.server) == 3 && epoll_wait(epoll, &event, 1, 0) == 0);
    return close(epoll), NULL;
}

/* Puts a pipe that never turns readable on every high number that is in use. */
static void overwrite_high_descriptors(int silent)
{
    DIR *open = opendir("/proc/self/fd");
    int numbers[200], count = 0;

    for (struct dirent *entry; (entry = readdir(open)) && count < COUNT(numbers);)
        if (atoi(entry->d_name) > 100 && fcntl(atoi(entry->d_name), F_GETFD) < 0)
            numbers[count++] = atoi(entry->d_name);
    closedir(open);
    CHECK(count > 0 || !getenv("KEELGRAM_UDP_PORTS") || !*getenv("LD_PRELOAD"));
    while (count--)
        CHECK(dup2(silent, numbers[count]) == numbers[count] || errno == EBADF);
}

static void dup2_onto_the_librarys_descriptors_deafens_nothing(void)
{
    int silent[2];

    CHECK(!pipe(silent));
    pass(awaited = pair_on(FIRST_PORT), 0);
    for (int way = 0; way < 3; way++) {
        pthread_t waiter = start(take_in_a_way, way);

        usleep(30000);
        overwrite_high_descriptors(silent[0]);
        for (long number = 0; number < 3; number++)
            reap(IN_CHILD(put(client_of(FIRST_PORT), number)));
        pthread_join(waiter, NULL);
        /* With no thread of the program in a call. */
        for (long number = 0; number < 3; number++) {
            reap(IN_CHILD(put(client_of(FIRST_PORT), number)));
            CHECK(take(awaited.server) == number);
        }
    }
}

static void nor_does_it_deafen_sessions(void) { dup2_onto_the_librarys_descriptors_deafens_nothing(); }

static void buffers_may_overlap(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    char text[] = "......";

    CHECK(write(pair.client, "abcdefghij", 10) == 10);
    printf("%zd ", readv(pair.server, (struct iovec[]){ { text + 1, 4 }, { text, 3 }, { text + 1, 1 } }, 3));
    printf("%s ", text);
}

/* The library's own entries have these top bits. */
static void any_token_comes_back_from_an_epoll(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    struct epoll_event event = { EPOLLOUT, { .u64 = 0xd6e74b0123456789 } };
    int epoll = epoll_create1(0), ends[2];

    CHECK(!pipe(ends) && !epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &event));
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, pair.server, &(struct epoll_event){ .events = EPOLLIN }));
    CHECK(epoll_wait(epoll, &event, 1, 0) == 1 && event.data.u64 == 0xd6e74b0123456789);
}

static const struct test_case cases[] = {
    CASE(handlers_fit_a_small_signal_stack, ""),
    CASE(the_same_over_a_session, SESSIONS),
    CASE(a_signal_in_a_waiting_handler_spares_its_frames, ""),
    CASE(dup2_onto_the_librarys_descriptors_deafens_nothing, ""),
    CASE(buffers_may_overlap, ""),
    CASE(any_token_comes_back_from_an_epoll, ""),
    CASE(nor_does_it_deafen_sessions, SESSIONS),
};

int main(int argc, char **argv) { return (void)argc, run_cases(cases, COUNT(cases), argv); }
