/* G3: an upgrade that races with the last release or decref gives a whole object or nothing, and
 * never nothing while the object has an owner. */
#include "harness.h"

static pobj_object *board; /* its weak field shows the newest object to every thread */

static void read_board(void)
{
    pobj_object *object = pobj_field_load(board, &as_node(board)->parent);
    if (!object)
        return;
    pobj_object *child = pobj_field_load(object, &as_node(object)->child);
    CHECK(node_value(child) == node_value(object));
    pobj_release(child);
    if (pobj_word(object) & POBJ_WRAPPED) {
        host_object *wrapper = wrap(object);
        CHECK(native_of(wrapper) == object);
        decref(wrapper);
    }
    pobj_release(object);
}

static void post_and_drop(size_t value)
{
    pobj_object *object = node_new(value), *child = node_new(value);
    pobj_field_store(object, &as_node(object)->child, child);
    pobj_release(child);
    host_object *wrapper = random_below(4) ? wrap(object) : NULL;
    bool borrowed = wrapper && random_below(2); /* the first weak reference comes at strong 1 */
    if (borrowed)
        pobj_release(object);
    pobj_weak_retain(object);
    pobj_field_store(board, &as_node(board)->parent, object);
    if (wrapper && !borrowed)
        pobj_release(object);

    CHECK(pobj_upgrade(object) == object);
    pobj_release(object);
    dawdle();
    if (wrapper)
        decref(wrapper);
    else
        pobj_release(object);

    if (pobj_upgrade(object)) { /* another thread still has it */
        CHECK(node_value(object) == value);
        pobj_release(object);
    }
    pobj_weak_release(object);
}

static void work(size_t thread, size_t iterations)
{
    for (size_t i = 0; i < iterations; i++) {
        if (thread == 0 || i % 8 == 0)
            post_and_drop(i);
        else
            for (int j = 0; j < 4; j++)
                read_board();
        if (attached)
            drain();
    }
}

void stress(size_t iterations)
{
    board = node_new(0);
    race(work, iterations);
    drain();
    CHECK(!pobj_field_load(board, &as_node(board)->parent));
    pobj_release(board);
}
