/* The private interface of the core. It knows C11 and POSIX threads; the interpreter (the "host")
 * is reached only through the pobj_host hooks.
 *
 * Atomics are sequentially consistent unless they say otherwise.
 * Lock order: a registry shard, then one object. Nothing waits for the host under either. */
#ifndef POBJ_CORE_H
#define POBJ_CORE_H

#define POBJ_BUILDING
#include "../include/pyobjpreserve.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define POBJ_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define POBJ_COLD __attribute__((cold, noinline))
/* A path that the benchmarks time: everything that it calls is inlined, up to a POBJ_APART. */
#define POBJ_HOT __attribute__((flatten))
#define POBJ_APART __attribute__((noinline))

/* A test build (tests/runtime/hooks.c) can stop a thread at a named point and fail allocations. */
#ifdef POBJ_TESTING
void pobj_test_pause(const char *point);
bool pobj_test_allocation_fails(void);
#define POBJ_PAUSE(point) pobj_test_pause(point)
#define POBJ_ALLOCATION_FAILS() pobj_test_allocation_fails()
#else
#define POBJ_PAUSE(point) ((void)0)
#define POBJ_ALLOCATION_FAILS() false
#endif

/* ---- The count word ---- */

#define POBJ_WEAK_ONE ((uint64_t)1 << 32)
#define POBJ_WRAPPED ((uint64_t)1 << 63)
#define POBJ_STRONG(word) ((uint32_t)(word))
#define POBJ_WEAK(word) ((uint32_t)((word) >> 32) & 0x7fffffffu)
/* The gap below each true maximum absorbs increments that race with the one that aborts. */
#define POBJ_STRONG_LIMIT 0xffff0000u
#define POBJ_WEAK_LIMIT 0x7fff0000u

/* Whether the wrapper's is the only strong reference, so that one more crosses 1->2. */
static inline bool pobj_wrapper_only(uint64_t word)
{
    return (word & POBJ_WRAPPED) && POBJ_STRONG(word) == 1;
}

/* ---- Objects and types ---- */

enum {
    POBJ_MIRRORED = 1 << 0,  /* the current collection's mirror holds a reference */
    POBJ_TOUCHED = 1 << 1,   /* native code used it since it was mirrored */
    POBJ_CONDEMNED = 1 << 2, /* a collection found it to be garbage: upgrades fail */
    POBJ_LINKED = 1 << 3,    /* in the registry's list of objects that may have edges */
    POBJ_QUEUED = 1 << 4,    /* in the deferred queue */
    POBJ_HOSTED = 1 << 5,    /* holds host references: destroy it on an attached thread */
    POBJ_SHARD_SHIFT = 16,
};

typedef _Atomic uint32_t pobj_lock;

struct pobj_object {
    _Atomic uint64_t word;
    const pobj_type *type;
    /* Set once, under the lock. When the wrapper dies, what it left for destruction to drop. */
    _Atomic(void *) wrapper;
    pobj_lock lock;
    _Atomic uint32_t flags;
    _Atomic(void *) weakref;     /* the host's weak reference to the wrapper; see weak.c */
    struct pobj_keyed *keyed;    /* fields declared in Python */
    pobj_object *next;           /* in the deferred queue, or a thread's list of the dead */
    pobj_object *older, *newer;  /* in the registry */
    uint32_t mirror_index, site; /* site: see pobj_tracker */
};
_Static_assert(sizeof(pobj_object) == 80, "the public header promises this size");

/* Called for each edge. label and index (-1 for none) name it; a NULL label means index is a key. */
typedef void (*pobj_visitor)(pobj_field *field, const char *label, int64_t index, void *arg);

struct pobj_type {
    pobj_type_spec spec;
    size_t field_count;
    void (*visit)(pobj_object *, pobj_visitor, void *); /* edges beyond spec.fields */
    void (*dispose)(pobj_object *);                     /* runs once the edges are released */
    bool uncounted;                                     /* left out of pobj_live_count() */
    bool private_fields;                                /* not attributes of the Python class */
    _Atomic(void *) host_class;
    pobj_type *next;
};

extern pobj_type pobj_plain_type, pobj_list_type;

/* ---- The host: whoever links the core defines these, so that the linker can inline them ---- */

bool pobj_host_attached(void);
/* Increfs the wrapper, attaching if it must. False once the host has exited. */
bool pobj_host_pin(void *wrapper);
/* Attached. Decrefs the wrapper, or any other host object. */
void pobj_host_unpin(void *wrapper);
/* Attached. Sets object->weakref, if memory allows. */
void pobj_host_make_weakref(pobj_object *object);
/* Adds a strong reference by way of object->weakref, attaching if it must. */
bool pobj_host_revive(pobj_object *object);
/* Whether the running collection has found a mirrored object to be garbage. May attach. */
bool pobj_host_condemned(pobj_object *object);
/* The deferred queue has work. Must not wait for the interpreter. */
void pobj_host_wake(void);

/* When set, gives each new object its site. */
extern _Atomic(uint32_t (*)(void)) pobj_tracker;

/* ---- lock.c ---- */

extern _Atomic uint32_t pobj_fork_epoch;
void pobj_lock_contended(pobj_lock *lock);
/* Makes the core safe across fork(). Call it once; 0 on success. */
int pobj_watch_forks(void);

static inline __attribute__((always_inline)) void pobj_lock_take(pobj_lock *lock)
{
    uint32_t unlocked = 0;
    /* Relaxed: the epoch changes only in a child that has one thread. */
    uint32_t epoch = atomic_load_explicit(&pobj_fork_epoch, memory_order_relaxed);
    if (POBJ_UNLIKELY(!atomic_compare_exchange_strong(lock, &unlocked, epoch)))
        pobj_lock_contended(lock);
}

static inline void pobj_lock_drop(pobj_lock *lock)
{
    atomic_store_explicit(lock, 0, memory_order_release); /* pairs with pobj_lock_take */
}

/* Keeps two writes under a lock in order, for a child of fork() that takes the lock over. */
#define POBJ_FORK_ORDER() atomic_thread_fence(memory_order_release)
#ifdef __SANITIZE_THREAD__ /* which has no fences */
#undef POBJ_FORK_ORDER
#define POBJ_FORK_ORDER() atomic_signal_fence(memory_order_release)
#endif

/* ---- count.c ---- */

POBJ_COLD _Noreturn void pobj_fatal(const char *what, const pobj_object *object);
/* Publishes a wrapper that already carries the pin, unless another won; the caller owns a
 * reference. Returns the object's one wrapper. */
void *pobj_adopt(pobj_object *object, void *wrapper);
/* The wrapper is being freed: gives up its reference. Takes over baggage, a host reference or
 * NULL, and drops it where the stack is shallow. */
void pobj_disown(pobj_object *object, void *baggage);
/* Adds a strong reference unless the object is dead or that would cross 1->2. Returns the word it
 * saw: see pobj_shareable. */
uint64_t pobj_try_retain(pobj_object *object);

static inline bool pobj_shareable(uint64_t word)
{
    return POBJ_STRONG(word) != 0 && !pobj_wrapper_only(word);
}

/* Every route to a strong reference ends here, after its atomic step. Returns the flags. */
static inline __attribute__((always_inline)) uint32_t pobj_touch(pobj_object *object)
{
    uint32_t flags = atomic_load(&object->flags);
    if (POBJ_UNLIKELY((flags & (POBJ_MIRRORED | POBJ_TOUCHED)) == POBJ_MIRRORED))
        return atomic_fetch_or(&object->flags, POBJ_TOUCHED);
    return flags;
}

/* ---- weak.c ---- */

/* Adds a weak reference, given another. Safe under a lock. */
void pobj_weak_copy(pobj_object *object);

/* ---- object.c ---- */

static inline void *pobj_alloc(size_t size) { return POBJ_ALLOCATION_FAILS() ? NULL : malloc(size); }

static inline void *pobj_alloc_zeroed(size_t count, size_t size)
{
    return POBJ_ALLOCATION_FAILS() ? NULL : calloc(count, size);
}

/* Makes room for more items in a malloc'd array whose indexes fit in 32 bits. On failure the array
 * is as it was. */
static inline bool pobj_reserve(void **items, size_t *capacity, size_t used, size_t more,
                                size_t item_size)
{
    if (used + more <= *capacity)
        return true;
    size_t larger = 2 * used + more + 16;
    void *block =
        larger >= UINT32_MAX || POBJ_ALLOCATION_FAILS() ? NULL : realloc(*items, larger * item_size);
    if (block) {
        *items = block;
        *capacity = larger;
    }
    return block;
}

/* A zeroed object of size bytes that no other thread can see yet, so that plain writes can fill it
 * in. It must go to pobj_publish, or free(). */
pobj_object *pobj_allocate(const pobj_type *type, size_t size);
/* Registers an allocated object, with one strong reference: the wrapper's, if one is given. */
void pobj_publish(pobj_object *object, void *wrapper, uint32_t flags);
/* pobj_allocate, then the type's own initialisation. */
pobj_object *pobj_construct(const pobj_type *type);
/* The strong count has reached zero. */
void pobj_destroy(pobj_object *object);
/* Visits every edge. The caller holds the lock, or knows that nothing else changes the object. */
void pobj_visit(pobj_object *object, pobj_visitor visitor, void *arg);
/* The same for the edges of its native type only, without the keyed ones. */
void pobj_visit_own(pobj_object *object, pobj_visitor visitor, void *arg);

/* ---- type.c ---- */

/* Adds a type of the library's own to those that pobj_type_find knows. */
void pobj_type_enlist(pobj_type *type);

/* ---- field.c ---- */

/* A field is a pointer whose low bit says "weak". */
#define POBJ_WEAK_TAG ((uintptr_t)1)

static inline pobj_object *pobj_target(pobj_field edge)
{
    return (pobj_object *)(edge.private_ & ~POBJ_WEAK_TAG);
}

static inline bool pobj_is_weak(pobj_field edge) { return edge.private_ & POBJ_WEAK_TAG; }

/* An edge that takes over a strong reference. */
static inline pobj_field pobj_edge_of(pobj_object *owned) { return (pobj_field){(uintptr_t)owned}; }

/* A new edge to value, which may be NULL. Not under a lock. */
pobj_field pobj_edge_new(pobj_object *value, bool weak);
/* Under the owner's lock: a second edge to the same target. */
pobj_field pobj_edge_copy(pobj_field edge);
/* Under the owner's lock: puts edge in field and hands over the old one. */
pobj_field pobj_edge_swap(pobj_field *field, pobj_field edge);
/* Not under a lock: turns an edge into an owned reference, or NULL. */
pobj_object *pobj_edge_open(pobj_field edge);

/* Not under a lock. */
static inline void pobj_edge_drop(pobj_field edge)
{
    if (pobj_is_weak(edge))
        pobj_weak_release(pobj_target(edge));
    else if (edge.private_)
        pobj_release(pobj_target(edge));
}

/* Empties every field of an object that the collector has found to be garbage. */
void pobj_clear(pobj_object *object);

/* ---- keyed.c: fields that an object gains at run time; a key is not zero ---- */

/* Under the owner's lock. NULL if the key was never stored. */
pobj_field *pobj_keyed_find(pobj_object *owner, uint64_t key);
int pobj_keyed_store(pobj_object *owner, uint64_t key, pobj_object *value, bool weak);
void pobj_keyed_visit(pobj_object *owner, pobj_visitor visitor, void *arg);
/* Not under a lock. Removes all the fields in one step, then releases them. */
void pobj_keyed_clear(pobj_object *owner);

/* ---- list.c ---- */

/* A malloc'd array of owned references to the items at one moment. NULL if memory ran out. */
pobj_object **pobj_list_items(pobj_object *list, size_t *count);
/* Replaces all items in one step. A status. */
int pobj_list_assign(pobj_object *list, pobj_object *const *items, size_t count);

/* ---- registry.c ---- */

void pobj_register(pobj_object *object, uint32_t flags);
void pobj_unregister(pobj_object *object);
/* Call before an object that started without edges gets one. */
void pobj_link(pobj_object *object);
/* Offers each object, or each linked one, to seize(), which runs under a shard's lock and says
 * whether it took a reference. Appends those to the malloc'd *seized. A status; what was seized
 * before a failure is in the array. */
int pobj_registry_scan(bool linked_only, bool (*seize)(pobj_object *), pobj_object ***seized,
                       size_t *count);
void pobj_registry_lock_all(bool take);

/* ---- deferred.c ---- */

/* Hands an attached thread the caller's strong reference or, at count zero, the destruction. */
void pobj_defer(pobj_object *object);
bool pobj_deferred_pending(void);
/* Attached. Carries out what was deferred before the call, while proceed() holds. Returns a ticket
 * for pobj_deferred_settled. */
uint64_t pobj_deferred_run(bool (*proceed)(void));
/* Whether other threads have finished all the entries before the ticket that they had taken. */
bool pobj_deferred_settled(uint64_t ticket);
void pobj_deferred_lock(bool take);
void pobj_deferred_forget_threads(void);

#endif
