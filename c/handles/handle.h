/* The native side of a Handle, which every floor of this folder shares. Python's side is reached
 * through `helpers`, and c/python calls in through the hooks that handles_setup() sets. Everything
 * in this folder needs an attached thread.
 *
 * A handle is born with its wrapper. Whoever has a use of a handle also holds its wrapper. */
#ifndef POBJ_HANDLE_H
#define POBJ_HANDLE_H

#include "../python/runtime.h"

/* The state is these bits, and above them the number of uses: one for being open, and one for each
 * borrow, view and declared call. */
enum {
    HANDLE_CLAIMED = 1 << 0,   /* a thread is giving it its pointer, or has */
    HANDLE_READY = 1 << 1,     /* it has its pointer */
    HANDLE_CLOSED = 1 << 2,    /* no new use may begin */
    HANDLE_DUE = 1 << 3,       /* one thread has taken on its free, or has left it to another */
    HANDLE_FREED = 1 << 4,     /* that is done */
    HANDLE_ASKED = 1 << 5,     /* an owner has called its close method */
    HANDLE_HELD_OFF = 1 << 6,  /* it is counted in handles_held_off */
    HANDLE_UNREACHED = 1 << 7, /* by any call or open holder: see rings.c */
    HANDLE_CONSUMED = 1 << 8,  /* a call has closed it in order to consume it */
    HANDLE_SEARCHED = 1 << 9,  /* no ring through it is left to be found */
    HANDLE_USE = 1 << 10,
};

/* The items of a class's __handle__ tuple: see _handles/_handle.py. */
enum {
    KIND_FAMILY,
    KIND_FREE,
    KIND_RETAIN,
    KIND_THREADS,
    KIND_FREE_IS_DECLARED, /* so it takes the handle, and not the pointer */
    KIND_FREE_IS_FOREIGN,  /* so it runs no Python code but callbacks */
    KIND_VOID_POINTER,     /* ctypes.c_void_p if free or retain may need it, else None */
    KIND_SIZE
};

enum { THREADS_EXCLUSIVE, THREADS_SHARED, THREADS_CREATOR };

typedef struct handle {
    union {
        pobj_object head;
        pobj_held held;
    };
    pobj_field owner;
    pobj_field kept; /* a RefSet of what the library goes on using: see _handles/_kept.py */
    _Atomic uint64_t state;

    /* These do not change once it is ready. */
    uintptr_t address;
    PyObject *pointer, *kind;
    struct handle *top;      /* the last of its chain of owners */
    struct handle *tree;     /* the handle that has its lock, or NULL */
    struct creator *creator; /* the one thread that may call on it, or NULL */
    uint32_t epoch;          /* the fork epoch in which it was made */
    uint8_t form;            /* of the pointer */
    bool is_found;           /* made for a pointer that the library only showed */
    bool is_part;            /* never freed, whatever its class says */

    /* The lock of a tree, if this handle has one: see tree.c. */
    uint8_t rank;
    _Atomic uint64_t lock_word;
    struct handle *joined, *left;
    _Atomic size_t joiners;

    _Atomic uint32_t closed_epoch; /* in which close() closed it, or zero */
    _Atomic uint64_t freed_by;     /* the thread that has begun its free, or zero */
    _Atomic uint64_t ring;         /* see rings.c */
    _Atomic(PyObject *) last_call; /* the name of a declared function, which is never freed */
    _Atomic size_t owned_count;
    struct handle *next_left;     /* while it is due and left to another thread */
    struct handle *next_in_table; /* under the shard's lock */
    /* Under its own lock. */
    PyObject *watch; /* a weakref to the wrapper, which the collector clears in garbage */
    struct Borrow *borrows;
    struct handle *first_owned; /* of those that have not been freed */
    /* Under the owner's lock. */
    struct handle *next_sibling, **link_to_self;
} handle;

static inline bool is_handle(PyObject *value)
{
    return is_wrapper(value) && (native_of(value)->type->options & POBJ_HANDLE);
}

static inline handle *as_handle(PyObject *wrapper) { return (handle *)native_of(wrapper); }

static inline PyObject *wrapper_of(handle *self) { return atomic_load(&self->head.wrapper); }

static inline bool is_open(handle *self)
{
    return (atomic_load(&self->state) & (HANDLE_READY | HANDLE_CLOSED)) == HANDLE_READY;
}

/* Closed and without a use, so that only other handles can hold off its free. */
static inline bool is_idle(uint64_t state)
{
    return state < HANDLE_USE && (state & (HANDLE_CLOSED | HANDLE_DUE)) == HANDLE_CLOSED;
}

/* The mirror marks edges under the lock, so that is taken even though this one never changes. */
static inline handle *owner_of(handle *self)
{
    if (self->top == self)
        return NULL;
    pobj_lock_take(&self->head.lock);
    handle *owner = (handle *)pobj_target(self->owner);
    pobj_lock_drop(&self->head.lock);
    return owner;
}

/* These two under the owner's lock. */
static inline void join_siblings(handle *self, handle *owner)
{
    if ((self->next_sibling = owner->first_owned))
        self->next_sibling->link_to_self = &self->next_sibling;
    *(self->link_to_self = &owner->first_owned) = self;
}

static inline void leave_siblings(handle *self)
{
    if ((*self->link_to_self = self->next_sibling))
        self->next_sibling->link_to_self = self->link_to_self;
}

static inline PyObject *kind_item(PyObject *kind, int index)
{
    return PyTuple_GET_ITEM(kind, index);
}

static inline bool has_free(handle *self)
{
    return !self->is_part && kind_item(self->kind, KIND_FREE) != Py_None;
}

/* Its memory belongs to an owner, and so outlives the handle. */
static inline bool is_inside_owner(handle *self)
{
    return self->is_found && !has_free(self) && self->top != self;
}

/* The nearest handle that frees memory, from this one up through its owners; or else the last. */
static inline handle *nearest_with_free(handle *self)
{
    while (!has_free(self) && self->top != self)
        self = owner_of(self);
    return self;
}

/* A shared handle takes no lock, but it has the one of its parts. */
static inline handle *lock_of(handle *self) { return self->tree ? self->tree : self; }

static inline bool is_counted(PyObject *kind) { return kind_item(kind, KIND_RETAIN) != Py_None; }

static inline bool is_inherited(handle *self)
{
    return self->epoch != atomic_load(&pobj_fork_epoch);
}

#endif
