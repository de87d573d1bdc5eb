/* Floor 1 of the handles: the system, threads, wrappers, the forms of a pointer, and signals. */
#ifndef POBJ_SUPPORT_H
#define POBJ_SUPPORT_H

#include "handle.h"

/* ---- system.c ---- */

/* Keeps the shared library that contains this address loaded until the process ends. */
void keep_library_loaded(uintptr_t address);
/* Saves how the system delivers a signal, or puts that back. */
void save_signal_action(int number);
void restore_signal_action(int number);

/* ---- threads.c ---- */

/* A declared call or a free that a thread is inside. It lives on that thread's stack. */
typedef struct frame {
    struct frame *outer;
    PyObject *error; /* from the first callback that raised */
    handle **used;   /* the handles of which it has a use */
    size_t used_count;
    handle *tree; /* of which a free has a hold */
} frame;

typedef struct {
    uint64_t id; /* which no other thread ever has */
    frame *top;
    struct creator *creator;
    bool is_main; /* it runs Python's signal handlers */
    unsigned shelters;
    unsigned unlisted; /* the closes and results that have uses which no frame lists */
} thread;

thread *this_thread(void);
/* Makes an exception the frame's own and takes it over, if it is the first, or the first interrupt.
 */
bool fail_frame(frame *inside, PyObject *error);
/* Whether another thread will never run again, because of a fork or the interpreter's exit. */
bool thread_is_lost(uint64_t id);
int threads_setup(void);

/* ---- wrappers.c ---- */

/* What _handles/_handle.py installs. */
typedef struct {
    PyObject *tied_int, *new_kept, *untangle, *in_order, *with_length;
} python_helpers;

extern python_helpers helpers;

/* Owned references. */
typedef struct {
    PyObject **items;
    size_t count, capacity;
    bool out_of_memory; /* so some are missing */
} wrapper_list;

/* A new reference to the wrapper, even of garbage; NULL if there is none or it is being freed. The
 * caller keeps the object's memory valid. */
PyObject *hold(pobj_object *object);
/* Adds what hold() gives. Safe under another object's lock. */
bool list_hold(wrapper_list *list, pobj_object *object);
/* The same, for an object that a strong edge or reference keeps. It takes no lock. */
bool list_add(wrapper_list *list, PyObject *wrapper);
/* A Python list, or NULL with an exception. */
PyObject *list_copy(const wrapper_list *list);
/* These two can run any code. The second copies and then drops. */
void list_drop(wrapper_list *list);
PyObject *list_export(wrapper_list *list);
/* Clears the weakrefs to a wrapper that has no reference, and runs no code. Gives a list of those,
 * but for the one at the address `except`, or NULL. */
PyObject *clear_weakrefs(PyObject *wrapper, const void *except);
/* Takes over such a list, and calls the callbacks. */
void run_weakref_callbacks(PyObject *cleared);
int wrappers_setup(void);

/* ---- clearing.c ---- */

/* Clears what is still garbage in a list that only the caller knows, and takes the list over. */
void clear_garbage(PyObject *objects);
int clearing_setup(void);

/* ---- forms.c ---- */

extern PyTypeObject Tether_Type;
/* The pointer, or a copy if its form can be changed in place. */
PyObject *private_copy(PyObject *pointer, int form);
/* The handle's pointer, for a caller that has a use. */
PyObject *lent_pointer(handle *self);
/* The handle's pointer as an object that keeps the handle alive. */
PyObject *tied_pointer(handle *self);
/* Calls KIND_FREE or KIND_RETAIN with the whole of the pointer. */
PyObject *call_with_pointer(PyObject *kind, int which, PyObject *pointer);
int forms_setup(void);

/* ---- shelter.c ---- */

/* From here to shelter_end(), no exception is pending, the recursion limit leaves room, and signals
 * that have come are dealt with. Returns the exception that was pending. */
PyObject *shelter_begin(thread *me);
/* In a shelter and before Python code: also holds back the signals that come until its end. */
void shelter_from_signals(void);
void shelter_end(thread *me, PyObject *pending);
/* Takes over a KeyboardInterrupt or the like, and has it raised once the shelter has ended. False
 * if it is an ordinary error or this is not the main thread. */
bool postpone_interrupt(PyObject *error);
/* -1 with such an exception, if there is one and no shelter. */
int raise_postponed(thread *me);
int shelter_setup(void);

#endif
