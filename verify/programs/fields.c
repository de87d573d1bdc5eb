/* G4, G5: load, store, exchange and compare-exchange on one field, none of which waits. */
#include "harness.h"

static pobj_object *owner;

static void churn(size_t thread, size_t iterations)
{
    pobj_field *field = &as_node(owner)->child;
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *fresh = node_maybe_wrapped(thread), *old = NULL;
        size_t before = waits;
        if (random_below(2))
            pobj_field_store(owner, field, fresh);
        else
            old = pobj_field_exchange(owner, field, fresh);
        pobj_release(fresh);
        CHECK(!old || node_value(old) < THREADS);
        pobj_release(old);
        pobj_object *seen = pobj_field_load(owner, field);
        CHECK(node_value(seen) < THREADS);
        pobj_release(seen);
        CHECK(waits == before);
        if (attached)
            drain();
    }
}

/* The field is a counter: a lost or a doubled update shows in the total. */
static void count_up(size_t thread, size_t iterations)
{
    (void)thread;
    pobj_field *field = &as_node(owner)->child;
    for (size_t done = 0, least = 0; done < iterations;) {
        pobj_object *seen = pobj_field_load(owner, field);
        CHECK(node_value(seen) >= least);
        least = node_value(seen);
        pobj_object *next = node_new(least + 1);
        done += (size_t)pobj_field_compare_exchange(owner, field, seen, next);
        pobj_release(next);
        pobj_release(seen);
    }
}

void stress(size_t iterations)
{
    owner = node_new(0);
    race(churn, iterations);

    pobj_object *total = node_new(0);
    pobj_field_store(owner, &as_node(owner)->child, total);
    pobj_release(total);
    race(count_up, iterations);
    total = pobj_field_load(owner, &as_node(owner)->child);
    CHECK(node_value(total) == THREADS * iterations);
    pobj_release(total);
    pobj_release(owner);
}
