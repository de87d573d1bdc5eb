/* G1: threads that race to wrap an object get one wrapper, while others release it.
 *
 * All sweep one array. The leader does the slow work, so the others keep catching up with it. */
#include "harness.h"

static struct item {
    pobj_object *object;
    _Atomic(host_object *) wrapper;
} *items;

static void sweep(size_t thread, size_t count)
{
    (void)thread;
    for (size_t i = 0; i < count; i++) {
        pobj_object *object = items[i].object;
        host_object *wrapper = random_below(8) ? wrap(object) : NULL;
        if (wrapper) {
            host_object *rival =
                atomic_exchange_explicit(&items[i].wrapper, wrapper, memory_order_relaxed);
            CHECK(!rival || rival == wrapper);
            CHECK(native_of(wrapper) == object && refcount(wrapper) >= 2);
            CHECK(POBJ_STRONG(pobj_word(object)) >= 2);
            decref(wrapper);
        }
        CHECK(node_value(object) == i);
        pobj_release(object);
    }
}

void stress(size_t iterations)
{
    CHECK(items = calloc(iterations, sizeof *items));
    for (size_t i = 0; i < iterations; i++) {
        items[i].object = node_new(i);
        for (size_t j = 1; j < THREADS; j++)
            pobj_retain(items[i].object);
    }
    race(sweep, iterations);
    free(items);
}
