/* The private interface of the core. It knows C11 and platform.h; the interpreter (the "host")
 * is reached only through the pobj_host hooks.
 *
 * Atomics are sequentially consistent unless they say otherwise.
 * Lock order: a registry shard, then one object. Nothing waits for the host under either. */
#ifndef POBJ_CORE_H
#define POBJ_CORE_H

#define POBJ_BUILDING
#include <pyobjpreserve.h>

#include "platform.h"

#include <stdatomic.h>
#include <string.h>

/* ---- Assertions ---- */

/* Checked in the test build and wherever POBJ_ASSERTIONS is defined, as ./dev verify does.
 * Elsewhere the condition is compiled and never evaluated. */
#if defined(POBJ_ASSERTIONS) || defined(POBJ_TESTING)
#define POBJ_ASSERT(condition)                                                                     \
    ((condition) ? (void)0 : pobj_assertion_failed(#condition, __FILE__, __LINE__))
#else
#define POBJ_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

POBJ_COLD _Noreturn void pobj_assertion_failed(const char *condition, const char *file, int line);

/* How an assertion reads an atomic. It must order nothing, or it could hide a race from the tools.
 */
#define POBJ_PEEK(atomic) atomic_load_explicit(&(atomic), memory_order_relaxed)
/* A lock does not record its holder, so this tells only that some thread has it. */
#define POBJ_ASSERT_LOCKED(lock) POBJ_ASSERT(POBJ_PEEK(lock) != 0)
#define POBJ_ASSERT_ATTACHED() POBJ_ASSERT(pobj_host_attached())

/* ---- The count word ---- */

#define POBJ_WEAK_ONE ((uint64_t)1 << 32)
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
    /* Only the collector's mirror sets these three, and clears them together. */
    POBJ_MIRRORED = 1 << 0, /* it has counted edges into the object */
    POBJ_PROXIED = 1 << 1,  /* it holds a strong reference, as the object had no wrapper */
    POBJ_CLEARED = 1 << 2,  /* the collector has called tp_clear */

    POBJ_TOUCHED = 1 << 3,   /* the mirror's count of edges cannot be trusted */
    POBJ_AGED = 1 << 4,      /* some mirror has had it */
    POBJ_CONDEMNED = 1 << 5, /* a collection found it to be garbage: upgrades fail */
    POBJ_LINKED = 1 << 6,    /* in the registry's list of objects that may have edges */
    POBJ_QUEUED = 1 << 7,    /* in the deferred queue */
    POBJ_HOSTED = 1 << 8,    /* holds host references: destroy it on an attached thread */
    POBJ_SHARD_SHIFT = 9,    /* six bits: its part of the registry */
    POBJ_WATCHED = 1 << 15,  /* pobj_watcher hears of each release */
    POBJ_KEY_SHIFT = 16,     /* the rest: the key of first_keyed, or zero */
};

struct pobj_object {
    _Atomic uint64_t word;
    const pobj_type *type;
    /* Set once, under the lock. When the wrapper dies, what it left for destruction to drop. */
    _Atomic(void *) wrapper;
    _Atomic uint32_t lock;
    _Atomic uint32_t flags;
    _Atomic(void *) weakref;    /* the host's weak reference to the wrapper; see weak.c */
    pobj_field first_keyed;     /* a field declared in Python, or a table of them; see keyed.c */
    pobj_object *next;          /* in the deferred queue, or a thread's list of the dead */
    pobj_object *older, *newer; /* in the registry */
    uint32_t mirror_index;
    _Atomic uint32_t site; /* see pobj_tracker */
};

enum { POBJ_HEAD_SIZE = 80 };
_Static_assert(sizeof(pobj_object) == POBJ_HEAD_SIZE, "the public header promises this size");

/* Zero, or the fork epoch in which it was taken. */
typedef _Atomic uint32_t pobj_lock;

static inline void pobj_lock_drop(pobj_lock *lock)
{
    atomic_store_explicit(lock, 0, memory_order_release); /* pairs with the swap that takes it */
}

/* An edge is a pointer with its kind in the low bits, and a mark that the collector leaves. */
#define POBJ_EDGE_KINDS (POBJ_WEAK_EDGE | POBJ_OWNER_EDGE)
#define POBJ_COUNTED_EDGE 4

static inline pobj_object *pobj_target(pobj_field edge)
{
    return (pobj_object *)(edge.private_ & ~(uintptr_t)(POBJ_EDGE_KINDS | POBJ_COUNTED_EDGE));
}

static inline bool pobj_is_weak(pobj_field edge) { return edge.private_ & POBJ_WEAK_EDGE; }

/* An edge that takes over a strong reference. */
static inline pobj_field pobj_edge_of(pobj_object *owned) { return (pobj_field){(uintptr_t)owned}; }

/* Options that only the library's own types have. */
enum {
    POBJ_UNCOUNTED = 1 << 16, /* left out of pobj_live_count() */
    POBJ_FINAL = 1 << 17,     /* cannot be a base */
    /* These two begin with a pobj_held. */
    POBJ_HANDLE = 1 << 18,
    POBJ_CONTAINER = 1 << 19,
};

struct pobj_type {
    const char *name, *module;
    size_t size;
    const pobj_type *base;
    int options;    /* its own, and POBJ_MADE_IN_C from a base */
    uint32_t flags; /* that each object starts with */
    /* Its own hooks. */
    int (*init)(pobj_object *);
    void (*destroy)(pobj_object *), (*dispose)(pobj_object *);
    void (*visit)(pobj_object *, pobj_visitor, void *);
    const pobj_slot *fields; /* the declared edges, with those of its bases */
    const pobj_slot *slots;  /* its own description */
    size_t field_count, slot_count;
    _Atomic(void *) host_class;
    pobj_type *next;
};

extern pobj_type pobj_plain_type, pobj_list_type, pobj_set_type, pobj_storage_type,
    pobj_tensor_type;

/* Every bit of the result depends on the address. */
static inline size_t pobj_hash_address(const void *address)
{
    uint64_t mixed = (uint64_t)(uintptr_t)address * 0x9e3779b97f4a7c15u;
    return (size_t)(mixed ^ mixed >> 32);
}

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
/* Runs a destroy or dispose hook with no error of the host's pending, and detached if asked. */
void pobj_host_run(void (*hook)(pobj_object *), pobj_object *object, bool detached);

/* Whether the collector has begun to read the counts of mirrored objects. */
extern _Atomic bool pobj_sealed;

/* When set, gives each new object its site. */
extern _Atomic(uint32_t (*)(void)) pobj_tracker;

/* Set before any object is POBJ_WATCHED. Called attached, with the reference still owned. */
extern void (*pobj_watcher)(pobj_object *object);

/* ---- lock.c ---- */

extern _Atomic uint32_t pobj_fork_epoch;
void pobj_lock_contended(pobj_lock *lock);
/* Makes the core safe across fork(), unless that is done already. 0 on success. */
int pobj_watch_forks(void);

POBJ_INLINE void pobj_lock_take(pobj_lock *lock)
{
    uint32_t unlocked = 0;
    /* Relaxed: the epoch changes only in a child that has one thread. */
    uint32_t epoch = atomic_load_explicit(&pobj_fork_epoch, memory_order_relaxed);
    if (POBJ_UNLIKELY(!atomic_compare_exchange_strong(lock, &unlocked, epoch)))
        pobj_lock_contended(lock);
}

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

/* Call before an edge leaves its object, other than by that object's destruction. If the mirror has
 * counted it, the reference could otherwise pass for that edge. Returns it as a fresh edge. */
POBJ_INLINE pobj_field pobj_edge_leaves(pobj_field edge)
{
    if (POBJ_UNLIKELY(edge.private_ & POBJ_COUNTED_EDGE)) {
        if (atomic_load(&pobj_target(edge)->flags) & POBJ_MIRRORED)
            atomic_fetch_or(&pobj_target(edge)->flags, POBJ_TOUCHED);
        edge.private_ &= ~(uintptr_t)POBJ_COUNTED_EDGE;
    }
    return edge;
}

/* ---- weak.c ---- */

/* Adds a weak reference, given another. Safe under a lock. */
void pobj_weak_copy(pobj_object *object);

/* ---- object.c ---- */

/* pobj_allocate, then the init hooks. */
pobj_object *pobj_construct(const pobj_type *type, size_t extra);
/* pobj_publish, but the one strong reference is the wrapper's. */
void pobj_publish_wrapped(pobj_object *object, void *wrapper);
void pobj_mark_hosted(pobj_object *object);
/* The strong count has reached zero. */
void pobj_destroy(pobj_object *object);
/* Visits every edge. The caller holds the lock, or knows that nothing else changes the object. */
void pobj_visit(pobj_object *object, pobj_visitor visitor, void *arg);

/* ---- type.c ---- */

/* Adds a type of the library's own to those that pobj_type_find knows. */
void pobj_type_enlist(pobj_type *type);

/* ---- keyed.c: fields that an object gains at run time; a key is not zero ---- */

/* The label of every such edge. Its index is the key. */
extern const char pobj_keyed_label[];
/* Under the owner's lock. NULL if the key was never stored. */
pobj_field *pobj_keyed_find(pobj_object *owner, uint64_t key);
int pobj_keyed_store(pobj_object *owner, uint64_t key, pobj_object *value, bool weak);
void pobj_keyed_visit(pobj_object *owner, pobj_visitor visitor, void *arg);
/* Frees the table, if there is one, once the fields are released. */
void pobj_keyed_dispose(pobj_object *owner);

/* ---- holders.c ---- */

typedef struct pobj_holders pobj_holders;

typedef struct {
    pobj_object head;
    pobj_holders *holders;
} pobj_held;

/* Zero before the first step. */
typedef struct {
    size_t generation, left;
} pobj_holder_cursor;

bool pobj_add_holder(pobj_held *held, pobj_object *holder);

/* Call before Python gives the holder a strong edge to the target. False if memory ran out. */
static inline bool pobj_note_edge(pobj_object *holder, pobj_object *target)
{
    const int either = POBJ_HANDLE | POBJ_CONTAINER;
    int from = holder->type->options & either, to = from && target ? target->type->options : 0;
    return !(to & either) || !((from | to) & POBJ_HANDLE) ||
           pobj_add_holder((pobj_held *)target, holder);
}

/* A weak reference to the next possible holder, newest first, or NULL. One may come twice. */
pobj_object *pobj_next_holder(pobj_held *held, pobj_holder_cursor *cursor);
/* Forgets a holder that will never matter again, if that takes no search. */
void pobj_drop_holder(pobj_held *held, pobj_object *holder);
/* For the object's destruction. */
void pobj_forget_holders(pobj_held *held);

/* ---- list.c ---- */

/* A malloc'd array of owned references to the items at one moment. NULL if memory ran out. */
pobj_object **pobj_list_items(pobj_object *list, size_t *count);
/* 1, 0 or POBJ_ERR_MEMORY, in constant time on average. */
int pobj_list_contains(pobj_object *list, const pobj_object *item);
/* Replaces all items in one step. A status. */
int pobj_list_assign(pobj_object *list, pobj_object *const *items, size_t count);

/* ---- set.c ---- */

/* As pobj_list_items. */
pobj_object **pobj_set_snapshot(pobj_object *set, size_t *count);
/* Replaces all items in one step. A status. */
int pobj_set_assign(pobj_object *set, pobj_object *const *items, size_t count);

/* ---- registry.c ---- */

void pobj_register(pobj_object *object);
/* The last step of destruction: unlists the object and drops its own weak reference. */
void pobj_unregister(pobj_object *object);
/* Call before an object that started without edges gets one. */
void pobj_link(pobj_object *object);
/* Offers each object to seize(), which runs under a shard's lock and says whether it took a
 * reference. Appends those to the malloc'd *seized. A status; what was seized before a failure is
 * in the array. */
int pobj_registry_scan(bool (*seize)(pobj_object *), pobj_object ***seized, size_t *count);
/* Shows each linked object, or only those linked since the last walk, to see(), until that returns
 * false. No lock is held, and the object may be dying or destroyed: only its memory is sure to be
 * valid. One walk at a time. */
bool pobj_registry_walk(bool young_only, bool (*see)(pobj_object *));
size_t pobj_linked_count(void);
void pobj_registry_lock_all(bool take);
void pobj_registry_forget_walk(void);

/* ---- deferred.c ---- */

/* Hands an attached thread the caller's strong reference or, at count zero, the destruction. */
void pobj_defer(pobj_object *object);
/* pobj_release of a wrapped object, but it runs no other code on an attached thread either. */
void pobj_release_later(pobj_object *object);
bool pobj_deferred_pending(void);
/* How many entries consumers have ever taken, and whether this thread is carrying one out. */
uint64_t pobj_deferred_begun(bool *by_this_thread);
/* The entries that no consumer has taken yet. It may be out of date at once. */
extern _Atomic size_t pobj_backlog;
/* For how many seconds there has been a backlog. */
double pobj_backlog_age(void);
/* Attached. Carries out what was deferred before the call, while proceed() holds. Returns a ticket
 * for pobj_deferred_settled. */
uint64_t pobj_deferred_run(bool (*proceed)(void));
/* Whether other threads have finished all the entries before the ticket that they had taken. */
bool pobj_deferred_settled(uint64_t ticket);
void pobj_deferred_lock(bool take);
void pobj_deferred_forget_threads(void);

#endif
