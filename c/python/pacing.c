/* Keeping the threads that make objects from outrunning their freeing.
 *
 * A thread that makes an object may hold a library's lock, so it must free nothing itself. It naps
 * instead, for as long as that helps, and it asks for another drain thread when it does not. It
 * never waits without end: the finalizer that holds things up may be waiting for this thread.
 *
 * Any attached threads race here. The variables are estimates, and a lost update costs one nap. */
#include "interpreter.h"

enum {
    OBJECTS_BETWEEN_NAPS = 128,
    NAP_MICROSECONDS = 100,
    RELEASES_PER_OBJECT = 2,
    MUCH_BACKLOG = 5000
};
#define OVERDUE_SECONDS 0.01 /* of an unbroken backlog */
#define STALLED_SECONDS 0.02 /* in which no deferred release began */

_Atomic uintptr_t outrun_collector;
static _Atomic uint64_t last_begun;
static _Atomic double last_progress;
static _Atomic unsigned waiting;

void nap(uint32_t microseconds)
{
    Py_BEGIN_ALLOW_THREADS
    pobj_sleep(microseconds);
    Py_END_ALLOW_THREADS
}

static bool is_stalled(uint64_t begun)
{
    if (atomic_exchange(&last_begun, begun + 1) != begun + 1)
        atomic_store(&last_progress, pobj_clock());
    return pobj_clock() - atomic_load(&last_progress) > STALLED_SECONDS;
}

static void wait_for_releases(void)
{
    bool is_consumer;
    uint64_t begun = pobj_deferred_begun(&is_consumer);
    if (is_consumer)
        return;
    uint64_t enough = begun + RELEASES_PER_OBJECT * (uint64_t)(atomic_fetch_add(&waiting, 1) + 1);
    while (begun < enough && atomic_load(&pobj_backlog)) {
        if (is_stalled(begun)) {
            if (drain_add_thread())
                atomic_store(&last_progress, pobj_clock());
            break;
        }
        nap(NAP_MICROSECONDS);
        begun = pobj_deferred_begun(&is_consumer);
    }
    atomic_fetch_sub(&waiting, 1);
}

POBJ_COLD void slow_down(void)
{
    static POBJ_THREAD_LOCAL unsigned made;
    uintptr_t collector = atomic_load(&outrun_collector);
    if (collector && collector != pobj_thread_id() && ++made % OBJECTS_BETWEEN_NAPS == 0)
        nap(NAP_MICROSECONDS);
    size_t backlog = atomic_load(&pobj_backlog);
    if (backlog && (backlog > MUCH_BACKLOG || pobj_backlog_age() > OVERDUE_SECONDS) &&
        gate_is_open())
        wait_for_releases();
}
