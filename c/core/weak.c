/* Weak references, and upgrading one to a strong reference.
 *
 * While native code owns the object, an upgrade is a compare-and-swap. Once only the wrapper does,
 * the wrapper may be dying or already condemned, and only the interpreter knows: the upgrade goes
 * through a host weakref. pobj_release makes that weakref just before 2->1 if weak references
 * exist, so objects that have none never pay for it. */
#include "core.h"

static void check_weak(const pobj_object *object, uint64_t before)
{
    if (POBJ_WEAK(before) == 0)
        pobj_fatal("weak retain of a freed object", object);
    if (POBJ_WEAK(before) >= POBJ_WEAK_LIMIT)
        pobj_fatal("weak count overflow", object);
}

void pobj_weak_copy(pobj_object *object)
{
    check_weak(object, atomic_fetch_add(&object->word, POBJ_WEAK_ONE));
}

POBJ_APART void pobj_weak_retain(pobj_object *object)
{
    if (!object)
        return;
    uint64_t word = atomic_load(&object->word);
    do {
        check_weak(object, word);
        if (pobj_wrapper_only(word) && POBJ_WEAK(word) == 1) {
            /* The first weak reference, borrowed from the wrapper: pass through 2->1. */
            pobj_retain(object);
            pobj_weak_copy(object);
            pobj_release(object);
            return;
        }
    } while (!atomic_compare_exchange_weak(&object->word, &word, word + POBJ_WEAK_ONE));
}

void pobj_weak_release(pobj_object *object)
{
    if (!object)
        return;
    uint64_t before = atomic_fetch_sub(&object->word, POBJ_WEAK_ONE);
    if (POBJ_WEAK(before) <= (POBJ_STRONG(before) ? 1u : 0u))
        pobj_fatal("weak count underflow", object);
    if (POBJ_WEAK(before) == 1)
        free(object);
}

static bool is_garbage(pobj_object *object)
{
    if ((atomic_load(&object->flags) & POBJ_MIRRORED) && pobj_host_condemned(object))
        return true;
    /* Read again: the collection may have ended since, leaving only this mark. */
    return atomic_load(&object->flags) & POBJ_CONDEMNED;
}

POBJ_APART pobj_object *pobj_upgrade(pobj_object *object)
{
    /* Asking first only spares known garbage a reference, which could pass for a resurrection. */
    if (!object || is_garbage(object))
        return NULL;
    POBJ_PAUSE("upgrade: asked");
    uint64_t word = pobj_try_retain(object);
    POBJ_PAUSE("upgrade: tried");
    if (POBJ_STRONG(word) == 0 || (pobj_wrapper_only(word) && !pobj_host_revive(object)))
        return NULL;
    /* Either the collector sees this reference, or it has already decided and the answer says so.
     */
    if (is_garbage(object)) {
        pobj_release(object);
        return NULL;
    }
    return object;
}
