/* G4: each list call is atomic. As a queue it loses nothing and keeps each producer's order. */
#include "harness.h"

static pobj_object *list;
static _Atomic size_t popped;

static void queue(size_t thread, size_t iterations)
{
    size_t least[THREADS] = {0};
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *item = node_new(i * THREADS + thread);
        CHECK(pobj_list_append(list, item) == POBJ_OK);
        pobj_release(item);
        if (random_below(8) == 0)
            continue;
        size_t value = node_value(item = pobj_list_pop(list, 0));
        CHECK(value >= least[value % THREADS]);
        least[value % THREADS] = value + 1;
        pobj_release(item);
        COUNT(popped);
    }
}

static void check_items(void)
{
    size_t count;
    pobj_object **items = pobj_list_items(list, &count);
    CHECK(items);
    for (size_t i = 0; i < count; i++) {
        CHECK(node_value(items[i]) < THREADS);
        pobj_release(items[i]);
    }
    free(items);
}

static void churn(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *fresh = node_maybe_wrapped(thread), *got = NULL;
        ptrdiff_t index = (ptrdiff_t)random_below(12) - 6;
        size_t choice = random_below(32), before = waits;
        if (choice < 12) {
            CHECK(pobj_list_append(list, fresh) == POBJ_OK);
        } else if (choice < 18) {
            got = pobj_list_pop(list, index);
            CHECK(pobj_list_contains(list, fresh) == 0);
        } else if (choice < 24) {
            got = pobj_list_get(list, index);
        } else if (choice < 29) {
            int status = pobj_list_set(list, index, fresh);
            CHECK(status == POBJ_OK || status == POBJ_ERR_INDEX);
        } else if (choice == 29) {
            CHECK(pobj_list_assign(list, (pobj_object *[]){fresh, fresh}, 2) == POBJ_OK);
        } else if (choice == 30) {
            CHECK(pobj_list_clear(list) == POBJ_OK);
        } else {
            check_items();
        }
        CHECK(!got || pobj_list_contains(list, got) >= 0);
        CHECK(pobj_list_size(list) >= 0 && (!got || node_value(got) < THREADS));
        pobj_release(got);
        pobj_release(fresh);
        CHECK(waits == before);
        if (attached)
            drain();
    }
}

/* Every thread replaces and reads the same item, which only the list keeps alive. */
static void contend(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations; i++) {
        pobj_object *item = node_new(thread);
        CHECK(pobj_list_set(list, 0, item) == POBJ_OK);
        pobj_release(item);
        for (int j = 0; j < 3; j++) {
            CHECK(node_value(item = pobj_list_get(list, 0)) < THREADS);
            pobj_release(item);
        }
    }
}

void stress(size_t iterations)
{
    CHECK(list = pobj_list_new());
    race(queue, iterations);
    CHECK(popped + (size_t)pobj_list_size(list) == THREADS * iterations);
    pobj_object *item = node_new(0);
    CHECK(pobj_list_assign(list, &item, 1) == POBJ_OK);
    pobj_release(item);
    race(contend, iterations);
    race(churn, iterations);
    pobj_release(list);
}
