/* The strong count, and the pin that ties it to the wrapper.
 *
 * The wrapper owns one strong reference. While anything else owns one too, the object owns one
 * reference to the wrapper: the pin, taken on 1->2 and dropped on 2->1. Only a caller that holds
 * the wrapper can cross 1->2, so the wrapper is alive for the moment that the pin is late. */
#include "core.h"

#include <inttypes.h>
#include <stdio.h>

_Atomic bool pobj_sealed;
void (*pobj_watcher)(pobj_object *);

void pobj_fatal(const char *what, const pobj_object *object)
{
    fprintf(stderr, "pyobjpreserve: %s (object 0x%" PRIxPTR ")\n", what, (uintptr_t)object);
    abort();
}

void pobj_assertion_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "pyobjpreserve: assertion failed at %s:%d: %s\n", file, line, condition);
    abort();
}

static inline void check_increment(const pobj_object *object, uint64_t before)
{
    if (POBJ_UNLIKELY(POBJ_STRONG(before) - 1 >= POBJ_STRONG_LIMIT - 1))
        pobj_fatal(POBJ_STRONG(before) ? "strong count overflow" : "retain of a destroyed object",
                   object);
}

POBJ_HOT void pobj_retain(pobj_object *object)
{
    if (!object)
        return;
    uint64_t before = atomic_fetch_add(&object->word, 1);
    check_increment(object, before);
    POBJ_PAUSE("retain: counted");
    /* After exit there is no pinning. A leaked reference then keeps 2->1 from ever unpinning. */
    if (pobj_wrapper_only(before) && POBJ_UNLIKELY(!pobj_host_pin(atomic_load(&object->wrapper))))
        atomic_fetch_add(&object->word, 1);
}

uint64_t pobj_try_retain(pobj_object *object)
{
    uint64_t word = atomic_load(&object->word);
    while (pobj_shareable(word)) {
        check_increment(object, word);
        if (atomic_compare_exchange_weak(&object->word, &word, word + 1))
            break;
    }
    return word;
}

static POBJ_APART void before_release(pobj_object *object, uint32_t flags)
{
    /* The collector reads one count after another, and only detached threads run meanwhile. One
     * that moved on to an object that has been read must not vanish from one that has not. */
    if ((flags & POBJ_MIRRORED) && atomic_load(&pobj_sealed) && !pobj_host_attached())
        atomic_fetch_or(&object->flags, POBJ_TOUCHED);
    if ((flags & POBJ_WATCHED) && pobj_host_attached())
        pobj_watcher(object);
}

POBJ_HOT void pobj_release(pobj_object *object)
{
    if (!object)
        return;
    uint32_t flags = atomic_load(&object->flags);
    if (POBJ_UNLIKELY(flags & (POBJ_MIRRORED | POBJ_WATCHED)))
        before_release(object, flags);
    uint64_t word = atomic_load(&object->word);
    for (;;) {
        if (POBJ_UNLIKELY(!pobj_shareable(word)))
            pobj_fatal("strong count underflow", object);
        if ((word & POBJ_WRAPPED) && POBJ_STRONG(word) == 2) {
            if (!pobj_host_attached()) {
                pobj_defer(object);
                return;
            }
            /* From here on, an upgrade has only the weakref to go by. */
            if (POBJ_UNLIKELY(POBJ_WEAK(word) > 1) && !atomic_load(&object->weakref))
                pobj_host_make_weakref(object);
            void *wrapper = atomic_load(&object->wrapper);
            POBJ_PAUSE("release: about to cross");
            if (atomic_compare_exchange_weak(&object->word, &word, word - 1)) {
                POBJ_PAUSE("release: crossed");
                pobj_host_unpin(wrapper);
                return;
            }
        } else if (atomic_compare_exchange_weak(&object->word, &word, word - 1)) {
            if (POBJ_STRONG(word) == 1)
                pobj_destroy(object);
            return;
        }
    }
}

uint64_t pobj_word(const pobj_object *object) { return object ? atomic_load(&object->word) : 0; }

void *pobj_adopt(pobj_object *object, void *wrapper)
{
    POBJ_ASSERT_ATTACHED();
    pobj_lock_take(&object->lock);
    if (atomic_load(&object->word) & POBJ_WRAPPED) {
        wrapper = atomic_load(&object->wrapper);
    } else {
        /* Relaxed: the update of the word below publishes it. */
        atomic_store_explicit(&object->wrapper, wrapper, memory_order_relaxed);
        check_increment(object, atomic_fetch_add(&object->word, POBJ_WRAPPED + 1));
    }
    pobj_lock_drop(&object->lock);
    return wrapper;
}

void pobj_disown(pobj_object *object, void *baggage)
{
    POBJ_ASSERT_ATTACHED();
    POBJ_ASSERT(POBJ_PEEK(object->word) & POBJ_WRAPPED);
    /* Under the lock, so that whoever finds the flag set there may read the wrapper's memory.
     * Relaxed accesses are ordered by it. */
    pobj_lock_take(&object->lock);
    void *weakref = atomic_load_explicit(&object->weakref, memory_order_relaxed);
    atomic_store_explicit(&object->weakref, NULL, memory_order_relaxed);
    atomic_store_explicit(&object->wrapper, NULL, memory_order_relaxed);
    /* Only a retain that could not pin, after exit, leaves other references here. */
    bool last = POBJ_STRONG(atomic_fetch_sub(&object->word, POBJ_WRAPPED + 1)) == 1;
    pobj_lock_drop(&object->lock);
    if (weakref)
        pobj_host_unpin(weakref);
    if (!last)
        return;
    if (baggage) {
        atomic_store_explicit(&object->wrapper, baggage, memory_order_relaxed);
        atomic_fetch_or(&object->flags, POBJ_HOSTED);
    }
    pobj_destroy(object);
}
