/* Floor 1 of pyobjpreserve._runtime: getting into the interpreter, its counts, and deferred work.
 *
 * Each floor has a header that includes the one below, and verify/floors.toml lists their files.
 * Everything needs an attached thread unless it says otherwise. */
#ifndef POBJ_INTERPRETER_H
#define POBJ_INTERPRETER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../tensor/tensor.h"
#include "hooks.h"

/* For PyMethodDef entries whose function has another signature than PyCFunction. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- setup.c, arguments.c ---- */

/* A new reference, or NULL with an exception. */
PyObject *import_attribute(const char *module, const char *name);
int add_to_module(PyObject *module, PyTypeObject **types, size_t type_count, PyMethodDef **groups,
                  size_t group_count);
/* PyArg_ParseTupleAndKeywords for the arguments of a fast call. 0, or -1 with an exception. */
int parse_fast_call(PyObject *const *args, Py_ssize_t count, PyObject *names, const char *format,
                    char **keywords, ...);

/* ---- gate.c: any thread ---- */

typedef struct {
    bool entered;
    PyGILState_STATE state;
} attachment;

static inline bool is_attached(void) { return PyThreadState_GetUnchecked() != NULL; }

/* False if the thread is detached and the interpreter is exiting. Else call detach() later. */
bool attach(attachment *ticket);
void detach(attachment *ticket);
bool gate_is_open(void);
/* Holds off the interpreter's exit, unless it has begun, until gate_leave(). */
bool gate_enter(void);
void gate_leave(void);
/* Attached. Polls with the thread detached. 1 once done, 0 on timeout, -1 if a signal raised. */
int wait_until(bool (*done)(uint64_t), uint64_t arg, double seconds);
int gate_setup(void);
/* Calls module.owner.method(function), or module.method(function) if owner is NULL. */
int register_callback(const char *module, const char *owner, const char *method,
                      PyMethodDef *function);

/* ---- refcount.c ---- */

int refcount_setup(void);
bool refcount_merges(void);
/* For a wrapper that was just allocated. */
void refcount_prepare(PyObject *wrapper);
/* Undoes that, for a wrapper that no code has seen and that is about to be freed. */
void refcount_retire(PyObject *wrapper);
/* Whether gc.freeze() has put it aside; false where that does not show. The object may be NULL, or
 * freed since this thread last ran Python code, and the answer then means nothing. */
bool refcount_is_frozen(PyObject *object);
/* Whether it is garbage being finalized, on a CPython that would then clear it and leave a new
 * weakref to it alive. */
bool refcount_weakref_would_dangle(PyObject *object);
/* Lets whichever thread drops an object last free it, if this thread created it. */
void refcount_unbias(PyObject *object);
/* Keeps an object for the life of the process, where possible with no counting at all. */
void refcount_keep_forever(PyObject *object);
/* Increfs a wrapper unless it is being freed. The caller keeps its memory valid. */
bool refcount_try_incref(PyObject *wrapper);
/* Whether a weakref has been cleared; false for NULL. Safe under a lock. */
bool refcount_weakref_is_dead(PyObject *weakref);
/* Whether the caller's is the only reference. */
bool refcount_is_unique(PyObject *object);

/* ---- drain.c ---- */

extern PyMethodDef drain_functions[];
int drain_setup(void);
/* Starts a thread to work beside those that a finalizer blocks. False if there are enough. */
bool drain_add_thread(void);
/* Asks the drain thread for a full collection, or withdraws that. */
void drain_collect_soon(bool wanted);

/* ---- pacing.c ---- */

/* The thread of a collection that others should not outrun, or zero. */
extern _Atomic uintptr_t outrun_collector;
/* Sleeps, detached. */
void nap(uint32_t microseconds);
void slow_down(void);

/* Call before making an object. It runs no other code, but may detach for a moment. */
static inline void pace(void)
{
    if (POBJ_UNLIKELY(atomic_load(&pobj_backlog) || atomic_load(&outrun_collector)))
        slow_down();
}

#endif
