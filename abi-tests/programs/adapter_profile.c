/* Makes Soft-RoCE keep to the limits of one family of adapters, named by ADAPTER_PROFILE.
 *
 * It is built as librdmacm.so.1 and depends on the real one, so every call ends in the real
 * libraries and the data crosses a real queue pair. Soft-RoCE forgives what hardware does not, such
 * as a queue filled past its size, so a caller that does any of that is aborted.
 *
 * With ADAPTER_FORK_UNSAFE set, the kernel seems not to copy pinned pages at a fork.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#undef ibv_query_port
#undef ibv_reg_mr

static const struct profile {
    const char *name;
    unsigned max_inline;     /* Asking for more fails. */
    bool grants_no_inline;   /* Asking succeeds, and gets none. */
    unsigned least_timeout;  /* Of 4.096 us x 2^n for each try. */
    bool pins_queues;        /* They count against RLIMIT_MEMLOCK. */
    bool disowns;            /* Queues cannot be destroyed once the device is going. */
    bool lacks_resize, lacks_srq, drops_flushed_receives, is_infiniband;
} profiles[] = {
    { "connectx", .max_inline = 316, .least_timeout = 17, .pins_queues = true, .disowns = true },
    { "broadcom", .max_inline = 96, .lacks_resize = true, .drops_flushed_receives = true },
    { "e810", .max_inline = 101, .lacks_srq = true },
    { "omnipath", .max_inline = 512, .grants_no_inline = true, .is_infiniband = true },
}, *profile;

enum { MAX_DEPTH = 256 };

struct queue {
    struct ibv_pd *domain;
    struct ibv_mr *pinned;
    int reserved;
};

struct pair {
    struct pair *next;
    struct ibv_qp *qp;
    struct ibv_qp_cap granted;
    struct ibv_mr *pinned;
    unsigned long sent, retired, receives;
    /* The value of `sent` after each signalled request. */
    unsigned long signals[MAX_DEPTH], first_signal, last_signal;
};

static struct pair *pairs;
static struct ibv_context_ops real;
static bool is_device_going;

static void require(bool condition, const char *rule)
{
    if (!condition) {
        fprintf(stderr, "adapter profile: broke the rule that %s\n", rule);
        abort();
    }
}

__attribute__((constructor)) static void choose(void)
{
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(profiles[i].name, getenv("ADAPTER_PROFILE") ?: ""))
            profile = &profiles[i];
    require(profile, "ADAPTER_PROFILE names a profile");
}

static size_t power_of_two(size_t least)
{
    size_t size = 1;

    while (size < least)
        size *= 2;
    return size;
}

static size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

static struct ibv_mr *pin(struct ibv_pd *domain, size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *region = ibv_reg_mr(domain, pages, size, IBV_ACCESS_LOCAL_WRITE);

    if (!region)
        munmap(pages, size);
    return region;
}

static void unpin(struct ibv_mr *region)
{
    if (region) {
        struct ibv_mr was = *region;

        ibv_dereg_mr(region);
        munmap(was.addr, was.length);
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **failed)
{
    struct pair *pair = qp->qp_context;

    for (struct ibv_send_wr *each = first; each; each = each->next) {
        require(++pair->sent - pair->retired <= pair->granted.max_send_wr, "a send queue has a size");
        if (each->send_flags & IBV_SEND_SIGNALED)
            pair->signals[pair->last_signal++ % MAX_DEPTH] = pair->sent;
        if (each->send_flags & IBV_SEND_INLINE)
            require(each->sg_list->length <= pair->granted.max_inline_data, "inline data must be granted");
    }
    return real.post_send(qp, first, failed);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **failed)
{
    struct pair *pair = qp->qp_context;

    for (struct ibv_recv_wr *each = first; each; each = each->next)
        require(++pair->receives <= pair->granted.max_recv_wr, "a receive queue has a size");
    return real.post_recv(qp, first, failed);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *done)
{
    int count = real.poll_cq(cq, room, done), kept = 0;

    for (int i = 0; i < count; i++) {
        struct pair *pair = pairs;

        while (pair && (pair->qp->context != cq->context || pair->qp->qp_num != done[i].qp_num))
            pair = pair->next;
        if (pair && cq == pair->qp->recv_cq) {
            if (done[i].status == IBV_WC_WR_FLUSH_ERR && profile->drops_flushed_receives)
                continue;
            pair->receives--;
        } else if (pair && done[i].status == IBV_WC_SUCCESS) {
            pair->retired = pair->signals[pair->first_signal++ % MAX_DEPTH];
        }
        done[kept++] = done[i];
    }
    return count < 0 ? count : kept;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = REAL(ibv_open_device)(device);

    if (context) {
        real = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
        context->ops.poll_cq = poll_cq;
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    int result = REAL(ibv_query_device)(context, limits);

    if (profile->lacks_srq)
        limits->max_srq = 0;
    return result;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *state)
{
    int result = REAL(ibv_query_port)(context, port, state);

    if (profile->is_infiniband)
        ((struct ibv_port_attr *)state)->link_layer = IBV_LINK_LAYER_INFINIBAND;
    return result;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *request)
{
    errno = EOPNOTSUPP;
    return profile->lacks_srq ? NULL : REAL(ibv_create_srq)(domain, request);
}

int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
    return profile->lacks_resize ? EOPNOTSUPP : REAL(ibv_resize_cq)(cq, entries);
}

static void free_queue(struct queue *queue)
{
    unpin(queue->pinned);
    ibv_dealloc_pd(queue->domain);
    free(queue);
}

/* The contexts of queues and of queue pairs are taken over: the engine has no use for them. */
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *unused,
    struct ibv_comp_channel *channel, int vector)
{
    struct queue *queue = calloc(1, sizeof *queue);

    require(!unused, "the profile owns each context");
    queue->domain = ibv_alloc_pd(context);
    if (profile->pins_queues && !(queue->pinned = pin(queue->domain, power_of_two(entries + 1) * 64))) {
        free_queue(queue);
        errno = ENOMEM;
        return NULL;
    }
    return REAL(ibv_create_cq)(context, entries, queue, channel, vector);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    free_queue(cq->cq_context);
    return REAL(ibv_destroy_cq)(cq);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    return profile->disowns && is_device_going ? EBUSY : REAL(ibv_destroy_comp_channel)(channel);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    int result = REAL(rdma_get_cm_event)(channel, event);

    is_device_going |= !result && (*event)->event == RDMA_CM_EVENT_DEVICE_REMOVAL;
    return result;
}

static void reserve(struct ibv_cq *cq, int entries)
{
    struct queue *queue = cq->cq_context;

    require((queue->reserved += entries) <= cq->cqe, "a completion queue holds all that can come");
}

/* A ConnectX's: a request takes 192 bytes and its inline data, and a receive 16. */
static size_t queue_bytes(const struct ibv_qp_cap *size)
{
    size_t request = round_up(192 + round_up(4 + size->max_inline_data, 16), 64);

    return power_of_two(size->max_send_wr * request) + power_of_two(size->max_recv_wr) * 16;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *request)
{
    struct pair made = { .next = pairs, .granted = request->cap };

    require(made.granted.max_send_wr <= MAX_DEPTH, "the profile can follow each request");
    errno = EINVAL;
    if (made.granted.max_inline_data > profile->max_inline)
        return NULL;
    if (profile->grants_no_inline)
        made.granted.max_inline_data = 0;
    if (profile->pins_queues && !(made.pinned = pin(domain, queue_bytes(&made.granted))))
        return NULL;
    if (!(made.qp = REAL(ibv_create_qp)(domain, request))) {
        unpin(made.pinned);
        return NULL;
    }
    reserve(made.qp->send_cq, made.granted.max_send_wr);
    reserve(made.qp->recv_cq, made.granted.max_recv_wr);
    request->cap = made.granted;
    made.qp->qp_context = pairs = memcpy(malloc(sizeof made), &made, sizeof made);
    return made.qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct pair *pair = qp->qp_context, **link = &pairs;

    if (profile->disowns && is_device_going)
        require(*(bool *)dlsym(RTLD_NEXT, "verbs_allow_disassociate_destroy"),
            "a disowned queue pair is destroyed only by leave of libibverbs");
    while (*link != pair)
        link = &(*link)->next;
    *link = pair->next;
    reserve(qp->send_cq, -pair->granted.max_send_wr);
    reserve(qp->recv_cq, -pair->granted.max_recv_wr);
    unpin(pair->pinned);
    free(pair);
    return REAL(ibv_destroy_qp)(qp);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    struct ibv_qp_attr used = *wanted;

    if (used.timeout < profile->least_timeout)
        used.timeout = profile->least_timeout;
    return REAL(ibv_modify_qp)(qp, &used, mask);
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return getenv("ADAPTER_FORK_UNSAFE") ? IBV_FORK_DISABLED : REAL(ibv_is_fork_initialized)();
}

int ibv_fork_init(void)
{
    fputs("adapter profile: ibv_fork_init\n", stderr);
    return REAL(ibv_fork_init)();
}
