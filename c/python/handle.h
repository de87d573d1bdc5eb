/* The native side of a Handle, shared by handle.c (its life), handle_table.c (finding it by its
 * address) and handle_class.c (its methods). A handle is born with its wrapper. */
#ifndef POBJ_HANDLE_H
#define POBJ_HANDLE_H

#include "runtime.h"

/* The state is these bits, and above them the number of uses: one for being open, one for each
 * borrow, and one for each owned handle that has not been freed. The last use to end runs `free`.
 */
enum {
    HANDLE_CLAIMED = 1, /* a thread is giving it its pointer, or has */
    HANDLE_READY = 2,   /* it has its pointer, and the members below no longer change */
    HANDLE_CLOSED = 4,
    HANDLE_USE = 8,
};

/* The items of a class's __handle__ tuple. */
enum { KIND_FAMILY, KIND_FREE, KIND_RETAIN, KIND_SIZE };

typedef struct handle {
    pobj_object head;
    pobj_field owner;
    _Atomic uint64_t state;
    uintptr_t address;
    PyObject *pointer, *kind; /* the collector sees neither, so that it never clears them */
    struct handle *next_in_table;
    uint32_t fork_epoch; /* in which it entered the table */
    /* Under the owner's lock: the list of its handles that have not been freed. */
    struct handle *first_owned, *next_sibling, **link_to_self;
} handle;

extern pobj_type handle_type;

static inline bool handle_is_open(handle *self)
{
    return (atomic_load(&self->state) & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY;
}

static inline PyObject *family_of(PyObject *kind) { return PyTuple_GET_ITEM(kind, KIND_FAMILY); }

/* Whether a second handle of the same pointer would free it a second time. */
static inline bool is_sole_owner(PyObject *kind)
{
    return PyTuple_GET_ITEM(kind, KIND_FREE) != Py_None &&
           PyTuple_GET_ITEM(kind, KIND_RETAIN) == Py_None;
}

/* ---- handle.c. The caller holds the handle. ---- */

/* Adds a use, unless the handle is not open. */
bool handle_begin_use(handle *self);
/* May run `free`, its owners' too. */
void handle_end_use(handle *self);
/* Opens a handle that is in the table and has its wrapper. It takes over a use of its owner. */
void handle_open(handle *self, handle *owner);
/* Closes it and all that it owns. -1 with MemoryError if some of those remain open. */
int handle_close(handle *self);
/* Calls the kind's `free`, if it has one. An exception goes to the unraisable hook. */
void call_free(PyObject *kind, PyObject *pointer);

/* ---- handle_table.c ---- */

/* A new reference to the wrapper of the open handle, or NULL. */
PyObject *table_find(PyObject *family, uintptr_t address);
/* Enters a handle that has its address and kind. 1 if it did. 0 if an open handle has the address,
 * and *rival is then a new reference to its wrapper. -1 with an exception. */
int table_enter(handle *self, PyObject **rival);
/* Does nothing if it is not there. */
void table_remove(handle *self);

#endif
