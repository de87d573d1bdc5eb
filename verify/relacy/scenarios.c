/* Three threads on the real core and the stand-in host of ../harness. Thread 0 is attached.
 *
 * The objects' values are plain memory, so any ordering that the core fails to give is a race. */
#include "bridge.h"
#include "harness.h"

#include <pthread.h>

/* ---- In place of platform.c and harness.c ---- */

uintptr_t pobj_thread_id(void) { return bridge_fiber(); }
void pobj_thread_yield(void) { bridge_yield(); }
void pobj_sleep(uint32_t microseconds) { (void)microseconds, bridge_yield(); }
double pobj_clock(void) { return 0; }
int pobj_on_fork(void (*a)(void), void (*b)(void), void (*c)(void))
{
    return (void)a, (void)b, (void)c, 0;
}

void dawdle(void) {}
size_t random_below(size_t limit) { return bridge_random((unsigned)limit); }

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "check failed: %s at %s:%d\n", condition, file, line);
    bridge_fail();
    abort();
}

static _Atomic uint32_t host_mutex;

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    while ((void)mutex, atomic_exchange(&host_mutex, 1))
        bridge_yield();
    return 0;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    return (void)mutex, atomic_store(&host_mutex, 0), 0;
}

typedef struct {
    pobj_object head;
    pobj_field child;
    size_t values[FIBERS]; /* each thread writes its own */
} cell;

static void destroy_cell(pobj_object *object)
{
    for (size_t i = 0; i < FIBERS; i++)
        ((cell *)object)->values[i] = SIZE_MAX;
}

static const pobj_slot cell_fields[] = {POBJ_EDGE(cell, child, 0)};
static const pobj_type cell_type = {.name = "cell",
                                    .size = sizeof(cell),
                                    .flags = POBJ_LINKED,
                                    .destroy = destroy_cell,
                                    .fields = cell_fields,
                                    .field_count = 1};

pobj_object *node_new(size_t value)
{
    pobj_object *object = pobj_new(&cell_type);
    for (size_t i = 0; i < FIBERS; i++)
        ((cell *)object)->values[i] = value;
    return object;
}

static void use(pobj_object *object, unsigned thread)
{
    CHECK(((cell *)object)->values[thread]++ < 99);
}

/* ---- The scenarios ---- */

static pobj_object *shared, *own[FIBERS];

static void finish(void)
{
    attached = true;
    drain();
    CHECK(!pobj_deferred_pending() && !atomic_load(&host_objects));
}

static void share(void)
{
    shared = node_new(0);
    for (size_t i = 1; i < FIBERS; i++)
        pobj_retain(shared);
}

static void count_thread(unsigned thread)
{
    pobj_retain(shared);
    pobj_release(shared);
    use(shared, thread);
    pobj_release(shared);
}

static void lock_thread(unsigned thread)
{
    for (int i = 0; (void)thread, i < 2; i++) {
        pobj_object_lock(shared);
        use(shared, 0);
        pobj_object_unlock(shared);
    }
    pobj_release(shared);
}

static void field_thread(unsigned thread)
{
    pobj_object *fresh = node_new(0), *found = pobj_field_load(shared, &((cell *)shared)->child);
    pobj_field_store(shared, &((cell *)shared)->child, fresh);
    if (found)
        use(found, thread);
    pobj_release(found);
    pobj_release(fresh);
    pobj_release(shared);
}

static void wrap_thread(unsigned thread)
{
    attached = true;
    host_object *wrapper = wrap(shared);
    pobj_release(shared);
    use(native_of(wrapper), thread);
    decref(wrapper);
}

static void share_weakly(void)
{
    attached = true;
    shared = node_maybe_wrapped(0);
    for (size_t i = 1; i < FIBERS; i++)
        pobj_weak_retain(shared);
}

static void upgrade_thread(unsigned thread)
{
    attached = thread == 0;
    pobj_object *strong = thread ? pobj_upgrade(shared) : shared;
    if (strong)
        use(strong, thread);
    pobj_release(strong);
    if (thread)
        pobj_weak_release(shared);
}

static void give_each_a_wrapped_object(void)
{
    for (size_t i = 1; i < FIBERS; i++)
        decref(wrap(own[i] = node_new(0)));
}

static void deferred_thread(unsigned thread)
{
    if (thread) {
        use(own[thread], thread);
        pobj_release(own[thread]);
        return;
    }
    for (int i = 0; i < 3; i++)
        drain();
}

const scenario scenarios[] = {
    {"count", share, count_thread, finish},
    {"lock", share, lock_thread, finish},
    {"fields", share, field_thread, finish},
    {"first-wrap", share, wrap_thread, finish},
    {"upgrade", share_weakly, upgrade_thread, finish},
    {"deferred", give_each_a_wrapped_object, deferred_thread, finish},
};
