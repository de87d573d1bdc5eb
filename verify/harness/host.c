/* A stand-in for the interpreter: counted objects and weakrefs to them, with no collector.
 *
 * It checks each hook's contract, and dawdles in the hooks, where the core's windows are. */
#include "harness.h"

#include <pthread.h>

struct host_object {
    _Atomic size_t refs;
    pobj_object *native; /* of a wrapper */
    host_object *baggage;
    /* A wrapper and its weakref point at each other until the wrapper dies. Under link_lock. */
    host_object *link;
    _Atomic bool has_weakref;
};

_Thread_local bool attached;
_Thread_local size_t waits;
_Atomic size_t host_objects, wakes;

static pthread_mutex_t link_lock = PTHREAD_MUTEX_INITIALIZER;

static bool attach(void)
{
    bool before = attached;
    waits += !before;
    attached = true;
    return before;
}

host_object *host_new(void)
{
    host_object *object = malloc(sizeof *object);
    CHECK(object);
    *object = (host_object){.refs = 1};
    COUNT(host_objects);
    return object;
}

static void host_free(host_object *object)
{
    atomic_fetch_sub_explicit(&host_objects, 1, memory_order_relaxed);
    free(object);
}

static void incref(host_object *object) { CHECK(COUNT(object->refs) > 0); }

static bool try_incref(host_object *object)
{
    size_t refs = atomic_load(&object->refs);
    while (refs && !atomic_compare_exchange_weak(&object->refs, &refs, refs + 1)) {
    }
    return refs != 0;
}

void pobj_host_unpin(void *pointer)
{
    host_object *object = pointer;
    CHECK(attached);
    dawdle();
    size_t before = atomic_fetch_sub(&object->refs, 1);
    CHECK(before > 0);
    if (before > 1)
        return;
    dawdle();
    if (object->has_weakref) {
        pthread_mutex_lock(&link_lock);
        object->link->link = NULL;
        pthread_mutex_unlock(&link_lock);
        pobj_host_unpin(object->link);
    }
    if (object->native) {
        CHECK(POBJ_STRONG(pobj_word(object->native)) == 1); /* G1: no native owner is left */
        pobj_disown(object->native, object->baggage);
    }
    host_free(object);
}

bool pobj_host_pin(void *wrapper)
{
    bool before = attach();
    dawdle();
    incref(wrapper);
    attached = before;
    return true;
}

void pobj_host_make_weakref(pobj_object *object)
{
    CHECK(attached);
    host_object *wrapper = atomic_load(&object->wrapper);
    pthread_mutex_lock(&link_lock);
    if (!wrapper->link) {
        wrapper->link = host_new();
        wrapper->link->link = wrapper;
        wrapper->has_weakref = true;
    }
    host_object *weakref = wrapper->link;
    incref(weakref);
    pthread_mutex_unlock(&link_lock);
    void *none = NULL;
    if (!atomic_compare_exchange_strong(&object->weakref, &none, weakref))
        pobj_host_unpin(weakref);
    dawdle();
}

bool pobj_host_revive(pobj_object *object)
{
    bool before = attach();
    dawdle();
    pobj_lock_take(&object->lock);
    host_object *weakref = atomic_load(&object->weakref), *wrapper = NULL;
    if (weakref)
        incref(weakref);
    pobj_lock_drop(&object->lock);
    if (weakref) {
        pthread_mutex_lock(&link_lock);
        if (weakref->link && try_incref(weakref->link))
            wrapper = weakref->link;
        pthread_mutex_unlock(&link_lock);
        pobj_host_unpin(weakref);
    }
    if (wrapper) {
        pobj_retain(object);
        pobj_host_unpin(wrapper);
    }
    attached = before;
    return wrapper != NULL;
}

bool pobj_host_attached(void) { return attached; }
void pobj_host_wake(void) { COUNT(wakes); }

void pobj_host_run(void (*hook)(pobj_object *), pobj_object *object, bool detached)
{
    bool before = attached;
    attached = before && !detached;
    hook(object);
    attached = before;
}

static bool always(void) { return true; }

bool pobj_host_condemned(pobj_object *object)
{
    pobj_fatal("asked for the collector's verdict, and there is no collector", object);
}

host_object *wrap(pobj_object *object)
{
    host_object *wrapper;
    if (pobj_word(object) & POBJ_WRAPPED) {
        CHECK(wrapper = atomic_load(&object->wrapper));
    } else {
        host_object *fresh = host_new();
        fresh->native = object;
        dawdle();
        bool was_attached = attached; /* the programs also make wrappers on detached threads */
        attached = true;
        wrapper = pobj_adopt(object, fresh);
        attached = was_attached;
        if (wrapper != fresh)
            host_free(fresh);
    }
    incref(wrapper);
    return wrapper;
}

void decref(host_object *object)
{
    bool before = attach();
    pobj_host_unpin(object);
    attached = before;
}

uint64_t drain(void)
{
    bool before = attach();
    uint64_t ticket = pobj_deferred_run(always);
    attached = before;
    return ticket;
}

pobj_object *native_of(host_object *wrapper)
{
    CHECK(refcount(wrapper) > 0);
    return wrapper->native;
}

size_t refcount(host_object *object)
{
    return atomic_load_explicit(&object->refs, memory_order_relaxed);
}

void set_baggage(host_object *wrapper, host_object *baggage) { wrapper->baggage = baggage; }

pobj_object *node_maybe_wrapped(size_t value)
{
    pobj_object *object = node_new(value);
    if (random_below(2))
        decref(wrap(object));
    return object;
}

bool seize(pobj_object *object)
{
    uint64_t word = pobj_try_retain(object);
    if (!pobj_wrapper_only(word))
        return pobj_shareable(word);
    pobj_lock_take(&object->lock);
    host_object *wrapper = pobj_word(object) & POBJ_WRAPPED ? atomic_load(&object->wrapper) : NULL;
    bool alive = wrapper && try_incref(wrapper);
    pobj_lock_drop(&object->lock);
    if (alive) {
        pobj_retain(object);
        pobj_host_unpin(wrapper);
    }
    return alive;
}
