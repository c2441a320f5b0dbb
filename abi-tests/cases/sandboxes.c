/* Programs that install seccomp filters. Cases without `mixed` must stay routed. */
#include "guest.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#define SESSIONS "KEELGRAM_LINKS=tcp mixed"
#define KILL SECCOMP_RET_KILL_PROCESS
#define FAIL (SECCOMP_RET_ERRNO | EPERM)
#define LIST(...) (const int[]){ __VA_ARGS__, -1 }

enum way { BY_PRCTL, BY_SECCOMP, ALL_THREADS, WAYS };

static const unsigned actions[] = { KILL, SECCOMP_RET_KILL_THREAD, SECCOMP_RET_TRAP, FAIL };

static void install(enum way way, const int *listed, unsigned if_listed, unsigned otherwise)
{
    struct sock_filter steps[400] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0) };
    struct sock_fprog program = { 1, steps };

    for (; *listed >= 0; listed++) {
        steps[program.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, *listed, 0, 1);
        steps[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET, if_listed);
    }
    steps[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET, otherwise);
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(way == BY_PRCTL ? !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)
                          : !syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, way == ALL_THREADS, &program));
}

#define ALLOW_ONLY(way, otherwise, ...) \
    install(way, LIST(SYS_write, SYS_exit_group, __VA_ARGS__), SECCOMP_RET_ALLOW, otherwise)
#define REFUSE(way, action, ...) install(way, LIST(__VA_ARGS__), action, SECCOMP_RET_ALLOW)

static void echo(int fd, int count)
{
    while (count--) {
        struct sockaddr_in peer;
        socklen_t length = sizeof peer;
        long number;

        CHECK(recvfrom(fd, &number, sizeof number, 0, (void *)&peer, &length) == sizeof number);
        CHECK(sendto(fd, &number, sizeof number, 0, (void *)&peer, length) == sizeof number);
    }
}

static void ask(int fd, int count)
{
    for (long number = 0; number < count; number++) {
        put(fd, number);
        CHECK(take(fd) == number);
    }
}

static int gate[2];
static void open_gate(void) { CHECK(write(gate[1], "", 1) == 1); }
static void await_gate(void) { CHECK(read(gate[0], &(char){ 0 }, 1) == 1); }

static void serve_across_a_filter(enum way way, unsigned action)
{
    int fd = bound_to(loopback(FIRST_PORT));

    open_gate();
    echo(fd, 10);
    ALLOW_ONLY(way, action, SYS_recvfrom, SYS_sendto, SYS_close);
    echo(fd, 10);
    CHECK(!close(fd));
}

static void a_server_confines_itself_in_mid_conversation(void)
{
    for (int round = 0; round < WAYS * COUNT(actions); round++) {
        pid_t server = IN_CHILD(serve_across_a_filter(round % WAYS, actions[round / WAYS]));

        await_gate();
        int fd = client_of(FIRST_PORT);

        ask(fd, 20);
        close(fd);
        reap(server);
    }
}

static void the_same_over_a_session(void) { a_server_confines_itself_in_mid_conversation(); }

static void a_filter_comes_before_the_first_socket(void)
{
    ALLOW_ONLY(BY_PRCTL, KILL, SYS_socket, SYS_bind, SYS_connect, SYS_recvfrom, SYS_sendto);
    pass(pair_on(FIRST_PORT), 1);
}

static void ignore(int signal) { (void)signal; }

static void queued_datagrams_are_seen_by_every_wait(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    struct epoll_event event = { EPOLLIN, { .u64 = 77 } };
    int early = epoll_create1(0), length;
    fd_set set;

    signal(SIGALRM, ignore);
    CHECK(!epoll_ctl(early, EPOLL_CTL_ADD, pair.server, &event));
    reap(IN_CHILD(put(client_of(FIRST_PORT), 0)));
    CHECK(poll(&(struct pollfd){ pair.server, POLLIN, 0 }, 1, -1) == 1);
    for (long number = 1; number < 5; number++)
        put(pair.client, number);
    ALLOW_ONLY(BY_SECCOMP, KILL, SYS_recvfrom, SYS_sendto, SYS_poll, SYS_pselect6, SYS_epoll_wait,
        SYS_epoll_create1, SYS_epoll_ctl, SYS_dup, SYS_close, SYS_ioctl);
    int late = epoll_create1(0), copy = dup(pair.server);

    CHECK(!epoll_ctl(late, EPOLL_CTL_ADD, copy, &event));
    put(pair.client, 5);
    for (long number = 0; number <= 6; number++) {
        FD_ZERO(&set);
        FD_SET(copy, &set);
        printf("%d", poll(&(struct pollfd){ copy, POLLIN, 0 }, 1, 0));
        printf("%d", select(copy + 1, &set, NULL, NULL, &(struct timeval){ 0 }));
        printf("%d", epoll_wait(early, (struct epoll_event[2]){ 0 }, 2, 0));
        printf("%d:", epoll_wait(late, &event, 1, 0));
        CHECK(!ioctl(copy, FIONREAD, &length) && event.data.u64 == 77);
        printf("%d:%ld ", length, length ? take(number % 2 ? copy : pair.server) : -1);
    }
    CHECK(!close(copy) && !close(pair.server));
}

static void datagrams_at_the_door_are_not_stranded(void)
{
    pid_t server = IN_CHILD({
        int fd = bound_to(loopback(FIRST_PORT));

        raise(SIGSTOP);
        ALLOW_ONLY(BY_PRCTL, KILL, SYS_recvfrom);
        for (long number = 0; number < 50; number++)
            CHECK(take(fd) == number);
    });

    CHECK(waitpid(server, NULL, WUNTRACED) == server);
    int fd = client_of(FIRST_PORT);

    for (long number = 0; number < 50; number++)
        put(fd, number);
    kill(server, SIGCONT);
    reap(server);
}

static void strict_mode_leaves_read_and_write(void)
{
    reap(IN_CHILD({
        struct pair pair = pair_on(FIRST_PORT);
        char byte;

        CHECK(write(pair.client, "a", 1) == 1 && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
        CHECK(write(pair.client, "b", 1) == 1);
        while (read(pair.server, &byte, 1) == 1 && write(1, &byte, 1) == 1 && byte != 'b') { }
        syscall(SYS_exit, 0);
    }));
}

static struct pair pairs[3];

static void *wait_and_take(void *way)
{
    int fd = pairs[(long)way].server, epoll = epoll_create1(0);
    struct epoll_event event = { EPOLLIN, { .u64 = 77 } };

    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    open_gate();
    CHECK((long)way != 1 || poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1) == 1);
    CHECK((long)way != 2 || (epoll_wait(epoll, &event, 1, -1) == 1 && event.data.u64 == 77));
    CHECK(take(fd) == 9);
    open_gate();
    return pause(), NULL;
}

static void threads_that_already_wait_get_the_filter_too(void)
{
    for (int way = 0; way < COUNT(pairs); way++) {
        pass(pairs[way] = pair_on(FIRST_PORT + way), 0);
        start(wait_and_take, way);
        await_gate();
    }
    usleep(50000);
    ALLOW_ONLY(ALL_THREADS, KILL, SYS_recvfrom, SYS_sendto, SYS_poll, SYS_epoll_wait, SYS_read, SYS_pause, SYS_futex);
    for (int way = 0; way < COUNT(pairs); way++) {
        put(pairs[way].client, 9);
        await_gate();
    }
}

static int unfiltered_threads(void)
{
    DIR *threads = opendir("/proc/self/task");
    char path[300], line[256];
    int count = 0;

    for (struct dirent *entry; (entry = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/self/task/%s/status", entry->d_name);
        for (FILE *status = fopen(path, "r"); atoi(entry->d_name) && fgets(line, sizeof line, status);)
            count += !strcmp(line, "Seccomp:\t0\n");
    }
    return count;
}

static void a_lenient_filter_keeps_the_routes_and_covers_every_thread(void)
{
    struct pair pair = pair_on(FIRST_PORT);

    for (int way = 0; way < WAYS; way++) {
        REFUSE(way, KILL, SYS_mount, SYS_ptrace, SYS_sched_getparam, SYS_sched_setaffinity);
        REFUSE(way, FAIL, SYS_munlock, SYS_epoll_pwait2);
        printf("unfiltered=%d ", unfiltered_threads());
        usleep(30000);
        reap(IN_CHILD(put(client_of(FIRST_PORT), way)));
        CHECK(take(pair.server) == way);
    }
}

static void a_process_dies_with_the_only_thread_that_a_filter_kills(void)
{
    for (int way = 0, status; way < WAYS; way++) {
        pid_t child = IN_CHILD({
            CHECK(!prctl(PR_SET_DUMPABLE, 0));
            pass(pair_on(FIRST_PORT), 1);
            signal(SIGSYS, ignore);
            REFUSE(way, SECCOMP_RET_KILL_THREAD, SYS_getpgid);
            getpgid(0);
        });

        CHECK(waitpid(child, &status, 0) == child);
        printf("signal=%d ", WTERMSIG(status));
    }
}

/* Filters often list the operations that a call may be asked for. */
static void a_filter_kills_on_one_argument(void)
{
    enum { POPULATE_WRITE = 23 };
    const int advice[] = { MADV_DONTDUMP, MADV_DONTFORK, POPULATE_WRITE };

    for (int i = 0; i < COUNT(advice); i++) {
        struct sock_filter steps[] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_madvise, 0, 3),
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 32), BPF_JUMP(BPF_JMP | BPF_JEQ, advice[i], 0, 1),
            BPF_STMT(BPF_RET, KILL), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW) };
        struct sock_fprog program = { COUNT(steps), steps };

        reap(IN_CHILD({
            CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
            pass(pair_on(FIRST_PORT), 1);
        }));
    }
}

static void serve_other_hosts(int port)
{
    struct sockaddr_in address = loopback(port);

    address.sin_addr.s_addr = INADDR_ANY;
    pass((struct pair){ bound_to(address), client_of(port) }, 1);
    usleep(100000);
}

static void a_filter_forbids_changes_to_the_shared_directory(void)
{
    const int calls[] = { SYS_fchmodat, SYS_renameat, SYS_unlinkat };

    CHECK(!mkdir("shared", 0700));
    for (int i = 0; i < COUNT(calls); i++) {
        reap(IN_CHILD(REFUSE(BY_PRCTL, KILL, calls[i]), serve_other_hosts(FIRST_PORT)));
        reap(IN_CHILD(serve_other_hosts(FIRST_PORT), REFUSE(BY_PRCTL, KILL, calls[i]), serve_other_hosts(FIRST_PORT + 1)));
    }
}

static void a_filter_that_is_refused_changes_nothing(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    struct sock_filter step = BPF_STMT(BPF_RET, KILL);

    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL) < 0 && errno == EFAULT);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL) < 0 && errno == EINVAL);
    CHECK(!setuid(NOBODY));
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &step }) < 0 && errno == EACCES);
    pass(pair, 1);
}

/* What the next program does. */
static void converse(void)
{
    struct pair pair = pair_on(FIRST_PORT);

    for (long number = 0; number < 5; number++)
        pass(pair, number);
}

static void execute_converse(void) { CHECK(!execl("/proc/self/exe", "sandboxes", "converse", NULL)); }

static void a_strict_filter_is_inherited_from_a_program_with_the_library(void)
{
    REFUSE(BY_PRCTL, KILL, SYS_clone, SYS_clone3, SYS_getpid, SYS_getsockopt);
    execute_converse();
}

/* As systemd does, which has not loaded the library. */
static void refuse_unseen(int call, unsigned action)
{
    struct sock_filter steps[] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1),
        BPF_STMT(BPF_RET, action), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW) };
    struct sock_fprog program = { COUNT(steps), steps };
    long result = SYS_seccomp;

    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    __asm__ volatile("syscall" : "+a"(result) : "D"(SECCOMP_SET_MODE_FILTER), "S"(0), "d"(&program) : "rcx", "r11", "memory");
    CHECK(!result);
    /* This program's library knows nothing of the filter, so it is left out of the way. */
    extern char **environ;

    result = SYS_execve;
    __asm__ volatile("syscall" : "+a"(result) : "D"("/proc/self/exe"), "S"((char *[]){ "sandboxes", "converse", NULL }), "d"(environ) : "rcx", "r11", "memory");
    CHECK(!result);
}

static void a_strict_filter_is_inherited_from_any_program(void)
{
    const int calls[] = { SYS_memfd_create, SYS_munlock, SYS_eventfd2, SYS_getpid, SYS_ppoll, SYS_prctl };

    for (int i = 0; i < COUNT(calls) * COUNT(actions); i++)
        reap(IN_CHILD(refuse_unseen(calls[i / COUNT(actions)], actions[i % COUNT(actions)])));
}

static void a_lenient_filter_is_inherited_from_any_program(void)
{
    reap(IN_CHILD(refuse_unseen(SYS_mount, KILL)));
    reap(IN_CHILD(refuse_unseen(SYS_sched_getparam, KILL)));
    for (int i = 0; i < COUNT(actions); i++)
        reap(IN_CHILD(refuse_unseen(SYS_wait4, actions[i])));
    reap(IN_CHILD(refuse_unseen(SYS_clone3, SECCOMP_RET_ERRNO | ENOSYS)));
}

static const struct test_case cases[] = {
    CASE(a_server_confines_itself_in_mid_conversation, "mixed"),
    CASE(the_same_over_a_session, SESSIONS),
    CASE(a_filter_comes_before_the_first_socket, "mixed"),
    CASE(queued_datagrams_are_seen_by_every_wait, "mixed"),
    CASE(datagrams_at_the_door_are_not_stranded, ""),
    CASE(strict_mode_leaves_read_and_write, "mixed"),
    CASE(threads_that_already_wait_get_the_filter_too, "mixed"),
    CASE(a_lenient_filter_keeps_the_routes_and_covers_every_thread, ""),
    CASE(a_process_dies_with_the_only_thread_that_a_filter_kills, ""),
    CASE(a_filter_kills_on_one_argument, "mixed"),
    CASE(a_filter_forbids_changes_to_the_shared_directory, "KEELGRAM_SHARED_DIR=shared mixed"),
    CASE(a_filter_that_is_refused_changes_nothing, "root"),
    CASE(a_strict_filter_is_inherited_from_a_program_with_the_library, "mixed"),
    CASE(a_strict_filter_is_inherited_from_any_program, "mixed"),
    CASE(a_lenient_filter_is_inherited_from_any_program, ""),
};

/* `under NUMBER... -- PROGRAM...` runs a program that may make only those calls. */
static void run_under(char **words)
{
    int allowed[190], count = 0;

    while (strcmp(*++words, "--"))
        allowed[count++] = atoi(*words);
    allowed[count] = -1;
    install(BY_PRCTL, allowed, SECCOMP_RET_ALLOW, KILL);
    CHECK(!execvp(words[1], words + 1));
}

int main(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "converse"))
        return converse(), write(1, "conversed ", 10) != 10;
    if (argc > 1 && !strcmp(argv[1], "under"))
        run_under(argv + 1);
    CHECK(!pipe(gate));
    return run_cases(cases, COUNT(cases), argv);
}
