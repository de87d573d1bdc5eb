/* The spin lock, and what fork() does to it.
 *
 * A lock word is zero or the fork epoch in which it was taken. A child starts a new epoch, so it
 * can tell a holder that did not survive the fork and take its lock over. Writes under an object's
 * lock are ordered so that every prefix of them leaves a usable object. The registry and the
 * deferred queue have no such order, so their locks are held across the fork instead.
 *
 * A PyMutex would not do: its waiters detach, and can then block on re-attaching. */
#include "core.h"

/* A waiter spins, then yields, then sleeps for longer and longer. */
enum { SPINS = 64, YIELDS = 64, SHORTEST_SLEEP = 50, LONGEST_SLEEP = 1600 /* microseconds */ };

_Atomic uint32_t pobj_fork_epoch = 1;

POBJ_COLD void pobj_lock_contended(pobj_lock *lock)
{
    uint32_t epoch = atomic_load(&pobj_fork_epoch);
    for (uint32_t tries = 0, nap = SHORTEST_SLEEP;;) {
        uint32_t seen = atomic_load(lock);
        if (seen != epoch && atomic_compare_exchange_weak(lock, &seen, epoch))
            return;
        if (tries == SPINS + YIELDS) {
            pobj_sleep(nap);
            nap *= nap < LONGEST_SLEEP ? 2 : 1;
        } else if (++tries > SPINS) {
            pobj_thread_yield();
        }
    }
}

void pobj_object_lock(pobj_object *object) { pobj_lock_take(&object->lock); }

void pobj_object_unlock(pobj_object *object)
{
    POBJ_ASSERT_LOCKED(object->lock);
    pobj_lock_drop(&object->lock);
}

static void before_fork(void)
{
    pobj_deferred_lock(true);
    pobj_registry_lock_all(true);
}

static void after_fork(void)
{
    pobj_registry_lock_all(false);
    pobj_deferred_lock(false);
}

static void after_fork_in_child(void)
{
    if (atomic_fetch_add(&pobj_fork_epoch, 1) == UINT32_MAX)
        atomic_store(&pobj_fork_epoch, 1);
    pobj_deferred_forget_threads();
    pobj_registry_forget_walk();
    after_fork();
}

int pobj_watch_forks(void)
{
    static _Atomic bool watching;
    if (atomic_exchange(&watching, true))
        return 0;
    int status = pobj_on_fork(before_fork, after_fork, after_fork_in_child);
    atomic_store(&watching, status == 0);
    return status;
}
