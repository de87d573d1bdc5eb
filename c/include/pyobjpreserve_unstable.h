/* What pyobjpreserve.tensor needs beyond the stable C API: the layout of tensors, and shortcuts for
 * its hottest paths. All of it may change in any release, so a module that includes it imports only
 * with the very version that it was built against. C11 only. Include Python.h first.
 *
 * Call pobj_import_unstable() in place of pobj_import(). */
#ifndef PYOBJPRESERVE_UNSTABLE_H
#define PYOBJPRESERVE_UNSTABLE_H

#include "pyobjpreserve.h"
#include "pyobjpreserve_compiler.h"

#include <stdatomic.h>
#include <string.h>

#define POBJ_VERSION "0.2.0"

/* ---- Memory ---- */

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

static inline void *pobj_alloc(size_t size)
{
    return POBJ_ALLOCATION_FAILS() ? NULL : malloc(size);
}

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
    void *block = larger >= UINT32_MAX || POBJ_ALLOCATION_FAILS()
                      ? NULL
                      : realloc(*items, larger * item_size);
    if (block) {
        *items = block;
        *capacity = larger;
    }
    return block;
}

/* ---- Objects, locks and edges ---- */

/* pobj_type_of(), for an object that is not NULL. */
static inline const pobj_type *pobj_exact_type(const pobj_object *object)
{
    return ((const pobj_type *const *)object)[1];
}

/* Zero, or the fork epoch in which it was taken. */
typedef _Atomic uint32_t pobj_lock;

static inline void pobj_lock_drop(pobj_lock *lock)
{
    atomic_store_explicit(lock, 0, memory_order_release); /* pairs with the swap that takes it */
}

/* Keeps two writes under a lock in order, for a child of fork() that takes the lock over. */
#define POBJ_FORK_ORDER() atomic_thread_fence(memory_order_release)
#ifdef __SANITIZE_THREAD__ /* which has no fences */
#undef POBJ_FORK_ORDER
#define POBJ_FORK_ORDER() atomic_signal_fence(memory_order_release)
#endif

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

/* ---- When something was made ---- */

typedef struct {
    uint64_t serial; /* no other moment has it: a thread in the high bits, its count in the low */
    double time;     /* zero for as long as only one thread has taken moments */
} pobj_moment;

enum { POBJ_SERIAL_BITS = 36 };

/* Whether the same thread drew both serials, `later` after `earlier`. */
static inline bool pobj_serial_follows(uint64_t later, uint64_t earlier)
{
    return later > earlier && !((later ^ earlier) >> POBJ_SERIAL_BITS);
}

/* Whichever threads took them. */
static inline bool pobj_moment_follows(pobj_moment later, pobj_moment earlier)
{
    return later.time > earlier.time || pobj_serial_follows(later.serial, earlier.serial);
}

/* ---- Storages and tensors ---- */

typedef struct {
    pobj_object head;
    char *data;
    size_t nbytes;
    void *context;             /* the deleter's, or a host reference that owns the data */
    _Atomic uint32_t version;  /* in-place writes begun so far */
    _Atomic uint32_t rewrites; /* those among them that autograd recorded */
    pobj_lock writer;          /* taken during one; only ever tried, never waited for */
    bool readonly, host_owned, has_deleter;
    _Atomic bool of_parameter; /* the tensor that it was made for is a leaf that needs a gradient */
    void (*deleter[])(void *data, void *context); /* one, if has_deleter */
} pobj_storage;

/* Where a tensor's elements lie in its storage. It never changes. */
typedef struct {
    uint64_t offset : 48, dtype : 8, ndim : 7, distributed : 1;
    int64_t dims[]; /* the shape, the strides and, if it is distributed, the layout */
} pobj_geometry;

typedef struct {
    pobj_object head;
    pobj_field storage, grad;
    pobj_field grad_fn;                /* a graph node, or the leaf that this stands in for */
    _Atomic(pobj_geometry *) geometry; /* set once; NULL until Python's __init__ has run */
    pobj_moment made;
    /* The rest is under the lock, like the fields. */
    uint32_t rewrites;          /* the storage's, when grad_fn last described the values */
    uint32_t output_index : 24; /* which output of grad_fn this is */
    bool requires_grad : 1;
    bool detached : 1;     /* shares a storage but, on purpose, not its history */
    bool guarded : 1;      /* a view through which no write can be recorded */
    bool accumulates : 1;  /* a .grad that backward made, and may add to */
    bool is_view : 1;      /* made on the storage of another tensor */
    bool stranded : 1;     /* a stopped buffer that a layer filled and returned */
    bool own_geometry : 1; /* in a block of its own, not behind this struct */
} pobj_tensor;

#define POBJ_MAX_STORAGE_BYTES (((size_t)1 << 48) - 1)

/* Room is counted in axes. A layout takes that of one more. */
static inline uint8_t pobj_geometry_room(const pobj_geometry *geometry)
{
    return (uint8_t)(geometry->ndim + geometry->distributed);
}

static inline size_t pobj_geometry_size(size_t room)
{
    return sizeof(pobj_geometry) + 2 * room * sizeof(int64_t);
}

/* A host reference that says how the tensor is distributed; NULL if it is plain. */
static inline void *pobj_layout(const pobj_geometry *geometry)
{
    return geometry->distributed ? (void *)(intptr_t)geometry->dims[2 * geometry->ndim] : NULL;
}

static inline void pobj_set_layout(pobj_geometry *geometry, void *layout)
{
    if ((geometry->distributed = layout != NULL))
        geometry->dims[2 * geometry->ndim] = (intptr_t)layout;
}

/* ---- The table: reach an entry as pobj_unstable->name ---- */

#ifdef Py_PYTHON_H

#define POBJ_UNSTABLE_CAPSULE_NAME "pyobjpreserve._runtime._UNSTABLE_API"

typedef struct {
    const char *version; /* the one member that never moves */
    const pobj_type *storage_type, *tensor_type;
    PyTypeObject *wrapper_type; /* the base of Object */
    _Atomic uint32_t *fork_epoch;

    /* 0 if dtype is not one. */
    size_t (*itemsize)(int dtype);
    /* The bytes that elements cover, from the first one: low <= 0 <= high. False on overflow. */
    bool (*extent)(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
                   int64_t *low, int64_t *high);
    pobj_moment (*now)(void);
    /* An unpublished tensor with room for its geometry, which the caller fills in. */
    pobj_tensor *(*tensor_allocate)(int room);
    /* POBJ_DESTROY_ATTACHED for this object alone: it holds a Python reference. */
    void (*mark_hosted)(pobj_object *object);

    /* The rest need an attached thread. */

    /* Publishes an allocated object together with its wrapper. Takes it over on failure too. */
    PyObject *(*wrap_newborn)(pobj_object *object);
    /* Wraps an owned reference and releases it. None for NULL. */
    PyObject *(*wrap_owned)(pobj_object *object);
    /* The field's value as a Python object. */
    PyObject *(*read_field)(pobj_object *owner, pobj_field *field);
    /* Lets whichever thread drops an object last free it, if this thread created it. */
    void (*unbias)(PyObject *object);
    /* Keeps an object for the life of the process, where possible with no counting at all. */
    void (*keep_forever)(PyObject *object);
    /* Whether the caller's is the only reference. */
    bool (*is_unique)(PyObject *object);
    /* Does a share of any freeing that has fallen behind, so it can run finalizers. Call it before
     * making objects. */
    void (*pace)(void);
} pobj_unstable_table;

/* How every wrapper begins. */
typedef struct {
    PyObject_HEAD
    pobj_object *native; /* owns the wrapper's strong reference; never NULL */
} pobj_wrapper;

static inline pobj_object *pobj_native_of(PyObject *wrapper)
{
    return ((pobj_wrapper *)wrapper)->native;
}

/* Cheaper than searching the MRO, and enough: a layout comes down the chain of tp_base. */
static inline bool pobj_has_layout(PyObject *value, PyTypeObject *base)
{
    PyTypeObject *cls = Py_TYPE(value);
    while (cls && cls != base)
        cls = cls->tp_base;
    return cls;
}

#ifndef POBJ_BUILDING

POBJ_PER_MODULE_ const pobj_unstable_table *pobj_unstable = NULL;

/* Attached. 0, or -1 with an exception. */
static inline int pobj_import_unstable(void)
{
    const pobj_unstable_table *table =
        pobj_import() < 0 ? NULL : PyCapsule_Import(POBJ_UNSTABLE_CAPSULE_NAME, 0);
    if (table && strcmp(table->version, POBJ_VERSION) == 0) {
        pobj_unstable = table;
        return 0;
    }
    if (table)
        PyErr_Format(PyExc_ImportError,
                     "this module uses the unstable header of pyobjpreserve %s, but %s is "
                     "installed: rebuild the module",
                     POBJ_VERSION, table->version);
    return -1;
}

#endif
#endif
#endif
