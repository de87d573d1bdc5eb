/* G7: threads with 256 KiB of stack free long chains, which all end in one shared tail. The links
 * are declared fields, keyed fields, list items and wrappers' baggage, alone and mixed. */
#include "harness.h"

enum { FIELD, KEYED, LIST, BAGGAGE, MIXED };

static pobj_object *tail;

/* Takes over the reference to next. */
static pobj_object *link_to(pobj_object *next, size_t kind)
{
    pobj_object *object = kind == LIST ? pobj_list_new() : node_new(0);
    CHECK(object);
    if (kind == FIELD) {
        pobj_field_store(object, &as_node(object)->child, next);
    } else if (kind == KEYED) {
        CHECK(pobj_keyed_store(object, 1, next, false) == POBJ_OK);
    } else if (kind == LIST) {
        CHECK(pobj_list_append(object, next) == POBJ_OK);
    } else {
        host_object *wrapper = wrap(object);
        set_baggage(wrapper, wrap(next));
        decref(wrapper);
    }
    pobj_release(next);
    return object;
}

static pobj_object *chain(pobj_object *end, size_t kind, size_t length)
{
    for (size_t i = 0; i < length; i++)
        end = link_to(end, kind == MIXED ? random_below(MIXED) : kind);
    return end;
}

/* Each thread has a kind of link of its own. */
static void build_and_free(size_t kind, size_t length)
{
    pobj_release(chain(chain(tail, kind, length), MIXED, length / 8));
    drain();
}

void stress(size_t iterations)
{
    tail = chain(node_new(0), MIXED, iterations);
    for (size_t i = 1; i < THREADS; i++)
        pobj_retain(tail);
    race(build_and_free, iterations);
}
