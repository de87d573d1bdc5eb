/* Who may hold an object: the one way to follow an edge backwards.
 *
 * A closed handle must learn whether another handle holds it, directly or through a container. So
 * handles and containers keep weak references to whatever has taken an edge to them. An entry is
 * only a hint. It stays when the edge goes, and the reader checks it against the holder.
 *
 * The array is under the lock of the object that has it. Any threads may add and read at once. */
#include "core.h"

struct pobj_holders {
    size_t count, capacity;
    size_t generation; /* changes when entries move */
    pobj_object *items[];
};

static int by_address(const void *a, const void *b)
{
    uintptr_t x = (uintptr_t)*(pobj_object *const *)a, y = (uintptr_t)*(pobj_object *const *)b;
    return (x > y) - (x < y);
}

/* A copy without the dead and the repeated, with as much room again. Takes over the references. */
static pobj_holders *pruned(const pobj_holders *old)
{
    size_t count = old ? old->count : 0, kept = 0;
    pobj_holders *fresh = pobj_alloc(sizeof *fresh + (2 * count + 1) * sizeof(pobj_object *));
    if (!fresh)
        return NULL;
    if (count)
        memcpy(fresh->items, old->items, count * sizeof(pobj_object *));
    qsort(fresh->items, count, sizeof(pobj_object *), by_address);
    for (size_t i = 0; i < count; i++) {
        pobj_object *holder = fresh->items[i];
        if (POBJ_STRONG(atomic_load(&holder->word)) && !(kept && fresh->items[kept - 1] == holder))
            fresh->items[kept++] = holder;
        else
            pobj_weak_release(holder);
    }
    fresh->count = kept;
    fresh->capacity = 2 * kept + 1;
    fresh->generation = old ? old->generation + 1 : 1;
    return fresh;
}

POBJ_APART bool pobj_add_holder(pobj_held *held, pobj_object *holder)
{
    pobj_weak_retain(holder);
    pobj_lock_take(&held->head.lock);
    pobj_holders *old = held->holders, *holders = old;
    bool known = old && old->count && old->items[old->count - 1] == holder;
    if (!known && (!old || old->count == old->capacity) && (holders = pruned(old))) {
        POBJ_FORK_ORDER();
        held->holders = holders;
        POBJ_FORK_ORDER();
        free(old);
    }
    if (!known && holders) {
        holders->items[holders->count] = holder;
        POBJ_FORK_ORDER();
        holders->count++;
    }
    pobj_lock_drop(&held->head.lock);
    if (known || !holders)
        pobj_weak_release(holder);
    return holders;
}

pobj_object *pobj_next_holder(pobj_held *held, pobj_holder_cursor *cursor)
{
    pobj_object *holder = NULL;
    pobj_lock_take(&held->head.lock);
    pobj_holders *holders = held->holders;
    if (holders && (cursor->generation != holders->generation || cursor->left > holders->count))
        *cursor = (pobj_holder_cursor){holders->generation, holders->count};
    if (holders && cursor->left)
        pobj_weak_copy(holder = holders->items[--cursor->left]);
    pobj_lock_drop(&held->head.lock);
    return holder;
}

void pobj_drop_holder(pobj_held *held, pobj_object *holder)
{
    pobj_lock_take(&held->head.lock);
    pobj_holders *holders = held->holders;
    bool is_last = holders->count && holders->items[holders->count - 1] == holder;
    holders->count -= is_last;
    pobj_lock_drop(&held->head.lock);
    if (is_last)
        pobj_weak_release(holder);
}

void pobj_forget_holders(pobj_held *held)
{
    for (size_t i = 0; held->holders && i < held->holders->count; i++)
        pobj_weak_release(held->holders->items[i]);
    free(held->holders);
}
