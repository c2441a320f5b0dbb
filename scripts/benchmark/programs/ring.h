/* The floor: a ring with one writer, one reader, no sleeping and no socket semantics. */
#pragma once
#include "common.h"

enum { RING_SLOTS = 4096 };

struct ring {
    struct {
        _Alignas(64) atomic_bool is_full;
        char bytes[MESSAGE_BYTES];
    } slots[RING_SLOTS];
    _Alignas(128) unsigned written;
    _Alignas(128) unsigned taken;
};

static inline void ring_put(struct ring *ring, const void *message)
{
    __auto_type slot = &ring->slots[ring->written++ % RING_SLOTS];
    while (atomic_load_explicit(&slot->is_full, memory_order_acquire))
        __builtin_ia32_pause();
    memcpy(slot->bytes, message, MESSAGE_BYTES);
    atomic_store_explicit(&slot->is_full, true, memory_order_release);
}

static inline void ring_take(struct ring *ring, void *message)
{
    __auto_type slot = &ring->slots[ring->taken++ % RING_SLOTS];
    while (!atomic_load_explicit(&slot->is_full, memory_order_acquire))
        __builtin_ia32_pause();
    memcpy(message, slot->bytes, MESSAGE_BYTES);
    atomic_store_explicit(&slot->is_full, false, memory_order_release);
}
