/* Storage and tensor objects. Nothing here needs the interpreter; what Python hangs on them is an
 * opaque host reference. */
#ifndef POBJ_TENSOR_H
#define POBJ_TENSOR_H

#include "../core/core.h"

typedef struct {
    pobj_object head;
    char *data;
    size_t nbytes;
    void *context;             /* the deleter's, or a host reference that owns the data */
    _Atomic uint32_t version;  /* in-place writes begun so far */
    _Atomic uint32_t rewrites; /* those among them that autograd recorded */
    pobj_lock writer;          /* taken during one; only ever tried, never waited for */
    bool readonly, host_owned;
    void (*deleter[])(void *data, void *context); /* one, unless it is host_owned */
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
    uint64_t serial;                   /* see pobj_next_serial */
    /* The rest is under the lock, like the fields. */
    uint32_t rewrites;          /* the storage's, when grad_fn last described the values */
    uint32_t output_index : 24; /* which output of grad_fn this is */
    bool requires_grad : 1;
    bool detached : 1;     /* shares a storage but, on purpose, not its history */
    bool guarded : 1;      /* a view through which no write can be recorded */
    bool accumulates : 1;  /* a .grad that backward made, and may add to */
    bool own_geometry : 1; /* in a block of its own, not behind this struct */
} pobj_tensor;

extern pobj_type pobj_storage_type, pobj_tensor_type;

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

/* 0 if dtype is not one. */
size_t pobj_itemsize(int dtype);
/* The bytes that elements cover, from the first element: low <= 0 <= high. False on overflow. */
bool pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
                 int64_t *low, int64_t *high);

/* A number that no other call gives: a thread in the high bits, and its count in the low ones. */
uint64_t pobj_next_serial(void);
enum { POBJ_SERIAL_BITS = 36 };

/* Whether the same thread drew both, `later` after `earlier`. */
static inline bool pobj_serial_follows(uint64_t later, uint64_t earlier)
{
    return later > earlier && !((later ^ earlier) >> POBJ_SERIAL_BITS);
}

/* An unpublished tensor with room for its geometry, which the caller fills in. */
pobj_tensor *pobj_tensor_allocate(int room);

#endif
