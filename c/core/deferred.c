/* Work that a detached thread leaves for an attached one.
 *
 * A detached 2->1 does not decrement: it pushes its own strong reference on a lock-free stack.
 * While that reference exists no other release is a 2->1, so the object's one link is enough. A
 * hosted object whose count reached zero waits here for its destruction in the same way.
 *
 * Consumers move the stack to a queue and take one entry at a time, so that while a finalizer
 * blocks one consumer, another can finish the rest. */
#include "core.h"

/* An entry that a consumer has taken and not finished. It lives on that consumer's stack. */
typedef struct taken {
    uint64_t ticket;
    uintptr_t thread;
    struct taken *next;
} taken;

static _Alignas(128) _Atomic(pobj_object *) incoming;
_Alignas(128) _Atomic size_t pobj_backlog;
static _Atomic double backlog_began;

double pobj_backlog_age(void) { return pobj_clock() - atomic_load(&backlog_began); }

static _Alignas(128) struct {
    pobj_lock lock;
    pobj_object *first, *last;
    uint64_t entered, left;
    taken *running;
} queue;

POBJ_APART void pobj_defer(pobj_object *object)
{
    if (atomic_fetch_or(&object->flags, POBJ_QUEUED) & POBJ_QUEUED)
        pobj_fatal("strong count underflow", object);
    if (!atomic_load(&pobj_backlog))
        atomic_store(&backlog_began, pobj_clock());
    atomic_fetch_add(&pobj_backlog, 1);
    pobj_object *top = atomic_load(&incoming);
    do
        object->next = top;
    while (!atomic_compare_exchange_weak(&incoming, &top, object));
    pobj_host_wake();
}

void pobj_release_later(pobj_object *object)
{
    if (!object || !pobj_host_attached()) {
        pobj_release(object);
        return;
    }
    uint64_t word = atomic_load(&object->word);
    while (POBJ_STRONG(word) > 2)
        if (atomic_compare_exchange_weak(&object->word, &word, word - 1))
            return;
    if (!pobj_shareable(word))
        pobj_fatal("strong count underflow", object);
    pobj_defer(object);
}

uint64_t pobj_deferred_begun(bool *by_this_thread)
{
    pobj_lock_take(&queue.lock);
    uint64_t begun = queue.left;
    *by_this_thread = false;
    for (taken *entry = queue.running; entry; entry = entry->next)
        *by_this_thread |= entry->thread == pobj_thread_id();
    pobj_lock_drop(&queue.lock);
    return begun;
}

bool pobj_deferred_pending(void)
{
    pobj_lock_take(&queue.lock);
    bool pending = queue.first || atomic_load(&incoming);
    pobj_lock_drop(&queue.lock);
    return pending;
}

static void admit_incoming(void)
{
    pobj_object *newest = atomic_exchange(&incoming, NULL), *oldest = NULL;
    if (!newest)
        return;
    for (pobj_object *object = newest, *older; object; object = older) {
        older = object->next;
        object->next = oldest;
        oldest = object;
        queue.entered++;
    }
    *(queue.first ? &queue.last->next : &queue.first) = oldest;
    queue.last = newest;
}

static void forget(taken *entry)
{
    taken **link = &queue.running;
    while (*link && *link != entry)
        link = &(*link)->next;
    if (*link) /* missing in a child that the finalizer forked */
        *link = entry->next;
}

uint64_t pobj_deferred_run(bool (*proceed)(void))
{
    pobj_lock_take(&queue.lock);
    admit_incoming();
    uint64_t end = queue.entered;
    while (queue.left < end && proceed()) {
        pobj_object *object = queue.first;
        queue.first = object->next;
        taken entry = {queue.left++, pobj_thread_id(), queue.running};
        queue.running = &entry;
        atomic_fetch_sub(&pobj_backlog, 1);
        pobj_lock_drop(&queue.lock);

        atomic_fetch_and(&object->flags, ~(uint32_t)POBJ_QUEUED);
        if (POBJ_STRONG(atomic_load(&object->word)))
            pobj_release(object);
        else
            pobj_destroy(object);

        pobj_lock_take(&queue.lock);
        forget(&entry);
    }
    pobj_lock_drop(&queue.lock);
    return end;
}

bool pobj_deferred_settled(uint64_t ticket)
{
    bool settled = true;
    pobj_lock_take(&queue.lock);
    for (taken *entry = queue.running; entry; entry = entry->next)
        if (entry->ticket < ticket && entry->thread != pobj_thread_id())
            settled = false;
    pobj_lock_drop(&queue.lock);
    return settled;
}

void pobj_deferred_lock(bool take) { (take ? pobj_lock_take : pobj_lock_drop)(&queue.lock); }

void pobj_deferred_forget_threads(void)
{
    queue.running = NULL;
    admit_incoming(); /* a thread may have counted an entry and not pushed it */
    atomic_store(&pobj_backlog, (size_t)(queue.entered - queue.left));
}
