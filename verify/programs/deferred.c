/* G5, G8: detached threads defer releases and destructions while two others drain. Nothing waits,
 * and once a ticket has settled, everything that was deferred before it is gone. */
#include "harness.h"

#include <sched.h>

/* A storage-like object that holds a host reference, and so must die on an attached thread. */
static void destroy_hosted(pobj_object *object)
{
    (void)object;
    CHECK(attached);
    dawdle();
}

static pobj_type hosted_type = {
    .name = "verify.Hosted", .size = sizeof(pobj_object), .destroy = destroy_hosted};

static pobj_object *deferrable(void)
{
    if (random_below(2)) {
        pobj_object *object = node_new(0);
        decref(wrap(object));
        return object;
    }
    pobj_object *object = pobj_construct(&hosted_type, 0);
    CHECK(object);
    pobj_mark_hosted(object);
    pobj_publish(object);
    return object;
}

static void work(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *object = deferrable();
        pobj_weak_retain(object);
        attached = false;
        size_t before = waits;
        pobj_release(object);
        CHECK(waits == before);
        if (thread % 2 == 0 && i % 4 == 0) {
            uint64_t ticket = drain();
            while (!pobj_deferred_settled(ticket))
                sched_yield();
            CHECK(pobj_word(object) == POBJ_WEAK_ONE); /* destroyed: only our reference is left */
        }
        pobj_weak_release(object);
    }
}

void stress(size_t iterations)
{
    race(work, iterations);
    CHECK(wakes == THREADS * iterations);
}
