/* G4: threads add, replace and read an object's keyed fields while its table grows. */
#include "harness.h"

enum { KEYS_EACH = 12 };

static pobj_object **owners;

static pobj_object *load(pobj_object *owner, uint64_t key)
{
    pobj_lock_take(&owner->lock);
    pobj_field *field = pobj_keyed_find(owner, key);
    pobj_field edge = field ? pobj_edge_copy(*field) : pobj_edge_of(NULL);
    pobj_lock_drop(&owner->lock);
    return pobj_edge_open(edge);
}

static bool is_weak(uint64_t key) { return key % 3 == 0; }

static void fill(size_t thread, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < 2 * KEYS_EACH; j++) {
            uint64_t key = 1 + thread + j % KEYS_EACH * THREADS;
            pobj_object *value = node_maybe_wrapped(key);
            CHECK(pobj_keyed_store(owners[i], key, value, is_weak(key)) == POBJ_OK);
            CHECK(load(owners[i], key) == value); /* only this thread writes that key */
            pobj_release(value);
            pobj_release(value);

            key = 1 + random_below(KEYS_EACH * THREADS);
            value = load(owners[i], key);
            CHECK(!value || node_value(value) == key);
            pobj_release(value);
        }
        if (attached)
            drain();
    }
}

void stress(size_t iterations)
{
    size_t count = iterations / (2 * KEYS_EACH) + 1;
    CHECK(owners = malloc(count * sizeof *owners));
    for (size_t i = 0; i < count; i++)
        CHECK(owners[i] = pobj_new(&pobj_plain_type));
    race(fill, count);
    drain();
    for (size_t i = 0; i < count; i++) {
        for (uint64_t key = 1; key <= KEYS_EACH * THREADS; key++) {
            pobj_object *value = load(owners[i], key);
            CHECK(is_weak(key) ? !value : node_value(value) == key);
            pobj_release(value);
        }
        pobj_release(owners[i]);
    }
    free(owners);
}
