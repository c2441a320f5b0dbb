/* Making and ending processes, in a program whose allocator locks itself for a fork. */
#include "guest.h"

#define SESSIONS "KEELGRAM_LINKS=tcp mixed"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), __libc_free(void *);

static pthread_mutex_t heap = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_heap_slow, done;
static atomic_long forks;

static void lock_heap(void) { pthread_mutex_lock(&heap), forks++; }
static void unlock_heap(void) { pthread_mutex_unlock(&heap); }

/* Every allocation of another thread meets a fork that has taken the lock first. */
static void visit_heap(void)
{
    if (!is_heap_slow || gettid() == getpid())
        return;
    for (long seen = forks; forks == seen && !done;)
        usleep(50);
    pthread_mutex_lock(&heap);
    unlock_heap();
}

void *malloc(size_t bytes) { return visit_heap(), __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return visit_heap(), __libc_calloc(count, bytes); }
void free(void *memory) { visit_heap(), __libc_free(memory); }

static void *work_until_done(void *work)
{
    ((void (*)(void))work)();
    done = true;
    return NULL;
}

static void fork_during(void (*work)(void))
{
    pthread_atfork(lock_heap, unlock_heap, unlock_heap);
    pthread_t thread = start(work_until_done, (long)work);

    is_heap_slow = true;
    while (!done)
        if (fork())
            wait(NULL);
        else
            _exit(0);
    pthread_join(thread, NULL);
}

static void bind_a_shared_socket(void)
{
    struct sockaddr_in any = { AF_INET, htons(FIRST_PORT), { 0 }, { 0 } };
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    usleep(20000);
    CHECK(!bind(fd, (void *)&any, sizeof any));
    pass((struct pair){ fd, client_of(FIRST_PORT) }, 1);
}

static void fork_during_the_first_bind(void) { fork_during(bind_a_shared_socket); }

static int epoll;

static void wait_on_the_epoll(void)
{
    usleep(20000);
    CHECK(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, -1) == 1);
}

static void fork_during_the_first_wait_of_a_worker(void)
{
    int server = bound_to((struct sockaddr_in){ AF_INET, htons(FIRST_PORT), { 0 }, { 0 } });

    epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, server, &(struct epoll_event){ .events = EPOLLIN });
    put(client_of(FIRST_PORT), 1);
    reap(IN_CHILD(fork_during(wait_on_the_epoll)));
}

static void close_streams(void)
{
    for (int i = 0; i < 20; i++)
        CHECK(!fclose(fdopen(client_of(FIRST_PORT), "r")));
}

static void fork_during_fclose(void) { fork_during(close_streams); }

static void *send_to_first_port(void *fd)
{
    struct sockaddr_in address = loopback(FIRST_PORT);

    CHECK(sendto((long)fd, "", 0, 0, (void *)&address, sizeof address) == 0);
    done = true;
    return NULL;
}

/* The thread must claim the socket from a holder that is stopped until the fork has returned. */
static void fork_while_a_thread_waits_for_a_stopped_holder(void)
{
    int server = bound_to(loopback(FIRST_PORT));
    long fd = socket(AF_INET, SOCK_DGRAM, 0);
    pid_t holder = IN_CHILD(send_to_first_port((void *)fd), raise(SIGSTOP), pause());

    CHECK(waitpid(holder, NULL, WUNTRACED) == holder);
    pthread_t thread = start(send_to_first_port, fd);

    usleep(50000);
    reap(IN_CHILD(_exit(0)));
    kill(holder, SIGCONT);
    pthread_join(thread, NULL);
    CHECK(recv(server, NULL, 0, 0) == 0 && recv(server, NULL, 0, 0) == 0);
    kill(holder, SIGKILL);
}

static struct pair inherited;

static int send_ten(void *unused)
{
    for (long number = 0; number < 10; number++)
        put(inherited.client, number);
    return unused != NULL;
}

static void take_ten(void)
{
    for (long number = 0; number < 10; number++)
        CHECK(take(inherited.server) == number);
}

static void every_way_to_fork_makes_a_child_with_sessions_of_its_own(void)
{
    static char stack[1 << 20];

    inherited = pair_on(FIRST_PORT);
    for (int way = 0; way < 4; way++) {
        unsigned long arguments[8] = { [4] = SIGCHLD };

        pass(inherited, way);
        pid_t child = way == 0 ? clone(send_ten, stack + sizeof stack, SIGCHLD, NULL)
            : way == 1         ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)
            : way == 2         ? syscall(SYS_clone3, arguments, sizeof arguments)
                               : syscall(SYS_fork);

        if (child < 0 && errno == ENOSYS)
            continue; /* as containers answer clone3 */
        if (!child)
            _exit(send_ten(NULL));
        take_ten();
        reap(child);
    }
    pass(inherited, 4);
}

static void send_ten_at_exit(void) { send_ten(NULL); }

static void quick_exit_delivers_what_its_handlers_send(void)
{
    inherited = pair_on(FIRST_PORT);
    reap(IN_CHILD(at_quick_exit(send_ten_at_exit), send_ten(NULL), quick_exit(0)));
    take_ten();
    take_ten();
}

enum { MANY = 400, FIRST_KEPT = 100 };

static void many_sockets_keep_their_datagrams_across_exec(void)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    for (int i = 0; i < MANY; i++) {
        if (getenv("IS_SECOND_PROGRAM")) {
            CHECK(recv(FIRST_KEPT + i, &(long){ 0 }, sizeof(long), MSG_DONTWAIT) == sizeof(long));
            continue;
        }
        struct pair pair = pair_on(FIRST_PORT + i);

        put(pair.client, i);
        CHECK(dup2(pair.server, FIRST_KEPT + i) >= 0 && !close(pair.server) && !close(pair.client));
    }
    if (!getenv("IS_SECOND_PROGRAM")) {
        setenv("IS_SECOND_PROGRAM", "1", 1);
        CHECK(execl("/no/such/program", "", NULL) < 0 && fcntl(512, F_GETFD) < 0);
        CHECK(!execl("/proc/self/exe", "processes", __func__, NULL));
    }
}

static const struct test_case cases[] = {
    CASE(fork_during_the_first_bind, ""),
    CASE(fork_during_the_first_wait_of_a_worker, ""),
    CASE(fork_during_fclose, ""),
    CASE(fork_while_a_thread_waits_for_a_stopped_holder, ""),
    CASE(every_way_to_fork_makes_a_child_with_sessions_of_its_own, SESSIONS),
    CASE(quick_exit_delivers_what_its_handlers_send, SESSIONS),
    CASE(many_sockets_keep_their_datagrams_across_exec, ""),
};

int main(int argc, char **argv) { return (void)argc, run_cases(cases, COUNT(cases), argv); }
