/* Signals, threads and start-up: the library as a guest in a program that is hard to live in. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

struct pair {
    int server, client;
};
static struct pair shared, spare;
static int epoll; /* watches shared.server */
static atomic_long handled;
static atomic_bool done;
static sigjmp_buf escape;

static struct pair make_pair(void)
{
    static atomic_int next_port = 47000;
    struct sockaddr_in address = { AF_INET, htons(next_port++), { htonl(INADDR_LOOPBACK) }, { 0 } };
    struct pair pair = { socket(AF_INET, SOCK_DGRAM, 0), socket(AF_INET, SOCK_DGRAM, 0) };

    CHECK(!bind(pair.server, (void *)&address, sizeof address));
    CHECK(!connect(pair.client, (void *)&address, sizeof address));
    return pair;
}

static void pass(struct pair pair, long number)
{
    long got = -1;

    CHECK(send(pair.client, &number, sizeof number, 0) == sizeof number);
    CHECK(recv(pair.server, &got, sizeof got, 0) == sizeof got && got == number);
}

static void on(int signal, void (*handler)(int), int flags)
{
    CHECK(!sigaction(signal, &(struct sigaction){ .sa_handler = handler, .sa_flags = flags }, NULL));
}

static void alarm_in(long first_us, long every_us)
{
    setitimer(ITIMER_REAL, &(struct itimerval){ { 0, every_us }, { 0, first_us } }, NULL);
}

static pthread_t start(void *(*run)(void *), long argument)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, run, (void *)argument));
    return thread;
}

static void reap(pid_t child)
{
    int status;

    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

enum { WAYS_TO_WAIT = 7 };

static long wait_in(long way)
{
    struct pollfd entry = { shared.server, POLLIN, 0 };
    struct epoll_event event;
    char byte;
    fd_set set;

    FD_ZERO(&set);
    FD_SET(shared.server, &set);
    switch (way) {
    case 0: return recv(shared.server, &byte, 1, 0);
    case 1: return read(shared.server, &byte, 1);
    case 2: return recvmmsg(shared.server, &(struct mmsghdr){ 0 }, 1, 0, NULL);
    case 3: return poll(&entry, 1, -1);
    case 4: return ppoll(&entry, 1, NULL, NULL);
    case 5: return select(shared.server + 1, &set, NULL, NULL, NULL);
    default: return epoll_wait(epoll, &event, 1, -1);
    }
}

static void count(int signal) { handled += signal != 0; }
static void jump(int signal) { siglongjmp(escape, signal); }

static void send_from_handler(int signal)
{
    long marker = -signal;
    int saved = errno;

    CHECK(send(shared.client, &marker, sizeof marker, 0) == sizeof marker);
    pass(spare, handled);
    if (++handled < 2000)
        alarm_in(20 + handled % 50, 0);
    errno = saved;
}

static void a_handler_sends_on_the_interrupted_socket(void)
{
    long markers = 0, got;

    spare = make_pair();
    on(SIGALRM, send_from_handler, SA_RESTART);
    alarm_in(1, 0);
    for (long number = 0; markers < 2000; number++) {
        CHECK(send(shared.client, &number, sizeof number, 0) == sizeof number);
        while (recv(shared.server, &got, sizeof got, 0) == sizeof got && got < 0)
            markers++;
        CHECK(got == number);
    }
    printf("markers=%ld\n", markers);
}

static void a_handler_jumps_out_of_every_wait(void)
{
    on(SIGALRM, jump, 0);
    for (volatile int round = 0; round < 100 * WAYS_TO_WAIT; round++) {
        pass(shared, round);
        if (!sigsetjmp(escape, 1)) {
            alarm_in(1 + round % 200, 0);
            errx(1, "the wait returned %ld", wait_in(round % WAYS_TO_WAIT));
        }
    }
}

static void a_handler_jumps_out_of_sends_and_receives(void)
{
    static volatile long next, last = -1;
    long got;

    on(SIGALRM, jump, 0);
    for (volatile int round = 0; round < 3000; round++) {
        if (!sigsetjmp(escape, 1)) {
            alarm_in(1 + round % 97, 0);
            for (;;) {
                CHECK(send(shared.client, &(long){ next++ }, sizeof got, 0) == sizeof got);
                while (recv(shared.server, &got, sizeof got, MSG_DONTWAIT) > 0) {
                    CHECK(got > last);
                    last = got;
                }
            }
        }
        while (recv(shared.server, &got, sizeof got, MSG_DONTWAIT) > 0) { }
        pass(shared, round);
    }
}

static void *echo_until_done(void *unused)
{
    struct sockaddr_in peer;
    socklen_t length = sizeof peer;
    char byte;

    while (recvfrom(shared.server, &byte, 1, 0, (void *)&peer, &length) == 1)
        sendto(shared.server, &byte, 1, 0, (void *)&peer, length);
    return unused;
}

/* Quick replies teach the library to spin, so that the signal finds it spinning. */
static void a_signal_interrupts_a_spinning_receive(void)
{
    pid_t peer = fork();
    long missed = 0;
    char byte = 0;

    if (!peer)
        _exit(echo_until_done(NULL) != NULL);
    on(SIGALRM, count, 0);
    for (int round = 0; round < 100; round++) {
        for (int i = 0; i < 50; i++)
            CHECK(send(shared.client, &byte, 1, 0) == 1 && recv(shared.client, &byte, 1, 0) == 1);
        handled = 0;
        alarm_in(10 + round % 30, 20000); /* the first may land before the call */
        CHECK(recv(shared.client, &byte, 1, 0) < 0 && errno == EINTR);
        alarm_in(0, 0);
        missed += handled > 2;
    }
    send(shared.client, "", 0, 0);
    reap(peer);
    printf("rarely_missed=%d\n", missed < 10);
}

static void with_information(int signal, siginfo_t *information, void *context)
{
    handled += information->si_signo == signal && information->si_value.sival_int == 7 && context;
}

static void handlers_look_untouched(void)
{
    struct sigaction wanted = { .sa_sigaction = with_information, .sa_flags = SA_SIGINFO | SA_RESETHAND }, seen;

    sigaddset(&wanted.sa_mask, SIGHUP);
    sigaction(SIGUSR1, &wanted, NULL);
    pass(shared, 0);
    sigaction(SIGUSR1, NULL, &seen);
    printf("same=%d flags=%x mask=%d ", seen.sa_sigaction == with_information, seen.sa_flags,
        sigismember(&seen.sa_mask, SIGHUP));
    sigqueue(getpid(), SIGUSR1, (union sigval){ .sival_int = 7 });
    printf("handled=%ld reset=%d ", handled, signal(SIGUSR1, count) == SIG_DFL);
    printf("previous=%d ", signal(SIGUSR1, SIG_IGN) == count);
    printf("kill=%d\n", sigaction(SIGKILL, &wanted, NULL));
}

static void no_hidden_thread_takes_a_signal(void)
{
    sigset_t set;

    pass(shared, 0);
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigprocmask(SIG_BLOCK, &set, NULL);
    kill(getpid(), SIGTERM);
    usleep(50000);
    printf("signal=%d\n", sigwaitinfo(&set, NULL));
}

static void note_cleanup(void *unused) { handled += !unused; }

static void *wait_for_ever(void *way)
{
    pthread_cleanup_push(note_cleanup, NULL);
    wait_in((long)way);
    pthread_cleanup_pop(0);
    return NULL;
}

static void every_wait_can_be_cancelled(void)
{
    for (int round = 0; round < 20 * WAYS_TO_WAIT; round++) {
        pthread_t waiter = start(wait_for_ever, round % WAYS_TO_WAIT);
        void *result;

        usleep(round * 20);
        pthread_cancel(waiter);
        CHECK(!pthread_join(waiter, &result) && result == PTHREAD_CANCELED);
        pass(shared, round);
    }
    close(shared.server);
    send(shared.client, "", 0, 0);
    printf("cleanups=%ld closed=%d\n", handled, recv(shared.client, NULL, 0, 0) < 0 && errno == ECONNREFUSED);
}

static void a_socket_routed_during_a_cancelled_wait_receives(void)
{
    struct pair pair = shared;
    struct sockaddr_in listed, unlisted;
    socklen_t length = sizeof listed;

    getsockname(pair.server, (void *)&listed, &length);
    /* The last way waits on another socket. */
    for (int way = 0; way < WAYS_TO_WAIT - 1; way++) {
        int fd = shared.server = socket(AF_INET, SOCK_DGRAM, 0);

        unlisted = (struct sockaddr_in){ AF_INET, htons(5000 + way), listed.sin_addr, { 0 } };
        CHECK(!bind(fd, (void *)&unlisted, length));
        pthread_t waiter = start(wait_for_ever, way);

        usleep(20000);
        for (int turn = 0; turn < 2; turn++) {
            CHECK(sendto(fd, "", 0, 0, (void *)&listed, length) == 0 && recv(pair.server, NULL, 0, 0) == 0);
            CHECK(turn || (!pthread_cancel(waiter) && !pthread_join(waiter, NULL) && !usleep(20000)));
        }
        CHECK(sendto(pair.server, "", 0, 0, (void *)&unlisted, length) == 0 && recv(fd, NULL, 0, 0) == 0);
    }
}

static void *pass_until_done(void *churning)
{
    struct pair pair = make_pair();

    for (long number = 0; !done; number++) {
        pass(pair, number);
        if (churning) {
            struct sockaddr_in address;
            socklen_t length = sizeof address;

            getsockname(pair.server, (void *)&address, &length);
            close(pair.client);
            CHECK(!connect(pair.client = socket(AF_INET, SOCK_DGRAM, 0), (void *)&address, length));
        }
    }
    return NULL;
}

static void a_busy_thread_can_be_cancelled(void)
{
    for (int round = 0; round < 30; round++) {
        pthread_t busy = start(pass_until_done, 0);

        usleep(round * 100);
        pthread_cancel(busy);
        CHECK(!pthread_join(busy, NULL));
        pass(shared, round);
    }
}

static void fork_while_other_threads_send(void)
{
    pthread_t busy[] = { start(pass_until_done, 0), start(pass_until_done, 1) };

    for (int round = 0; round < 100; round++) {
        pid_t child = round % 4 == 3 ? _Fork() : fork();

        if (!child) {
            pass(shared, round);
            _exit(0);
        }
        reap(child);
    }
    done = true;
    for (int i = 0; i < COUNT(busy); i++)
        pthread_join(busy[i], NULL);
}

static void fork_from_handler(int signal)
{
    int saved = errno;
    pid_t child = _Fork();

    if (!child) {
        pass(spare, signal);
        _exit(0);
    }
    reap(child);
    if (++handled < 100)
        alarm_in(50, 0);
    errno = saved;
}

static void a_handler_forks(void)
{
    spare = make_pair();
    on(SIGALRM, fork_from_handler, SA_RESTART);
    alarm_in(50, 0);
    while (handled < 100)
        pass(shared, handled);
}

static void a_vfork_child_closes_everything(void)
{
    pid_t child;

    on(SIGUSR1, count, 0);
    CHECK(send(shared.client, "a", 1, 0) == 1);
    if (!(child = vfork())) {
        dup2(shared.client, shared.server);
        close(shared.client);
        signal(SIGUSR1, SIG_DFL);
        closefrom(3);
        _exit(0);
    }
    reap(child);
    CHECK(wait_in(0) == 1 && !raise(SIGUSR1) && handled == 1);
    pass(shared, 0);
}

static void exit_while_threads_wait_and_send(void)
{
    for (int round = 0; round < 20; round++) {
        pid_t child = fork();

        if (!child) {
            for (int way = 0; way < WAYS_TO_WAIT; way++)
                start(wait_for_ever, way);
            start(pass_until_done, round % 2);
            usleep(round * 300);
            exit(0);
        }
        reap(child);
        pass(shared, round);
    }
}

static void pass_at_thread_exit(void *number) { pass(shared, (long)number); }

static void *exit_with_a_destructor(void *number)
{
    pthread_key_t key;

    pass(make_pair(), 0);
    pthread_key_create(&key, pass_at_thread_exit);
    pthread_setspecific(key, number);
    send(shared.client, "a", 1, 0);
    for (int way = 3; way < WAYS_TO_WAIT; way++)
        CHECK(wait_in(way) == 1);
    CHECK(wait_in(0) == 1);
    return NULL;
}

static void a_thread_with_a_small_stack_and_a_destructor(void)
{
    pthread_attr_t attributes;
    pthread_t thread;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 2 * PTHREAD_STACK_MIN);
    CHECK(!pthread_create(&thread, &attributes, exit_with_a_destructor, (void *)1));
    CHECK(!pthread_join(thread, NULL));
}

static void pass_at_exit(void) { pass(shared, 0); }

static void calls_before_constructors_and_after_main(void)
{
    CHECK(spare.server);
    pass(spare, 1);
    atexit(pass_at_exit);
}

static pthread_mutex_t logger = PTHREAD_MUTEX_INITIALIZER;

static void lock_logger(void) { pthread_mutex_lock(&logger); }
static void unlock_logger(void) { pthread_mutex_unlock(&logger); }

static void *log_for_ever(void *unused)
{
    for (long number = 0; !done; number++) {
        lock_logger();
        pass(shared, number);
        unlock_logger();
        if (number % 8 == 0)
            usleep(1);
    }
    return unused;
}

static void an_earlier_fork_handler_waits_for_a_sender(void)
{
    pthread_t thread = start(log_for_ever, 0);

    for (int i = 0; i < 100; i++) {
        pid_t child = fork();
        if (!child)
            _exit(0);
        reap(child);
    }
    done = true;
    pthread_join(thread, NULL);
}

static void before_constructors(int argc, char **argv)
{
    if (argc > 1 && strstr(argv[1], "earlier_fork_handler"))
        pthread_atfork(lock_logger, unlock_logger, unlock_logger);
    if (argc > 1 && strstr(argv[1], "before_constructors")) {
        on(SIGUSR1, count, 0);
        pass(spare = make_pair(), 0);
    }
}
__attribute__((section(".preinit_array"), used)) static void (*early)(int, char **) = before_constructors;

#define CASE(name, words) { #name, words, name }
static const struct {
    const char *name, *words;
    void (*run)(void);
} cases[] = {
    CASE(a_handler_sends_on_the_interrupted_socket, ""),
    CASE(a_handler_jumps_out_of_every_wait, ""),
    CASE(a_handler_jumps_out_of_sends_and_receives, ""),
    CASE(a_handler_forks, ""),
    CASE(a_signal_interrupts_a_spinning_receive, ""),
    CASE(handlers_look_untouched, ""),
    CASE(no_hidden_thread_takes_a_signal, ""),
    CASE(every_wait_can_be_cancelled, ""),
    CASE(a_socket_routed_during_a_cancelled_wait_receives, ""),
    CASE(a_busy_thread_can_be_cancelled, ""),
    CASE(fork_while_other_threads_send, ""),
    CASE(an_earlier_fork_handler_waits_for_a_sender, ""),
    CASE(a_vfork_child_closes_everything, ""),
    CASE(exit_while_threads_wait_and_send, ""),
    CASE(a_thread_with_a_small_stack_and_a_destructor, ""),
    CASE(calls_before_constructors_and_after_main, "mixed"),
};

int main(int argc, char **argv)
{
    for (int i = 0; i < COUNT(cases); i++) {
        if (argc == 1) {
            printf("%s %s\n", cases[i].name, cases[i].words);
        } else if (!strcmp(argv[1], cases[i].name)) {
            shared = make_pair();
            epoll = epoll_create1(0);
            epoll_ctl(epoll, EPOLL_CTL_ADD, shared.server, &(struct epoll_event){ .events = EPOLLIN });
            cases[i].run();
            puts("ok");
        }
    }
}
