/* What pyobjpreserve.tensor needs beyond the stable C API: how storages and tensors lie in memory,
 * and room in each for its own state. All of it may change in any release, so a module that
 * includes it imports only with the very version that it was built against. C11 only.
 *
 * Include Python.h first, and call pobj_import_unstable() in place of pobj_import(). */
#ifndef PYOBJPRESERVE_UNSTABLE_H
#define PYOBJPRESERVE_UNSTABLE_H

#include "pyobjpreserve.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#define POBJ_VERSION "0.3.0"

/* ---- The layouts ----
 *
 * They buy speed. With pobj_tensor_read() and pobj_tensor_new() in their place, the benchmark's
 * x * y takes 7% more instructions, and its layer 4% more. */

typedef struct {
    pobj_object head;
    char *data;
    size_t nbytes;
    void *context;            /* the deleter's; if host_owned, a PyObject that owns the data */
    _Atomic uint32_t version; /* writes begun so far */
    bool readonly, host_owned, has_deleter;
} pobj_storage;

#define POBJ_MAX_STORAGE_BYTES (((size_t)1 << 48) - 1)

/* Where a tensor's elements lie in its storage. It never changes. */
typedef struct {
    uint64_t offset : 48, dtype : 8, ndim : 7, tagged : 1;
    int64_t dims[]; /* the shape, the strides and, if it is tagged, a word of the annex's owner */
} pobj_geometry;

static inline size_t pobj_geometry_size(size_t axes)
{
    return sizeof(pobj_geometry) + 2 * axes * sizeof(int64_t);
}

typedef struct {
    pobj_object head;
    pobj_field storage;
    _Atomic(pobj_geometry *) geometry; /* set once; NULL until Python's __init__ has run */
} pobj_tensor;

/* ---- The annex ----
 *
 * Zeroed bytes behind each of the two structs, which the runtime never reads. They buy a runtime
 * that knows nothing of what is built on it. A derived type would not do: C code makes tensors
 * before Python imports the layer above, and may compare their type with pobj_type_find()'s. So
 * the annex's owner must take all zeros for a valid state. */

enum { POBJ_STORAGE_ANNEX = 8, POBJ_TENSOR_ANNEX = 40 };

/* The hooks of a tensor's annex, which run as those of a type do. */
typedef struct {
    void (*init)(pobj_tensor *tensor);
    void (*visit)(pobj_tensor *tensor, pobj_visitor visitor, void *arg);
    void (*dispose)(pobj_tensor *tensor);
} pobj_annex;

#ifdef Py_PYTHON_H

#define POBJ_UNSTABLE_CAPSULE_NAME "pyobjpreserve._runtime._UNSTABLE_API"

typedef struct {
    const char *version; /* the one member that never moves */
    /* Takes the annexes for the life of the process. False if they have another owner. */
    bool (*claim_annex)(const pobj_annex *hooks);
} pobj_unstable_table;

#ifndef POBJ_BUILDING

/* Attached. The table, or NULL with an exception. */
static inline const pobj_unstable_table *pobj_import_unstable(void)
{
    const pobj_unstable_table *table =
        pobj_import() < 0 ? NULL : PyCapsule_Import(POBJ_UNSTABLE_CAPSULE_NAME, 0);
    if (!table || strcmp(table->version, POBJ_VERSION) == 0)
        return table;
    PyErr_Format(PyExc_ImportError,
                 "this module uses the unstable header of pyobjpreserve %s, but %s is installed: "
                 "rebuild the module",
                 POBJ_VERSION, table->version);
    return NULL;
}

#endif
#endif
#endif
