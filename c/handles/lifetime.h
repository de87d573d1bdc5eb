/* Floor 4 of the handles: how one gets its pointer and lends it, and the ways in which it ends. */
#ifndef POBJ_LIFETIME_H
#define POBJ_LIFETIME_H

#include "freeing.h"

/* ---- borrow.c ---- */

typedef struct {
    size_t views, own, lost, others;
    uint64_t other_thread; /* of one of the others, or zero if that is not known */
} use_tally;

extern PyTypeObject Borrow_Type, View_Type;
extern PyMethodDef borrow_functions[];
PyObject *borrow_new(PyObject *wrapper, bool locks);
/* Ends every use that a Borrow or a View has. */
void borrow_end_all(PyObject *borrow);
/* Adds up the uses of one handle, but for the one of being open. */
void tally_uses(handle *self, thread *me, use_tally *tally);

/* ---- take.c ---- */

enum {
    TAKE_DECLARED = 1, /* in a declared call, which keeps the owner from being freed */
    TAKE_NEW = 2,      /* the caller owns the pointer, or one count of it, and gives that up */
    TAKE_PART = 4,
    TAKE_FOUND = 8,
    TAKE_A_USE = 16, /* for the caller, which goes on reading the pointer */
};

/* What became of a pointer. It begins as zeros. */
typedef struct {
    bool is_created;
    /* New references, if a declared call has failed to give it a handle and so must free it. */
    PyObject *loose, *kind;
} taking;

extern pobj_type handle_type;
/* Hooks for garbage.c: what each watch calls back, and the tp_dealloc of each class of handles. */
extern PyObject *watch_callback;
extern destructor dealloc_of_handles;
void prepare_class(PyTypeObject *cls);
POBJ_COLD int refuse_second_pointer(handle *self);
/* A new reference to the class's __handle__. NULL with an exception. */
PyObject *kind_of(PyTypeObject *cls);
/* Gives a blank handle its pointer. 0, or -1 with an exception. */
int take_pointer(PyObject *wrapper, PyObject *pointer, PyObject *owner, int options,
                 taking *outcome);
/* Finds the handle of a pointer, or creates it. None for NULL. */
PyObject *find_or_create(PyTypeObject *cls, PyObject *pointer, PyObject *owner, int options,
                         taking *outcome);
/* Gives a handle a watch in place of one that has been cleared. 0, or -1 with an exception. */
int renew_watch(handle *self);
int take_setup(void);

/* ---- waiting.c ---- */

/* Handle.close. 0, or -1 with an exception. */
int close_explicitly(handle *self, bool wait);

typedef struct {
    obstacle found;
    unsigned tries;        /* for which no thread was to blame */
    unsigned holder_tries; /* for a holder that was on its way out */
} retry;

/* In a call that has one use of the handle. 1 once all that it owns is freed and it has no other
 * use. 0 if the call must let go of everything, wait and try again. -1 with an exception. */
int prepare_to_consume(handle *self, thread *me, bool locked, const char *caller, retry *again);
/* Closes a prepared handle, unless another use has begun. If this fails the call tries again. */
bool begin_consuming(handle *self, thread *me);
/* Before the call ends its use. If the pointer is not gone, it will be freed as usual. */
void end_consuming(handle *self, bool is_gone);

/* ---- garbage.c ---- */

extern PyMethodDef garbage_functions[];
int garbage_setup(void);

#endif
