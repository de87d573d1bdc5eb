/* Floor 2: storages and tensors with what autograd keeps in them, and their NumPy arrays. */
#ifndef POBJ_AUTOGRAD_TENSORS_H
#define POBJ_AUTOGRAD_TENSORS_H

#include "base.h"

/* ---- annex.c ---- */

typedef struct {
    union {
        pobj_object head;
        pobj_storage base;
    };
    _Atomic uint32_t rewrites; /* the writes that gave a tensor a new history */
    _Atomic uint16_t writer;   /* not zero during a write; only ever tried, never waited for */
    _Atomic bool of_parameter; /* the tensor that it was made for is a leaf that needs a gradient */
} graph_storage;

typedef struct {
    union {
        pobj_object head;
        pobj_tensor base;
    };
    moment made;
    /* The rest is under the lock, like the storage. */
    pobj_field grad;
    pobj_field grad_fn;         /* a graph node, or the leaf that this stands in for */
    uint32_t rewrites;          /* the storage's, when grad_fn last described the values */
    uint32_t output_index : 24; /* which output of grad_fn this is */
    bool requires_grad : 1;
    bool detached : 1;     /* shares a storage but, on purpose, not its history */
    bool guarded : 1;      /* a view through which no write can be recorded */
    bool accumulates : 1;  /* a .grad that backward made, and may add to */
    bool is_view : 1;      /* made on the storage of another tensor */
    bool stranded : 1;     /* a stopped buffer that a layer filled and returned */
    bool own_geometry : 1; /* in a block of its own, not behind this struct */
} graph_tensor;

extern const pobj_type *storage_type, *tensor_type;
int annex_setup(const pobj_unstable_table *runtime);

/* NULL until Python's __init__ has run. */
static inline pobj_geometry *geometry_of(graph_tensor *tensor)
{
    return atomic_load(&tensor->base.geometry);
}

/* Room is counted in axes. A layout takes that of one more. */
static inline uint8_t geometry_room(const pobj_geometry *geometry)
{
    return (uint8_t)(geometry->ndim + geometry->tagged);
}

/* Borrowed. The object that says how the tensor is distributed; NULL if it is plain. */
static inline PyObject *layout_of(const pobj_geometry *geometry)
{
    return geometry->tagged ? (PyObject *)(intptr_t)geometry->dims[2 * geometry->ndim] : NULL;
}

static inline void set_layout(pobj_geometry *geometry, PyObject *layout)
{
    if ((geometry->tagged = layout != NULL))
        geometry->dims[2 * geometry->ndim] = (intptr_t)layout;
}

/* ---- arrays.c ---- */

typedef union {
    pobj_geometry geometry;
    char room[sizeof(pobj_geometry) + 2 * (POBJ_MAX_DIMS + 1) * sizeof(int64_t)];
} geometry_buffer;

int arrays_setup(void);
/* Borrowed. */
PyArray_Descr *descr_of(int dtype);
/* Consumes a NumPy array or scalar, and gives an array. NULL passes through. */
PyArrayObject *as_array(PyObject *value);
/* -1 if a tensor cannot have the array's. */
int dtype_of(PyArrayObject *array);
/* Each gives an array in C order. */
PyObject *empty_like(PyArrayObject *array);
PyObject *copy_in_c_order(PyArrayObject *array);
/* Whether this is an array in C order, whose memory only the caller's one reference leads to. */
bool is_exclusive(PyObject *value);
/* Whether an array has the geometry's shape and dtype. */
bool array_fits(PyArrayObject *array, const pobj_geometry *geometry);
/* Fills in where the array lies in storage. The geometry has room for its axes. */
void describe_array(pobj_geometry *geometry, PyArrayObject *array, const graph_storage *storage);
bool storage_contains(const graph_storage *storage, PyArrayObject *array);
/* Owned. A storage that holds the array, which no code but ours may be able to reshape. */
graph_storage *storage_adopt(PyArrayObject *array);
/* The elements as an array, for our own code only. */
PyObject *array_of(graph_storage *storage, const pobj_geometry *geometry);
/* The elements as an array that refers to nothing but the Storage. */
PyObject *export_array(graph_storage *storage, const pobj_geometry *geometry, bool writable);
/* As users see it: global if the tensor is distributed. */
PyObject *shape_of(const pobj_geometry *geometry);
/* Compares those. -1 with an exception. */
int same_shape(const pobj_geometry *a, const pobj_geometry *b);
void copy_geometry(pobj_geometry *to, const pobj_geometry *from);

/* Borrowed. */
static inline PyObject *layout_or_none(const pobj_geometry *geometry)
{
    return layout_of(geometry) ? layout_of(geometry) : Py_None;
}

static inline bool is_floating(int dtype)
{
    dtype &= ~POBJ_SWAPPED;
    return dtype >= POBJ_FLOAT16 && dtype <= POBJ_LONGDOUBLE;
}

static inline bool is_complex(int dtype) { return (dtype & ~POBJ_SWAPPED) >= POBJ_COMPLEX64; }

/* ---- ufuncs.c ---- */

/* Places among a ufunc's inner loops, or -1. */
typedef struct {
    int float32, float64;
} small_loops;

int ufuncs_setup(void);
/* The function may be any callable. */
small_loops small_loops_of(PyObject *function);
/* function(*args), though an array with no axes may stand for NumPy's scalar. */
PyObject *call_on_arrays(PyObject *function, small_loops loops, PyObject *const *args,
                         size_t count);

/* ---- shape.c ---- */

extern PyTypeObject Shape_Type;
/* shape_of, as a Shape. */
PyObject *public_shape_of(const pobj_geometry *geometry);

/* ---- history.c: reading and making tensors ---- */

/* Where a gradient goes: one output of a node, or a leaf. */
typedef struct {
    pobj_object *target; /* NULL for nowhere */
    uint32_t index;
} origin;

enum { MAX_OUTPUTS = 1 << 24 };

/* A tensor at one moment. It owns storage and from.target. */
typedef struct {
    graph_tensor *tensor;
    const pobj_geometry *geometry;
    graph_storage *storage; /* NULL if released */
    origin from;
    uint32_t version, rewrites; /* the storage's */
    bool detached, guarded, stale;
} snapshot;

static inline graph_tensor *as_tensor(PyObject *value)
{
    return (graph_tensor *)pobj_borrow_if(value, tensor_type);
}

static inline bool is_tracked(graph_tensor *tensor)
{
    pobj_object_lock(&tensor->head);
    bool tracked = tensor->requires_grad;
    pobj_object_unlock(&tensor->head);
    return tracked;
}

/* NULL with an exception unless value is an initialised tensor. */
graph_tensor *checked_tensor(PyObject *value);
enum { WITH_DATA = 1, WITH_ORIGIN = 2, EVEN_IF_STALE = 4, EVEN_IF_STRANDED = 8 };
/* -1 with an exception if the data is wanted and released, or the history wanted and stale. */
int take_snapshot(PyObject *value, int wants, snapshot *shot);
void drop_snapshot(snapshot *shot);
/* array_of, for the data that a tensor has now. */
PyObject *array_of_tensor(PyObject *value);
/* The version to remember before reading data. A write in progress makes it one that is past. */
uint32_t settled_version(graph_storage *storage);
/* True if the caller now has the storage to itself, with that version counted up. Never waits. */
bool begin_write(graph_storage *storage, uint32_t version);
void end_write(graph_storage *storage);
/* An unpublished tensor that takes over storage, which may be NULL. */
graph_tensor *new_tensor(graph_storage *storage, const pobj_geometry *geometry);
/* An unpublished tensor of the array: on the storage of one of the operands if it lies there. */
graph_tensor *new_result(PyArrayObject *array, const snapshot *operands, size_t count, bool grad);
/* Marks an unpublished tensor as a view of source. */
void mark_view(graph_tensor *tensor, const snapshot *source, bool grad);
/* Publishes and wraps. NULL passes through. */
PyObject *finish_tensor(graph_tensor *tensor);
/* Takes over from.target. The caller locks a published tensor, and drops the edge it gets back. */
pobj_field put_origin(graph_tensor *tensor, origin from);
/* Does nothing unless the tensor is released. */
void refill(graph_tensor *tensor, graph_storage *storage);

#endif
