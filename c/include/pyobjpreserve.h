/* The C interface of pyobjpreserve. Compiles as C11 and C++17, with or without Python.h.
 *
 * Call pobj_import() once while your module initialises (a cffi module does so by itself). A
 * program with no Python defines POBJ_STANDALONE instead, and compiles the library's sources in.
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

#if defined(POBJ_BUILDING) || defined(POBJ_STANDALONE)
#define POBJ_API extern
#else
#define POBJ_API static inline
#endif

#ifndef POBJ_BUILDING
/* The first member of every native type. Its size never changes. */
struct pobj_object {
    uint64_t private_[10];
};
#endif

struct _object;     /* PyObject */
struct _typeobject; /* PyTypeObject */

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
 * Object in it, so pass what you load through pobj_cast(). The collector sees fields, lists, sets
 * and what a visit hook reports; a cycle through a reference kept anywhere else is never freed. */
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
    /* Optional. Runs once, on any thread, before the fields are released. Those that led round a
     * cycle are already empty. It must not retain or wrap self. */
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

/* ---- Types described by slots ---- */

/* How an edge holds its target, and what Python sees of a field or a member. */
enum {
    POBJ_STRONG_EDGE = 0,
    POBJ_WEAK_EDGE = 1,
    POBJ_OWNER_EDGE =
        2,             /* strong, and never cut: the target outlives the object, even in a cycle */
    POBJ_READONLY = 4, /* Python can read it, but only C can store to it */
    POBJ_HIDDEN = 8,   /* not an attribute at all */
    POBJ_BOXED = 16    /* holds a box, and Python reads and stores what is inside */
};

/* The options of a type. */
enum {
    POBJ_MADE_IN_C = 1,        /* calling the class, or that of a derived type, is a TypeError */
    POBJ_DESTROY_DETACHED = 2, /* the destroy hook runs detached, so it may wait for a lock */
    POBJ_DESTROY_ATTACHED = 4 /* the hooks run attached; a detached release leaves them for later */
};

/* The kinds of slot. Write slots with the macros at the end of this file. */
enum {
    POBJ_SLOT_END = 0,
    POBJ_SLOT_BASE = 1,
    POBJ_SLOT_MODULE = 2,
    POBJ_SLOT_OPTIONS = 3,
    POBJ_SLOT_INIT = 4,
    POBJ_SLOT_DESTROY = 5,
    POBJ_SLOT_VISIT = 6,
    POBJ_SLOT_DISPOSE = 7,
    POBJ_SLOT_EDGE = 8,
    POBJ_SLOT_MEMBER = 9,
    POBJ_SLOT_METHODS = 10,
    POBJ_SLOT_GETSETS = 11
};

/* One fact about a type. Later versions add kinds; the struct itself never changes. */
typedef struct pobj_slot {
    int kind;
    int flags;
    const char *name;
    size_t offset;
    int dtype;
    const void *data;
    void (*function)(void);
} pobj_slot;

/* A visit hook calls this for each of its edges. The label, a string that is never freed, and the
 * index (-1 for none) name the edge in the debugging tools. */
typedef void (*pobj_visitor)(pobj_field *edge, const char *label, int64_t index, void *arg);

/* Like pobj_type_declare(), from slots that end with POBJ_SLOTS_END. On failure *why, unless why is
 * NULL, is a sentence that gives the cause. */
POBJ_API const pobj_type *pobj_type_define(const char *name, size_t size, const pobj_slot *slots,
                                           const char **why);
/* The object itself if it is of that type, or of one derived from it; else NULL. */
POBJ_API pobj_object *pobj_cast(pobj_object *object, const pobj_type *type);
/* Like pobj_new(), with extra zeroed bytes behind the struct. */
POBJ_API pobj_object *pobj_new_sized(const pobj_type *type, size_t extra);
/* A zeroed object on which no hook has run and which nothing else can see, or NULL. Fill it in,
 * without retaining or wrapping it, then give it to one of the next two functions. */
POBJ_API pobj_object *pobj_allocate(const pobj_type *type, size_t extra);
/* Makes an allocated object an ordinary one, which you own. */
POBJ_API void pobj_publish(pobj_object *object);
/* Frees an allocated object and releases its declared fields. No hook runs. NULL is ignored. */
POBJ_API void pobj_discard(pobj_object *object);
/* POBJ_DESTROY_ATTACHED for this object alone, which has come to hold a Python reference. It may be
 * called under the lock, and on an allocated object. */
POBJ_API void pobj_mark_hosted(pobj_object *object);

/* ---- Edges in your own arrays and maps, and changing several things in one step ---- */

/* Takes the object's spin lock, which covers its edges and members. While you hold it, use only
 * plain memory, malloc() and the calls marked "under the lock". */
POBJ_API void pobj_object_lock(pobj_object *object);
/* Releases that lock. */
POBJ_API void pobj_object_unlock(pobj_object *object);
/* A new edge of that kind (POBJ_STRONG_EDGE, POBJ_WEAK_EDGE or POBJ_OWNER_EDGE) to value, which may
 * be NULL. An edge is moved, not copied, by assignment. A zeroed one is empty. */
POBJ_API pobj_field pobj_edge_new(pobj_object *value, int kind);
/* A strong edge that takes over an owned reference, or NULL. It may be called under the lock. */
POBJ_API pobj_field pobj_edge_adopt(pobj_object *owned);
/* Under the lock. A second edge to the same target. */
POBJ_API pobj_field pobj_edge_copy(pobj_field edge);
/* Under the lock. Puts edge in *place and hands you the old one. Every edge that leaves an object
 * must leave this way; moving one about inside its object needs only the lock. */
POBJ_API pobj_field pobj_edge_swap(pobj_field *place, pobj_field edge);
/* Under the lock, or for an edge that is yours. Borrowed; if the edge is weak, only to compare. */
POBJ_API pobj_object *pobj_edge_target(pobj_field edge);
/* Turns an edge that is yours into an owned reference, or NULL. May wait if it is weak. */
POBJ_API pobj_object *pobj_edge_open(pobj_field edge);
/* Releases an edge that is yours. */
POBJ_API void pobj_edge_drop(pobj_field edge);

/* ---- Fields: each call is atomic; `field` is a declared field of `owner` ---- */

/* Owned, or NULL if the field is empty or its weak target is gone. May wait if the field is weak.
 */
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

/* ---- Sets, by identity: each call is atomic ---- */

/* Owned, or NULL if memory ran out. Wraps as RefSet. */
POBJ_API pobj_object *pobj_set_new(void);
/* 1 if item was added, 0 if it was there already, or an error status. */
POBJ_API int pobj_set_add(pobj_object *set, pobj_object *item);
/* 1 if item was removed and released, 0 if it was not there, or an error status. */
POBJ_API int pobj_set_discard(pobj_object *set, pobj_object *item);
/* 1, 0 or an error status. */
POBJ_API int pobj_set_contains(pobj_object *set, pobj_object *item);
/* The number of items, or POBJ_ERR_TYPE. */
POBJ_API ptrdiff_t pobj_set_size(pobj_object *set);
/* Owned. A new list of the items at one moment, in no particular order. NULL on failure. */
POBJ_API pobj_object *pobj_set_items(pobj_object *set);
/* Removes and releases every item. A status. */
POBJ_API int pobj_set_clear(pobj_object *set);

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
/* Tells autograd that the bytes have changed, so that a backward pass which saved them fails. Call
 * it after writing, and before as well if another thread may be using them. A status. */
POBJ_API int pobj_storage_mark_written(pobj_object *storage);
/* Owned. A tensor over storage, starting offset bytes in. strides are in bytes; NULL means C order.
 * NULL if an argument is invalid, an element would lie outside the storage, or memory ran out. */
POBJ_API pobj_object *pobj_tensor_new(pobj_object *storage, int dtype, int ndim,
                                      const int64_t *shape, const int64_t *strides, size_t offset);
/* Fills view, whose storage you then own. A status; on failure view->storage is NULL. */
POBJ_API int pobj_tensor_read(pobj_object *tensor, pobj_tensor_view *view);
/* The bytes that such elements cover, counted from the first element: *low <= 0 <= *high. 1, or 0
 * if that overflows. */
POBJ_API int pobj_extent(size_t itemsize, int ndim, const int64_t *shape, const int64_t *strides,
                         int64_t *low, int64_t *high);

/* The version of the C API that the library serves. */
POBJ_API unsigned pobj_api_version(void);

/* cdef-end */

/* ---- Python objects: attached ---- */

#ifndef POBJ_STANDALONE
/* Owned. NULL with TypeError if this is not an Object. */
POBJ_API pobj_object *pobj_unwrap(struct _object *wrapper);
/* A new reference to the object's one wrapper, or NULL with an exception. May import a module. */
POBJ_API struct _object *pobj_wrap(pobj_object *object);
/* Owned. NULL with TypeError unless the object is of that type, or of one derived from it. */
POBJ_API pobj_object *pobj_unwrap_as(struct _object *wrapper, const pobj_type *type);
/* The same, but borrowed from the wrapper, and so at no cost. For `self` in a method. */
POBJ_API pobj_object *pobj_borrow_as(struct _object *wrapper, const pobj_type *type);
/* Owned. A box: a native object that holds any Python object, where the collector sees it. Any
 * thread can keep and release it like another object. NULL with an exception. */
POBJ_API pobj_object *pobj_box_new(struct _object *value);
/* A new reference to what the box holds. NULL with TypeError if this is not a box, or with
 * ReferenceError if the collector has emptied it, which only a destructor can see. */
POBJ_API struct _object *pobj_box_get(pobj_object *box);
/* Like pobj_borrow_as(), but NULL comes with no exception. */
POBJ_API pobj_object *pobj_borrow_if(struct _object *value, const pobj_type *type);
/* Publishes an allocated object and gives its wrapper, which has the only reference. It is cheaper
 * than publishing, wrapping and releasing. NULL with an exception; the object is then destroyed. */
POBJ_API struct _object *pobj_wrap_new(pobj_object *allocated);
/* Borrowed. The tp_base for a static type of yours that needs slots, such as the buffer protocol.
 * Such a type adds no members; a class derives from it and from Object. */
POBJ_API struct _typeobject *pobj_wrapper_base(void);
/* Call it before making objects in a loop, with no lock held. If freeing has fallen behind, it
 * holds the caller back, and may detach. */
POBJ_API void pobj_pace(void);
/* Lets whichever thread drops a Python object last free it at once, if this thread created it. */
POBJ_API void pobj_free_promptly(struct _object *value);
/* Keeps a Python object for the life of the process, where possible with no counting at all. */
POBJ_API void pobj_keep_forever(struct _object *value);
/* 1 if the caller's is the only reference to a Python object, also after pobj_free_promptly(). */
POBJ_API int pobj_is_unique(struct _object *value);
/* Any thread. Never 0, and different in a child of fork(). A lock that holds this number lets a
 * child see that its holder is gone. */
POBJ_API uint32_t pobj_fork_number(void);
#endif

/* ---- Macros ---- */

/* Entries of pobj_type_spec.fields, and its terminator. */
#define POBJ_FIELD(type, member) {#member, offsetof(type, member), 0, 0}
#define POBJ_WEAK_FIELD(type, member) {#member, offsetof(type, member), 1, 0}
#define POBJ_READONLY_FIELD(type, member) {#member, offsetof(type, member), 0, 1}
#define POBJ_FIELDS_END {NULL, 0, 0, 0}

/* Slots. The conditional makes the compiler check the hook's signature. */
#define POBJ_SLOT_HOOK_(kind, signature, hook)                                                     \
    {kind, 0, NULL, 0, 0, NULL, (void (*)(void))(1 ? (hook) : (signature)0)}
/* The struct begins with that of another type, whose edges, members and hooks it inherits. */
#define POBJ_BASE(type) {POBJ_SLOT_BASE, 0, NULL, 0, 0, type, NULL}
#define POBJ_MODULE(name) {POBJ_SLOT_MODULE, 0, name, 0, 0, NULL, NULL}
#define POBJ_OPTIONS(options) {POBJ_SLOT_OPTIONS, options, NULL, 0, 0, NULL, NULL}
/* These two are as in pobj_type_spec. A base is initialised first, and destroyed last. */
#define POBJ_INIT(hook) POBJ_SLOT_HOOK_(POBJ_SLOT_INIT, int (*)(pobj_object *), hook)
#define POBJ_DESTROY(hook) POBJ_SLOT_HOOK_(POBJ_SLOT_DESTROY, void (*)(pobj_object *), hook)
/* Reports each edge that is not a declared field, once. It runs on any thread, under the object's
 * lock. The visitor may empty an edge of garbage, and releases every edge at destruction. */
#define POBJ_VISIT(hook)                                                                           \
    POBJ_SLOT_HOOK_(POBJ_SLOT_VISIT, void (*)(pobj_object *, pobj_visitor, void *), hook)
/* Runs last, once the edges are released: the place to free the memory that held them. */
#define POBJ_DISPOSE(hook) POBJ_SLOT_HOOK_(POBJ_SLOT_DISPOSE, void (*)(pobj_object *), hook)
/* A pobj_field. */
#define POBJ_EDGE(type, member, flags)                                                             \
    {POBJ_SLOT_EDGE, flags, #member, offsetof(type, member), 0, NULL, NULL}
/* A number, which Python reads and writes under the object's lock. dtype is POBJ_BOOL, one of the
 * integers, POBJ_FLOAT32 or POBJ_FLOAT64; flags is 0 or POBJ_READONLY. */
#define POBJ_MEMBER(type, member, dtype, flags)                                                    \
    {POBJ_SLOT_MEMBER, flags, #member, offsetof(type, member), dtype, NULL, NULL}
/* Static arrays of PyMethodDef and PyGetSetDef, for the Python class. */
#define POBJ_METHODS(array) {POBJ_SLOT_METHODS, 0, NULL, 0, 0, array, NULL}
#define POBJ_GETSETS(array) {POBJ_SLOT_GETSETS, 0, NULL, 0, 0, array, NULL}
#define POBJ_SLOTS_END {POBJ_SLOT_END, 0, NULL, 0, 0, NULL, NULL}

/* The bit of pobj_word() that says "has a PyObject". */
#define POBJ_WRAPPED ((uint64_t)1 << 63)

#define POBJ_API_VERSION 3

#ifndef POBJ_STANDALONE
#include "pyobjpreserve_table.h" /* defines pobj_import() and the functions above */
#endif

#ifdef __cplusplus
}
#endif

#endif
