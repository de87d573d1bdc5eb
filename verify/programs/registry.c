/* Scans of the registry, against threads that create, link and destroy each other's objects. A
 * scan finds every object that outlives it exactly once, and never seizes a dying one. */
#include "harness.h"

#include <stdio.h>

enum { SLOTS = 16 };

static pobj_object *slots, *anchors[THREADS];
static _Atomic(const pobj_type *) declared[64];

static void scan(void)
{
    pobj_object **seized;
    size_t count, anchors_found = 0;
    CHECK(pobj_registry_scan(seize, &seized, &count) == POBJ_OK);
    for (size_t i = 0; i < count; i++) {
        CHECK(pobj_shareable(pobj_word(seized[i])));
        for (size_t j = 0; j < THREADS; j++)
            anchors_found += seized[i] == anchors[j];
        pobj_release(seized[i]);
    }
    free(seized);
    CHECK(anchors_found == THREADS && pobj_live_count() > THREADS);
}

static size_t anchors_seen;

/* Reads what the collector reads of an object that another thread may be destroying. */
static bool see(pobj_object *object)
{
    CHECK(atomic_load(&object->flags) & POBJ_LINKED);
    for (size_t i = 0; i < THREADS; i++)
        anchors_seen += object == anchors[i];
    dawdle();
    return true;
}

static void walk(bool young_only)
{
    static _Atomic bool walking;
    if (atomic_exchange(&walking, true))
        return;
    anchors_seen = 0;
    CHECK(pobj_registry_walk(young_only, see));
    CHECK(young_only || anchors_seen == THREADS);
    atomic_store(&walking, false);
}

static void make_anchor(size_t thread, size_t iterations)
{
    (void)iterations;
    anchors[thread] = node_new(thread);
}

static void churn(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *object = pobj_new(&pobj_plain_type);
        CHECK(object);
        if (random_below(2))
            decref(wrap(object));
        CHECK(pobj_list_set(slots, (ptrdiff_t)random_below(SLOTS), object) == POBJ_OK);
        pobj_release(object);
        object = pobj_list_get(slots, (ptrdiff_t)random_below(SLOTS));
        CHECK(pobj_keyed_store(object, 1, anchors[thread], false) == POBJ_OK); /* links it */
        pobj_release(object);
        if (attached && i % 16 == 0) {
            drain();
            scan();
            walk(random_below(2));
        }
    }
}

/* The list of types is a registry too: threads that declare one name get one type. */
static void declare(size_t thread, size_t count)
{
    (void)thread;
    for (size_t i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "verify.Type%zu", i);
        const pobj_type *type =
            pobj_type_declare(&(pobj_type_spec){.name = name, .size = sizeof(pobj_object)});
        const pobj_type *rival = atomic_exchange_explicit(&declared[i], type, memory_order_relaxed);
        CHECK(type && (!rival || rival == type) && pobj_type_find(name) == type);
    }
}

void stress(size_t iterations)
{
    race(declare, sizeof declared / sizeof *declared);
    race(make_anchor, 1);
    CHECK(slots = pobj_list_new());
    for (size_t i = 0; i < SLOTS; i++) {
        pobj_object *object = pobj_new(&pobj_plain_type);
        CHECK(pobj_list_append(slots, object) == POBJ_OK);
        pobj_release(object);
    }
    race(churn, iterations);
    pobj_release(slots);
    for (size_t i = 0; i < THREADS; i++)
        pobj_release(anchors[i]);
}
