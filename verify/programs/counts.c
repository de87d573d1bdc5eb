/* G1, G5: threads cross 1->2 and 2->1 on shared objects, and the pin follows exactly. */
#include "harness.h"

static host_object *hot, **wrappers;

static void cross(size_t thread, size_t iterations)
{
    (void)thread;
    pobj_object *object = native_of(hot);
    for (size_t i = 0; i < iterations; i++) {
        pobj_retain(object);
        size_t before = waits;
        pobj_retain(object);
        CHECK(POBJ_STRONG(pobj_word(object)) >= 3);
        pobj_release(object);
        pobj_release(object);
        CHECK(waits == before);
        CHECK(refcount(hot) >= 1);
        if (attached)
            drain();
    }
}

/* Each thread has one reference to each wrapper, and trades it for a native one and back. */
static void trade(size_t thread, size_t count)
{
    (void)thread;
    for (size_t i = 0; i < count; i++) {
        pobj_object *object = native_of(wrappers[i]);
        pobj_retain(object);
        decref(wrappers[i]);
        CHECK(node_value(object) == i && wrap(object) == wrappers[i]);
        pobj_release(object);
        CHECK(native_of(wrappers[i]) == object);
        decref(wrappers[i]);
    }
}

void stress(size_t iterations)
{
    pobj_object *object = node_new(0);
    hot = wrap(object);
    pobj_release(object);
    race(cross, iterations);
    drain();
    CHECK(refcount(hot) == 1 && pobj_word(object) == (POBJ_WRAPPED | POBJ_WEAK_ONE | 1));
    decref(hot);

    CHECK(wrappers = malloc(iterations * sizeof *wrappers));
    for (size_t i = 0; i < iterations; i++) {
        object = node_new(i);
        for (size_t j = 0; j < THREADS; j++)
            wrappers[i] = wrap(object);
        pobj_release(object);
    }
    race(trade, iterations);
    free(wrappers);
}
