/* The C interface of pyobjpreserve. Compiles as C11 and C++17, with or without Python.h.
 *
 * Call pobj_import() once while your module initialises (a cffi module does so by itself).
 * Unless it says "attached", a function may be called from any thread, with or without a Python
 * thread state.
 *
 * "Owned" means that the caller must pobj_release() the result. Arguments are borrowed: the caller
 * keeps a reference to each during the call.
 *
 * "May wait" marks a call that can wait for the interpreter on a thread that is not attached to
 * it. Do not make one while holding a lock that a Python thread also takes. An argument that is
 * borrowed from a Python wrapper, with no native reference behind it, makes any call that keeps it
 * one that may wait; a reference that you own never does.
 */
#ifndef PYOBJPRESERVE_H
#define PYOBJPRESERVE_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef POBJ_BUILDING
#define POBJ_API extern
#else
#define POBJ_API static inline
/* The first member of every native type. Its size never changes. */
struct pobj_object {
    uint64_t private_[10];
};
#endif

struct _object; /* PyObject */

/* cdef-begin: pyobjpreserve.ffi declares everything from here to cdef-end. */

typedef struct pobj_object pobj_object;
typedef struct pobj_type pobj_type;

/* What the functions that return a status give. */
enum {
    POBJ_OK = 0,
    POBJ_ERR_MEMORY = -1,  /* out of memory; nothing changed */
    POBJ_ERR_TYPE = -2,    /* NULL, or an object of another type */
    POBJ_ERR_INDEX = -3,   /* no such item */
    POBJ_ERR_RELEASED = -4 /* the tensor has no data */
};

/* ---- References ---- */

/* Adds a strong reference. NULL is ignored. */
POBJ_API void pobj_retain(pobj_object *object);
/* Drops a strong reference; NULL is ignored. Never waits for the interpreter, but can run
 * destructors and, on an attached thread, Python finalizers. */
POBJ_API void pobj_release(pobj_object *object);
/* Adds a weak reference, given a strong or a weak one. It keeps the pointer valid for
 * pobj_upgrade(), pobj_word() and the two weak calls, and for nothing else. NULL is ignored. */
POBJ_API void pobj_weak_retain(pobj_object *object);
/* Drops a weak reference. NULL is ignored. */
POBJ_API void pobj_weak_release(pobj_object *object);
/* Owned, or NULL if the object is gone. The weak reference stays. May wait. */
POBJ_API pobj_object *pobj_upgrade(pobj_object *object);
/* The raw count word: strong in bits 0-31; weak in bits 32-62, plus one while the object lives;
 * "has a PyObject" in bit 63. NULL gives 0. */
POBJ_API uint64_t pobj_word(const pobj_object *object);
/* The number of native objects not yet destroyed. */
POBJ_API size_t pobj_live_count(void);

/* ---- Types ---- */

/* An edge to another object. Use it only through the pobj_field functions. Python can store any
 * Object in it, so check pobj_type_of() before you cast what you load. The collector sees fields
 * and lists; a cycle through a reference that is kept anywhere else is never freed. */
typedef struct pobj_field {
    uintptr_t private_;
} pobj_field;

typedef struct pobj_field_spec {
    const char *name; /* also the attribute of the Python class */
    size_t offset;
    int weak;
    int readonly; /* Python can read it, but only C can store to it */
} pobj_field_spec;

typedef struct pobj_type_spec {
    const char *name;              /* unique in the process, such as "jobqueue.Job" */
    size_t size;                   /* of the struct, whose first member is a pobj_object */
    const pobj_field_spec *fields; /* ended by a NULL name; or NULL */
    /* Optional. Runs on zeroed memory. It may store to self's fields, but must not retain, wrap or
     * share self. Nonzero fails the creation, and destroy does not run. */
    int (*init)(pobj_object *self);
    /* Optional. Runs once, on any thread, before the fields are released. They are already empty
     * if the object died in a cycle. It must not retain or wrap self. */
    void (*destroy)(pobj_object *self);
    /* Optional. The Python module that defines the class, imported if an object needs it first.
     * Without it, an object wrapped before its class exists is a plain Object for life. */
    const char *module;
} pobj_type_spec;

/* Declares a type for the life of the process, copying the spec. An equal spec gives the same type
 * again. NULL if the spec is invalid, the name is taken by another spec, or memory ran out. */
POBJ_API const pobj_type *pobj_type_declare(const pobj_type_spec *spec);
/* The type of that name, or NULL. */
POBJ_API const pobj_type *pobj_type_find(const char *name);
/* The object's type; NULL for NULL. */
POBJ_API const pobj_type *pobj_type_of(const pobj_object *object);
/* Owned, zeroed, and without a wrapper until one is asked for. NULL on failure. */
POBJ_API pobj_object *pobj_new(const pobj_type *type);

/* ---- Fields: each call is atomic; `field` is a declared field of `owner` ---- */

/* Owned, or NULL if the field is empty or its weak target is gone. May wait if the field is weak. */
POBJ_API pobj_object *pobj_field_load(pobj_object *owner, pobj_field *field);
/* Stores value, or NULL, and releases what was there. */
POBJ_API void pobj_field_store(pobj_object *owner, pobj_field *field, pobj_object *value);
/* Stores value, or NULL. The old value is returned owned. May wait if the field is weak. */
POBJ_API pobj_object *pobj_field_exchange(pobj_object *owner, pobj_field *field,
                                          pobj_object *value);
/* Stores value only if the field holds expected. 1 if it did, else 0. */
POBJ_API int pobj_field_compare_exchange(pobj_object *owner, pobj_field *field,
                                         pobj_object *expected, pobj_object *value);

/* ---- Lists: each call is atomic; a negative index counts from the end ---- */

/* Owned, or NULL if memory ran out. Wraps as RefList. */
POBJ_API pobj_object *pobj_list_new(void);
/* Adds item at the end. A status. */
POBJ_API int pobj_list_append(pobj_object *list, pobj_object *item);
/* The length, or POBJ_ERR_TYPE. */
POBJ_API ptrdiff_t pobj_list_size(pobj_object *list);
/* Owned, or NULL if there is no such item. */
POBJ_API pobj_object *pobj_list_get(pobj_object *list, ptrdiff_t index);
/* Replaces an item and releases the old one. A status. */
POBJ_API int pobj_list_set(pobj_object *list, ptrdiff_t index, pobj_object *item);
/* Removes an item, in constant time at either end. Owned, or NULL if there is no such item. */
POBJ_API pobj_object *pobj_list_pop(pobj_object *list, ptrdiff_t index);
/* Removes and releases every item. A status. */
POBJ_API int pobj_list_clear(pobj_object *list);

/* ---- Storages and tensors: none of these touches the interpreter ---- */

enum {
    POBJ_BOOL = 0,
    POBJ_INT8 = 1,
    POBJ_INT16 = 2,
    POBJ_INT32 = 3,
    POBJ_INT64 = 4,
    POBJ_UINT8 = 5,
    POBJ_UINT16 = 6,
    POBJ_UINT32 = 7,
    POBJ_UINT64 = 8,
    POBJ_FLOAT16 = 9,
    POBJ_FLOAT32 = 10,
    POBJ_FLOAT64 = 11,
    POBJ_LONGDOUBLE = 12,
    POBJ_COMPLEX64 = 13,
    POBJ_COMPLEX128 = 14,
    POBJ_SWAPPED = 128 /* added to one of the above: the bytes are in the other order */
};

enum { POBJ_MAX_DIMS = 64 };

typedef struct pobj_tensor_view {
    pobj_object *storage; /* owned: data is valid until you release it */
    void *data;           /* the element at index 0 of every axis */
    int dtype;
    int itemsize; /* in bytes */
    int readonly;
    int ndim;
    int64_t shape[POBJ_MAX_DIMS];
    int64_t strides[POBJ_MAX_DIMS]; /* in bytes */
} pobj_tensor_view;

/* Owned. A storage over your buffer; deleter, if not NULL, runs once on whichever thread drops it
 * last. NULL on failure, and the buffer is then still yours. */
POBJ_API pobj_object *pobj_storage_new(void *data, size_t nbytes,
                                       void (*deleter)(void *data, void *context), void *context);
/* The first byte; NULL if this is not a storage. */
POBJ_API void *pobj_storage_data(const pobj_object *storage);
/* The size in bytes; 0 if this is not a storage. */
POBJ_API size_t pobj_storage_size(const pobj_object *storage);
/* Owned. A tensor over storage, starting offset bytes in. strides are in bytes; NULL means C order.
 * NULL if an argument is invalid, an element would lie outside the storage, or memory ran out. */
POBJ_API pobj_object *pobj_tensor_new(pobj_object *storage, int dtype, int ndim,
                                      const int64_t *shape, const int64_t *strides, size_t offset);
/* Fills view, whose storage you then own. A status; on failure view->storage is NULL. */
POBJ_API int pobj_tensor_read(pobj_object *tensor, pobj_tensor_view *view);

/* cdef-end */

/* ---- Python objects: attached ---- */

/* Owned. NULL with TypeError if this is not an Object. */
POBJ_API pobj_object *pobj_unwrap(struct _object *wrapper);
/* A new reference to the object's one wrapper, or NULL with an exception. May import a module. */
POBJ_API struct _object *pobj_wrap(pobj_object *object);

/* Entries of pobj_type_spec.fields, and its terminator. */
#define POBJ_FIELD(type, member) {#member, offsetof(type, member), 0, 0}
#define POBJ_WEAK_FIELD(type, member) {#member, offsetof(type, member), 1, 0}
#define POBJ_READONLY_FIELD(type, member) {#member, offsetof(type, member), 0, 1}
#define POBJ_FIELDS_END {NULL, 0, 0, 0}

#include "pyobjpreserve_table.h" /* defines pobj_import() and the functions above */

#ifdef __cplusplus
}
#endif

#endif
