/* Creating and destroying objects.
 *
 * Destroying one object releases its edges, which can destroy the next. Past MAX_DEPTH nested
 * destructions the dead go on a list that the outermost call works through, so a chain of any
 * length needs little stack. */
#include "core.h"

enum { MAX_DEPTH = 16 };

_Atomic(uint32_t (*)(void)) pobj_tracker;

pobj_type pobj_plain_type = {.name = "pyobjpreserve.Object", .size = sizeof(pobj_object)};

static POBJ_THREAD_LOCAL struct dying {
    unsigned depth;
    pobj_object *waiting;
} dying;

static pobj_field *declared_field(pobj_object *object, size_t index)
{
    return (pobj_field *)((char *)object + object->type->fields[index].offset);
}

POBJ_HOT pobj_object *pobj_allocate(const pobj_type *type, size_t extra)
{
    if (!type || extra > PTRDIFF_MAX - type->size)
        return NULL;
    size_t size = type->size + extra;
    pobj_object *object = pobj_alloc(size);
    if (!object)
        return NULL;
    /* Two steps, or the compiler makes a calloc of it, which skips glibc's per-thread cache. */
    *object = (pobj_object){
        .word = 1 + POBJ_WEAK_ONE,
        .type = type,
        .flags = type->flags,
        .mirror_index = UINT32_MAX, /* or it could inherit the edges of what died at its address */
    };
    if (size > sizeof *object)
        memset(object + 1, 0, size - sizeof *object);
    uint32_t (*tracker)(void) = atomic_load(&pobj_tracker);
    if (POBJ_UNLIKELY(tracker))
        atomic_init(&object->site, tracker());
    return object;
}

POBJ_HOT void pobj_publish(pobj_object *object) { pobj_register(object); }

void pobj_publish_wrapped(pobj_object *object, void *wrapper)
{
    /* Relaxed: the registry's lock publishes them. */
    atomic_store_explicit(&object->wrapper, wrapper, memory_order_relaxed);
    atomic_store_explicit(&object->word, atomic_load(&object->word) | POBJ_WRAPPED,
                          memory_order_relaxed);
    pobj_register(object);
}

void pobj_mark_hosted(pobj_object *object) { atomic_fetch_or(&object->flags, POBJ_HOSTED); }

void pobj_discard(pobj_object *object)
{
    for (size_t i = 0; object && i < object->type->field_count; i++)
        pobj_edge_drop(*declared_field(object, i));
    free(object);
}

/* Emptied, so that a hook that runs later finds no edge to a freed object. */
static void drop_edge(pobj_field *field, const char *label, int64_t index, void *arg)
{
    (void)label, (void)index, (void)arg;
    pobj_field edge = *field;
    *field = pobj_edge_of(NULL);
    pobj_edge_drop(edge);
}

/* Undoes the initialisation of `first` and its bases, and releases every edge. */
static void take_apart(pobj_object *object, const pobj_type *first)
{
    for (const pobj_type *type = first; type; type = type->base)
        if (type->destroy)
            pobj_host_run(type->destroy, object, type->options & POBJ_DESTROY_DETACHED);
    if (atomic_load(&object->flags) & POBJ_LINKED) {
        pobj_visit(object, drop_edge, NULL);
        pobj_keyed_dispose(object);
    }
    for (const pobj_type *type = first; type; type = type->base)
        if (type->dispose)
            pobj_host_run(type->dispose, object, false);
}

/* Runs the init hooks, from the first base on. Returns the type whose hook failed, if any. */
static const pobj_type *initialise(pobj_object *object, const pobj_type *type)
{
    const pobj_type *failed = type->base ? initialise(object, type->base) : NULL;
    return failed ? failed : type->init && type->init(object) != 0 ? type : NULL;
}

pobj_object *pobj_construct(const pobj_type *type, size_t extra)
{
    pobj_object *object = pobj_allocate(type, extra);
    const pobj_type *failed =
        object && (type->init || type->base) ? initialise(object, type) : NULL;
    if (!failed)
        return object;
    take_apart(object, failed->base);
    free(object);
    return NULL;
}

pobj_object *pobj_new_sized(const pobj_type *type, size_t extra)
{
    pobj_object *object = pobj_construct(type, extra);
    if (object)
        pobj_publish(object);
    return object;
}

pobj_object *pobj_new(const pobj_type *type) { return pobj_new_sized(type, 0); }

void pobj_visit(pobj_object *object, pobj_visitor visitor, void *arg)
{
    const pobj_type *type = object->type;
    for (size_t i = 0; i < type->field_count; i++)
        visitor(declared_field(object, i), type->fields[i].name, -1, arg);
    for (; type; type = type->base)
        if (type->visit)
            type->visit(object, visitor, arg);
    if (object->first_keyed.private_)
        pobj_keyed_visit(object, visitor, arg);
}

static void finish(pobj_object *object)
{
    if ((atomic_load(&object->flags) & POBJ_HOSTED) && !pobj_host_attached()) {
        pobj_defer(object);
        return;
    }
    void *baggage = atomic_load(&object->wrapper);
    if (baggage)
        pobj_host_unpin(baggage);
    take_apart(object, object->type);
    pobj_unregister(object);
}

POBJ_APART void pobj_destroy(pobj_object *object)
{
    POBJ_ASSERT(POBJ_STRONG(POBJ_PEEK(object->word)) == 0);
    POBJ_ASSERT(!(POBJ_PEEK(object->flags) & (POBJ_MIRRORED | POBJ_QUEUED)));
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
