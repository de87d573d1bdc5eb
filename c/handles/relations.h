/* Floor 2 of the handles: which share a lock, which has an address, and which holds which. */
#ifndef POBJ_RELATIONS_H
#define POBJ_RELATIONS_H

#include "support.h"

/* ---- tree.c. Each takes any handle that has a lock, and follows joins by itself. ---- */

handle *tree_root(handle *tree);
/* Whether it has ever been locked, or will be. */
bool tree_is_used(handle *tree);
void tree_mark_used(handle *tree, bool is_unpublished);
/* 1 once locked. 0 if the root has been joined to another since. -1 with an exception. */
int tree_lock(handle *root, thread *me, const char *caller);
/* The same for one tree alone. 0, or -1 with an exception. */
int tree_lock_root_of(handle *tree, thread *me, const char *caller);
/* Takes a hold for a due handle's free, without waiting. False if it has left that to the holder.
 */
bool tree_ask_to_free(handle *due, thread *me, bool even_if_mine);
/* Gives up one hold, and returns NULL. But if it is the last and frees have been left, it keeps the
 * hold and returns those, each with a reference to its wrapper. */
handle *tree_unlock(handle *tree, thread *me);
/* For the holder: the frees that have been left so far. */
handle *tree_take_left(handle *tree);
/* Gives two trees one lock from now on. The caller holds both, and goes on doing so. */
void tree_join(handle *one, handle *other);
/* The same for a handle that no other thread can reach yet, and a tree that the caller need not
 * hold. */
void tree_join_at_birth(handle *newborn, handle *tree);
/* For a handle's destruction. */
void tree_leave(handle *tree);
/* What a close() or a consuming call found in its way when it last looked. */
typedef struct {
    uint64_t thread; /* with a borrow or in a free, or zero if that is not known */
    handle *ending;  /* if other threads have uses of it, or of what it owns */
    double first_look, last_look;
} obstacle;

/* Call just before each look. */
void begin_look(obstacle *found);
/* One nap of a wait for another thread. -1 with an exception. */
int wait_for_thread(const obstacle *found, thread *me, const char *caller);
int tree_setup(void);

/* ---- table.c ---- */

/* The thread of the collection that is under way, or zero. */
extern _Atomic uint64_t collecting_thread;
/* For that thread: the handles that it has found to be garbage, less those that it has freed. */
extern ptrdiff_t unfreed_garbage;
/* For that thread too: the list to which CPython is to add the garbage, or NULL; and from where. */
extern PyObject *saving_to;
extern Py_ssize_t first_saved;

/* A new reference to the wrapper, or NULL. A handle whose free is running counts if any_freeing is
 * set, or if it runs on this thread. */
PyObject *table_find(PyObject *family, uintptr_t address, bool any_freeing);
/* Enters a handle that has its address and kind. `is_new` says that the caller knows the pointer to
 * be a new one. 0 if an open handle has the address, and *rival is then a new reference to its
 * wrapper. 1 if it did, and *rival is then NULL, or such a reference to a closed handle through
 * which a call may still reach the same object. -1 with an exception. */
int table_enter(handle *self, bool is_new, PyObject **rival);
/* It may have been removed already. */
void table_remove(handle *self);
/* Adds every ready handle that passes the test, which runs under the handle's lock. */
void table_select(bool (*test)(handle *), wrapper_list *list);

/* ---- holders.c ---- */

/* How many closed handles may be waiting for a holder. */
extern _Atomic size_t handles_held_off;

/* Adds up to `most` of the handles whose free must come before this one's because they hold it.
 * True if there is also one that is being dropped, and so cannot be added. */
bool find_holders(handle *self, size_t most, bool within_ring, wrapper_list *list);
/* Adds up to `most` of those that it owns and that have not been freed. */
void find_owned(handle *self, size_t most, wrapper_list *list);
/* Whether a holder is on its way out. */
typedef struct {
    bool is_likely;  /* it has been dropped, or its free is due */
    uint64_t thread; /* that is in its free, or zero */
} departure;

/* Whether it has a holder that is being dropped, or that `top` does not own. That includes `top`
 * itself only if it counts. */
bool is_held_from_outside(handle *self, handle *top, bool top_counts, departure *leaving);
/* Adds the waiting handles that a handle or a container holds. */
void find_waiting(pobj_object *holder, wrapper_list *list);
/* For an idle handle: whether another must be freed first. *by_idle says whether that one could in
 * turn be waiting for it. */
bool is_held_off(handle *self, bool *by_idle);
/* False if a search for a ring would be in vain. It looks at all that the handle holds. */
bool may_be_on_ring(handle *self);
extern PyMethodDef holder_functions[];

/* ---- rings.c ---- */

extern PyMethodDef ring_functions[];

#endif
