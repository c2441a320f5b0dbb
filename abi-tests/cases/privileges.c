/* The background thread has no life, privilege or namespace that the program has not. */
#include "guest.h"
#include <grp.h>
#include <linux/capability.h>

#define SESSIONS "KEELGRAM_LINKS=tcp mixed root"

/* Prints how many threads differ from the caller in a line of their status. */
static void compare_threads(const char *label)
{
    char own[256] = "", path[300], line[256];
    DIR *threads = opendir("/proc/self/task");
    int differing = 0;

    for (struct dirent *entry; (entry = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/self/task/%s/status", entry->d_name);
        FILE *status = entry->d_name[0] == '.' ? NULL : fopen(path, "r");

        while (status && fgets(line, sizeof line, status))
            if (!strncmp(line, label, strlen(label)))
                differing += strcmp(*own ? own : strcpy(own, line), line) != 0;
        if (status)
            fclose(status);
    }
    closedir(threads);
    CHECK(*own);
    printf("%s%d ", label, differing);
}

/* A new process reaches the socket while the program makes no call, which takes the thread. */
static void expect_service(struct pair pair)
{
    reap(IN_CHILD(put(client_of(FIRST_PORT), 7)));
    CHECK(take(pair.server) == 7);
    pass(pair, 8);
}

static void *use_sockets(void *raw)
{
    pass(pair_on(FIRST_PORT), 1);
    usleep(20000);
    return raw ? (void *)syscall(SYS_exit, 0) : NULL;
}

static void say_goodbye(void) { printf("atexit "); }

static void the_process_ends_with_the_programs_last_thread(void)
{
    reap(IN_CHILD(atexit(say_goodbye), start(use_sockets, 0), pthread_exit(NULL)));
    reap(IN_CHILD(atexit(say_goodbye), use_sockets(NULL), pthread_exit(NULL)));
    reap(IN_CHILD(use_sockets("raw")));
}

static void keep_only(unsigned capabilities, bool is_raw)
{
    int capset(void *, const void *);
    struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, getpid() };
    struct __user_cap_data_struct sets[2] = { { capabilities, capabilities, 0 } };

    CHECK(!(is_raw ? syscall(SYS_capset, &header, sets) : capset(&header, sets)));
}

static void dropped_capabilities_are_gone_from_every_thread(void)
{
    struct pair pair = pair_on(FIRST_PORT);

    CHECK(!prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    compare_threads("CapBnd:"), compare_threads("NoNewPrivs:");
    keep_only(1 << CAP_CHOWN, false), compare_threads("CapPrm:");
    keep_only(0, true), compare_threads("CapPrm:");
    expect_service(pair);
}

/* glibc aborts if one of its broadcasts succeeds in some threads only. */
static void capabilities_kept_across_setuid_serve_a_later_setgid(void)
{
    struct pair pair = pair_on(FIRST_PORT);

    CHECK(!prctl(PR_SET_KEEPCAPS, 1) && !setuid(NOBODY));
    keep_only(1 << CAP_SETGID, false);
    CHECK(!setgid(NOBODY));
    compare_threads("Gid:");
    pass(pair, 1);
}

static void raw_changes_of_user_and_groups_reach_every_thread(void)
{
    struct pair pair = pair_on(FIRST_PORT);

    CHECK(!syscall(SYS_setgroups, 2, (gid_t[]){ 5, 6 }) && !syscall(SYS_setresgid, NOBODY, NOBODY, NOBODY));
    CHECK(!syscall(SYS_setresuid, NOBODY, NOBODY, NOBODY));
    compare_threads("Groups:"), compare_threads("Gid:"), compare_threads("Uid:"), compare_threads("CapPrm:");
    pass(pair, 1);
}

static void a_program_with_one_thread_changes_namespaces(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    int mounts = open("/proc/self/ns/mnt", O_RDONLY);

    for (int round = 0; round < 20; round++) {
        CHECK(!unshare(CLONE_NEWNS) && !unshare(CLONE_THREAD) && !syscall(SYS_unshare, CLONE_VM));
        CHECK(!(round % 2 ? setns(mounts, 0) : syscall(SYS_setns, mounts, CLONE_NEWNS)));
        pass(pair, round);
    }
    expect_service(pair);
    printf("bad=%d ", setns(mounts, CLONE_NEWNET) < 0 && errno == EINVAL);
    CHECK(!unshare(CLONE_NEWUSER | CLONE_NEWPID));
    compare_threads("CapPrm:");
    pass(pair, 1);
}

static void close_range_with_a_table_of_its_own_closes(void)
{
    struct pair pair = pair_on(FIRST_PORT);
    int ends[2];

    CHECK(!pipe2(ends, O_NONBLOCK) && !close_range(ends[1], ends[1], CLOSE_RANGE_UNSHARE));
    printf("end=%zd ", read(ends[0], &(char){ 0 }, 1));
    expect_service(pair);
}

static void become_real_time(void)
{
    cpu_set_t one;

    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one));
    CHECK(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
}

static bool would_starve(pid_t thread)
{
    struct sched_param priority;
    cpu_set_t cpus;

    CHECK(!sched_getaffinity(thread, sizeof cpus, &cpus) && !sched_getparam(thread, &priority));
    CPU_CLR(sched_getcpu(), &cpus);
    return !CPU_COUNT(&cpus) && priority.sched_priority <= 1;
}

static void count_starving(struct pair pair)
{
    DIR *threads = opendir("/proc/self/task");
    int starving = 0;

    usleep(50000);
    pass(pair, 1);
    for (struct dirent *entry; (entry = readdir(threads));)
        starving += atoi(entry->d_name) && atoi(entry->d_name) != getpid() && would_starve(atoi(entry->d_name));
    printf("starving=%d ", starving);
}

static void no_thread_starves_behind_a_pinned_real_time_one(void)
{
    struct pair pair;

    reap(IN_CHILD(become_real_time(), count_starving(pair_on(FIRST_PORT))));
    /* As under taskset, with the priority raised only later. */
    reap(IN_CHILD(become_real_time(), sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){ 0 }),
        pair = pair_on(FIRST_PORT), become_real_time(), count_starving(pair)));
}

static const struct test_case cases[] = {
    CASE(the_process_ends_with_the_programs_last_thread, ""),
    CASE(dropped_capabilities_are_gone_from_every_thread, SESSIONS),
    CASE(capabilities_kept_across_setuid_serve_a_later_setgid, "root"),
    CASE(raw_changes_of_user_and_groups_reach_every_thread, "root"),
    CASE(a_program_with_one_thread_changes_namespaces, SESSIONS),
    CASE(close_range_with_a_table_of_its_own_closes, SESSIONS),
    CASE(no_thread_starves_behind_a_pinned_real_time_one, "root"),
};

int main(int argc, char **argv) { return (void)argc, run_cases(cases, COUNT(cases), argv); }
