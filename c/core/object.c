/* Creating and destroying objects.
 *
 * Destroying one object releases its edges, which can destroy the next. Past MAX_DEPTH nested
 * destructions the dead go on a list that the outermost call works through, so a chain of any
 * length needs little stack. */
#include "core.h"

enum { MAX_DEPTH = 16 };

_Atomic(uint32_t (*)(void)) pobj_tracker;

pobj_type pobj_plain_type = {.spec = {.name = "pyobjpreserve.Object", .size = sizeof(pobj_object)}};

static _Thread_local struct dying {
    unsigned depth;
    pobj_object *waiting;
} dying;

static pobj_field *declared_field(pobj_object *object, size_t index)
{
    return (pobj_field *)((char *)object + object->type->spec.fields[index].offset);
}

pobj_object *pobj_allocate(const pobj_type *type, size_t size)
{
    pobj_object *object = pobj_alloc(size);
    if (!object)
        return NULL;
    /* Two steps, or the compiler makes a calloc of it, which skips glibc's per-thread cache. */
    *object = (pobj_object){.word = 1 + POBJ_WEAK_ONE, .type = type};
    if (size > sizeof *object)
        memset(object + 1, 0, size - sizeof *object);
    uint32_t (*tracker)(void) = atomic_load(&pobj_tracker);
    if (POBJ_UNLIKELY(tracker))
        object->site = tracker();
    return object;
}

void pobj_publish(pobj_object *object, void *wrapper, uint32_t flags)
{
    if (wrapper) { /* relaxed: the registry's lock publishes them */
        atomic_store_explicit(&object->wrapper, wrapper, memory_order_relaxed);
        atomic_store_explicit(&object->word, atomic_load(&object->word) | POBJ_WRAPPED,
                              memory_order_relaxed);
    }
    const pobj_type *type = object->type;
    pobj_register(object, flags | (type->field_count || type->visit ? POBJ_LINKED : 0));
}

static void drop_edge(pobj_field *field, const char *label, int64_t index, void *arg)
{
    (void)label, (void)index, (void)arg;
    pobj_edge_drop(*field);
}

pobj_object *pobj_construct(const pobj_type *type)
{
    pobj_object *object = pobj_allocate(type, type->spec.size);
    if (!object)
        return NULL;
    for (size_t i = 0; i < type->field_count; i++)
        if (type->spec.fields[i].weak)
            declared_field(object, i)->private_ = POBJ_WEAK_TAG;
    if (type->spec.init && type->spec.init(object) != 0) {
        pobj_visit(object, drop_edge, NULL);
        free(object);
        return NULL;
    }
    return object;
}

pobj_object *pobj_new(const pobj_type *type)
{
    pobj_object *object = type ? pobj_construct(type) : NULL;
    if (object)
        pobj_publish(object, NULL, 0);
    return object;
}

void pobj_visit_own(pobj_object *object, pobj_visitor visitor, void *arg)
{
    const pobj_type *type = object->type;
    for (size_t i = 0; i < type->field_count; i++)
        visitor(declared_field(object, i), type->spec.fields[i].name, -1, arg);
    if (type->visit)
        type->visit(object, visitor, arg);
}

void pobj_visit(pobj_object *object, pobj_visitor visitor, void *arg)
{
    pobj_visit_own(object, visitor, arg);
    if (object->keyed)
        pobj_keyed_visit(object, visitor, arg);
}

static void finish(pobj_object *object)
{
    uint32_t flags = atomic_load(&object->flags);
    if ((flags & POBJ_HOSTED) && !pobj_host_attached()) {
        pobj_defer(object);
        return;
    }
    void *baggage = atomic_load(&object->wrapper);
    if (baggage)
        pobj_host_unpin(baggage);
    const pobj_type *type = object->type;
    if (type->spec.destroy)
        type->spec.destroy(object);
    if (flags & POBJ_LINKED) {
        pobj_visit(object, drop_edge, NULL);
        if (object->keyed)
            free(object->keyed);
    }
    if (type->dispose)
        type->dispose(object);
    pobj_unregister(object);
    /* With no weak references and no registry entry, nothing else can know the address. */
    if (atomic_load(&object->word) == POBJ_WEAK_ONE)
        free(object);
    else
        pobj_weak_release(object);
}

POBJ_APART void pobj_destroy(pobj_object *object)
{
    struct dying *state = &dying;
    if (state->depth >= MAX_DEPTH) {
        object->next = state->waiting;
        state->waiting = object;
        return;
    }
    state->depth++;
    finish(object);
    while (state->depth == 1 && (object = state->waiting)) {
        state->waiting = object->next;
        finish(object);
    }
    state->depth--;
}
