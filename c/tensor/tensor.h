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
    size_t offset;
    void *layout; /* host reference: how the tensor is distributed; NULL if it is plain */
    uint8_t dtype, ndim;
    int64_t dims[]; /* the shape, then the strides */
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

static inline size_t pobj_geometry_size(size_t ndim)
{
    return sizeof(pobj_geometry) + 2 * ndim * sizeof(int64_t);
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
pobj_tensor *pobj_tensor_allocate(int ndim);

#endif
