/* Floor 3 of the handles: closing one, and calling its `free` once, on a thread that may. */
#ifndef POBJ_FREEING_H
#define POBJ_FREEING_H

#include "relations.h"

/* ---- free.c ---- */

/* A thread that made handles with threads="creator". */
typedef struct creator {
    _Atomic size_t references;
    pobj_lock lock;
    _Atomic bool ended;
    _Atomic(handle *) left; /* written under the lock: frees that other threads have left to it */
} creator;

static inline bool is_on_its_thread(handle *self, thread *me)
{
    return !self->creator || self->creator == me->creator;
}

/* How a free comes about. NULL stands for a drop, a collection or the end of a use. */
typedef struct {
    PyObject *errors; /* NULL, or a list of what the frees have raised */
} closing;

/* Adds a use, unless the handle is not open. */
bool begin_use(handle *self);
/* Adds a use to a closed handle whose free is being held off, so that a call can let it go. */
bool begin_late_use(handle *self);
/* Whether that was the last use. The caller must then call settle(). */
static inline bool give_up_use(handle *self)
{
    POBJ_ASSERT(POBJ_PEEK(self->state) >= HANDLE_USE);
    return atomic_fetch_sub(&self->state, HANDLE_USE) < 2 * HANDLE_USE;
}
/* The two in one. May run `free`, and those that have waited for it. */
void end_use(handle *self, closing *how);
/* Frees the handle if nothing holds that off any more. */
void settle(handle *self, closing *how);
/* Closes and frees a handle whose wrapper has no reference and is untracked. The wrapper lives
 * again from then on, and the caller has a reference to it. */
void free_dropped(handle *self);
/* The pointer of a due handle is gone, with no call of `free`. */
void settle_consumed(handle *self);
/* Takes over an exception: for `how`, or else for the unraisable hook. */
void report_error(closing *how, PyObject *error, PyObject *culprit);
/* Frees a pointer that no handle has. */
void free_loose(PyObject *kind, PyObject *pointer);
/* Runs a list of frees that were left. `locked` says that this thread has their tree's lock. */
void run_left(handle *first, bool locked, closing *how);
/* Gives up one hold of a lock, after running the frees that have been left to it. */
void unlock_tree(handle *tree, thread *me, closing *how);
/* For pobj_watcher. */
void settle_released(pobj_object *object);

/* ---- close.c ---- */

/* Whether this call closed it, and so has the use that stood for its being open. */
bool mark_closed(handle *self, bool explicitly);
/* Closes it and all that it owns, calling no method. */
void close_quietly(handle *self, closing *how);
/* Calls the close methods of what it owns, where those do more than the plain one. */
void call_close_methods(handle *self, closing *how);
/* That, and then closes all the rest that it owns. */
void close_owned(handle *self, closing *how);
/* 0, or -1 with what the frees raised. */
int raise_errors(closing *how);
/* Sets ValueError for a handle that is closed or not ready. `role` begins the message. */
POBJ_COLD PyObject *refuse_use(handle *self, const char *role);
int close_setup(PyTypeObject *base);

/* ---- creator.c ---- */

/* A new reference to this thread's record. NULL with an exception. */
creator *creator_new_reference(thread *me);
void creator_release(creator *record);
/* Runs the frees that have been left to this thread, unless it is inside a call. */
void creator_catch_up(thread *me);
/* -1 with the RuntimeError for a call on another thread. `role` begins the message. */
POBJ_COLD int refuse_thread(handle *self, const char *role);

#endif
