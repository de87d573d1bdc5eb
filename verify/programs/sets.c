/* G4: threads add and discard the items of one set while its table grows and shrinks. */
#include "harness.h"

enum { ITEMS_EACH = 40 };

static pobj_object *set;

static void churn(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations / ITEMS_EACH + 1; i++) {
        pobj_object *items[ITEMS_EACH];
        for (size_t j = 0; j < ITEMS_EACH; j++) {
            CHECK(pobj_set_add(set, items[j] = node_maybe_wrapped(thread)) == 1);
            CHECK(pobj_set_add(set, items[j]) == 0);
        }
        pobj_object *all = pobj_set_items(set);
        CHECK(pobj_list_size(all) >= ITEMS_EACH);
        for (pobj_object *item; (item = pobj_list_pop(all, 0)); pobj_release(item))
            CHECK(node_value(item) < THREADS);
        pobj_release(all);
        for (size_t j = 0; j < ITEMS_EACH; j++) {
            CHECK(pobj_set_discard(set, items[j]) == 1 && !pobj_set_contains(set, items[j]));
            pobj_release(items[j]);
        }
        if (attached)
            drain();
    }
}

void stress(size_t iterations)
{
    CHECK(set = pobj_set_new());
    race(churn, iterations);
    CHECK(pobj_set_size(set) == 0);
    pobj_release(set);
}
