/* The only file that knows how free-threaded CPython counts references.
 *
 * A count is biased to the thread that made the object. When another thread drops the last
 * reference, the object waits in a queue until its creator runs Python code again, which a blocked
 * thread may never do. An object whose count is "merged" has no such owner, so wrappers and large
 * buffers get a merged count from the start.
 *
 * That means writing header fields which are not public. It is done only on the versions that we
 * test, only if a self-test passes, and not if PYOBJPRESERVE_PROMPT_FREE=0. Without it everything
 * is still correct, only freed later.
 *
 * Two writes do not depend on that, as CPython has no call for them: refcount_retire's on every
 * free-threaded version, and on 3.13t the two that later became PyUnstable_EnableTryIncRef and
 * PyUnstable_TryIncRef. docs/platforms.md lists them all. */
#include "interpreter.h"

#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030F0000 && !defined(Py_REF_DEBUG)
#define KNOWN_HEADER 1
#define SHARED_ONE ((Py_ssize_t)1 << _Py_REF_SHARED_SHIFT)
#endif

static bool merging;

bool refcount_merges(void) { return merging; }

#ifdef KNOWN_HEADER
static void give_up_ownership(PyObject *object)
{
    _Py_atomic_store_uint32_relaxed(&object->ob_ref_local, 0);
    _Py_atomic_store_uintptr_relaxed(&object->ob_tid, 0);
}

static void note_free(PyObject *capsule) { *(bool *)PyCapsule_GetPointer(capsule, NULL) = true; }

static int self_test(void)
{
    static bool freed;
    PyObject *probe = PyCapsule_New(&freed, NULL, note_free);
    if (!probe)
        return -1;
    merging =
        _Py_IsOwnedByCurrentThread(probe) && probe->ob_ref_local == 1 && !probe->ob_ref_shared;
    refcount_unbias(probe);
    Py_INCREF(probe);
    bool counted =
        Py_REFCNT(probe) == 2 && probe->ob_ref_shared == (2 * SHARED_ONE | _Py_REF_MERGED);
    Py_DECREF(probe);
    counted = counted && !freed;
    Py_DECREF(probe);
    merging = merging && counted && freed;
    return 0;
}
#endif

int refcount_setup(void)
{
#ifdef KNOWN_HEADER
    const char *setting = getenv("PYOBJPRESERVE_PROMPT_FREE");
    if (!setting || strcmp(setting, "0") != 0)
        return self_test();
#endif
    return 0;
}

void refcount_prepare(PyObject *wrapper)
{
#ifdef KNOWN_HEADER
    if (merging) {
        give_up_ownership(wrapper);
        _Py_atomic_store_ssize_release(&wrapper->ob_ref_shared, SHARED_ONE | _Py_REF_MERGED);
        return;
    }
#endif
#if PY_VERSION_HEX >= 0x030E0000
    PyUnstable_EnableTryIncRef(wrapper);
#elif defined(Py_GIL_DISABLED)
    _Py_atomic_store_ssize_relaxed(&wrapper->ob_ref_shared, _Py_REF_MAYBE_WEAKREF);
#else
    (void)wrapper;
#endif
}

void refcount_retire(PyObject *wrapper)
{
#ifdef Py_GIL_DISABLED
    /* A lock-free reader may still have the address of what lay here before. It increfs whatever
     * has a count, sees its mistake and decrefs. So wait it out, and leave no count in freed
     * memory. */
    bool merged = !_Py_IsOwnedByCurrentThread(wrapper);
    Py_ssize_t ours = merged ? (1 << _Py_REF_SHARED_SHIFT) | _Py_REF_MERGED : _Py_REF_MAYBE_WEAKREF;
    for (Py_ssize_t seen = ours;
         !_Py_atomic_compare_exchange_ssize(&wrapper->ob_ref_shared, &seen, _Py_REF_MERGED);
         seen = ours)
        pobj_thread_yield();
    _Py_atomic_store_uint32_relaxed(&wrapper->ob_ref_local, 0);
    _Py_atomic_store_uintptr_relaxed(&wrapper->ob_tid, 0);
#else
    (void)wrapper;
#endif
}

bool refcount_is_frozen(PyObject *object)
{
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x03100000
    enum { FROZEN_BIT = 1 << 3 };
    /* The allocator keeps a freed object's page until every attached thread has moved on. */
    return object && (_Py_atomic_load_uint8_relaxed(&object->ob_gc_bits) & FROZEN_BIT);
#else
    (void)object;
    return false;
#endif
}

bool refcount_weakref_would_dangle(PyObject *object)
{
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX < 0x030E0000
    enum { UNREACHABLE_BIT = 1 << 2 };
    /* 3.13.5 has the fault, and 3.13.13 does not. */
    return Py_Version < 0x030D0D00 &&
           (_Py_atomic_load_uint8_relaxed(&object->ob_gc_bits) & UNREACHABLE_BIT);
#else
    (void)object;
    return false;
#endif
}

void refcount_unbias(PyObject *object)
{
#ifdef KNOWN_HEADER
    if (!merging || !_Py_IsOwnedByCurrentThread(object) || _Py_IsImmortal(object))
        return;
    Py_ssize_t local = object->ob_ref_local, seen = _Py_atomic_load_ssize(&object->ob_ref_shared);
    do {
        if ((seen & _Py_REF_SHARED_FLAG_MASK) == _Py_REF_QUEUED)
            return; /* the interpreter is about to merge it */
    } while (!_Py_atomic_compare_exchange_ssize(&object->ob_ref_shared, &seen,
                                                (seen + local * SHARED_ONE) | _Py_REF_MERGED));
    give_up_ownership(object);
#else
    (void)object;
#endif
}

void refcount_keep_forever(PyObject *object)
{
    Py_INCREF(object);
#if PY_VERSION_HEX >= 0x030E0000
    PyUnstable_Object_EnableDeferredRefcount(object); /* which only collected objects can have */
#endif
#ifdef KNOWN_HEADER
    /* Only an object that no other thread has counted yet. */
    if (merging && _Py_IsOwnedByCurrentThread(object) &&
        !_Py_atomic_load_ssize(&object->ob_ref_shared) && !PyObject_IS_GC(object)) {
        _Py_atomic_store_uint32_relaxed(&object->ob_ref_local, _Py_IMMORTAL_REFCNT_LOCAL);
        _Py_atomic_store_uintptr_relaxed(&object->ob_tid, 0);
    }
#endif
}

bool refcount_try_incref(PyObject *wrapper)
{
    POBJ_ASSERT_ATTACHED();
    /* Needed on the owning thread too: after __del__, a dying object still has an owner. */
    if (Py_REFCNT(wrapper) <= 0)
        return false;
#if PY_VERSION_HEX >= 0x030E0000
    return PyUnstable_TryIncRef(wrapper);
#else
#ifdef Py_GIL_DISABLED
    if (!_Py_IsOwnedByCurrentThread(wrapper) && !_Py_IsImmortal(wrapper)) {
        Py_ssize_t seen = _Py_atomic_load_ssize(&wrapper->ob_ref_shared);
        while (seen != 0 && seen != _Py_REF_MERGED)
            if (_Py_atomic_compare_exchange_ssize(&wrapper->ob_ref_shared, &seen,
                                                  seen + (1 << _Py_REF_SHARED_SHIFT)))
                return true;
        return false;
    }
#endif
    Py_INCREF(wrapper);
    return true;
#endif
}

bool refcount_weakref_is_dead(PyObject *weakref)
{
    /* PyWeakref_GetRef would leave a reference to drop. */
    return weakref && _Py_atomic_load_ptr(&((PyWeakReference *)weakref)->wr_object) == Py_None;
}

bool refcount_is_unique(PyObject *object)
{
#ifdef Py_GIL_DISABLED
    /* Another thread's half of the count could change between the two reads of Py_REFCNT. */
    if (!_Py_IsOwnedByCurrentThread(object) && _Py_atomic_load_uintptr_relaxed(&object->ob_tid))
        return false;
#endif
    return Py_REFCNT(object) == 1;
}

static POBJ_COLD bool attach_and_pin(PyObject *wrapper)
{
    attachment ticket;
    if (!attach(&ticket))
        return false;
    Py_INCREF(wrapper);
    detach(&ticket);
    return true;
}

bool pobj_host_pin(void *wrapper)
{
    if (POBJ_UNLIKELY(!is_attached()))
        return attach_and_pin(wrapper);
    Py_INCREF(wrapper);
    return true;
}

void pobj_host_unpin(void *wrapper)
{
    POBJ_ASSERT_ATTACHED();
#ifdef KNOWN_HEADER
    /* A merged count needs one addition, where Py_DECREF makes a call and a compare-and-swap. Once
     * set, the flag stays for as long as anyone holds a reference. */
    PyObject *object = wrapper;
    Py_ssize_t flags =
        _Py_atomic_load_ssize_relaxed(&object->ob_ref_shared) & _Py_REF_SHARED_FLAG_MASK;
    if (merging && flags == _Py_REF_MERGED && !_Py_IsImmortal(object)) {
        if (_Py_atomic_add_ssize(&object->ob_ref_shared, -SHARED_ONE) ==
            (SHARED_ONE | _Py_REF_MERGED))
            _Py_Dealloc(object);
        return;
    }
#endif
    Py_DECREF(wrapper);
}
