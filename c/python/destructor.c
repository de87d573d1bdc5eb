/* Running a destructor that may call back into Python (G12).
 *
 * An object often dies while an exception unwinds, and Python code must not run with one pending.
 * So it is set aside for the call. What the destructor itself leaves is reported as unraisable.
 *
 * It runs on any thread, attached or not, and touches only that thread's state. */
#include "interpreter.h"

/* A thread that has detached keeps its exception, and a callback would find it on attaching. No
 * count changes in moving it, and no other thread reads it, so this needs only the gate, which
 * keeps the thread state, and the key by which it is found, from being freed. */
static PyObject *swap_detached_exception(PyObject *exception)
{
    if (!gate_enter())
        return NULL;
    PyThreadState *thread = PyGILState_GetThisThreadState();
    PyObject *old = thread ? thread->current_exception : NULL;
    if (thread)
        thread->current_exception = exception;
    gate_leave();
    return old;
}

static void report_leftover(pobj_object *object)
{
    PyErr_FormatUnraisable("Exception ignored in the destructor of %s", object->type->name);
}

static POBJ_APART void run_while_detached(void (*hook)(pobj_object *), pobj_object *object)
{
    PyObject *pending = swap_detached_exception(NULL);
    hook(object);
    PyObject *leftover = swap_detached_exception(NULL);
    attachment ticket;
    if (POBJ_UNLIKELY(leftover) && attach(&ticket)) { /* the hook has just attached as well */
        PyErr_SetRaisedException(leftover);
        report_leftover(object);
        detach(&ticket);
    }
    if (pending)
        swap_detached_exception(pending);
}

void pobj_host_run(void (*hook)(pobj_object *), pobj_object *object, bool detached)
{
    PyThreadState *thread = PyThreadState_GetUnchecked();
    if (!thread) {
        run_while_detached(hook, object);
        return;
    }
    PyObject *pending =
        POBJ_UNLIKELY(thread->current_exception) ? PyErr_GetRaisedException() : NULL;
    if (detached)
        PyEval_SaveThread();
    hook(object);
    if (detached)
        PyEval_RestoreThread(thread);
    if (POBJ_UNLIKELY(thread->current_exception))
        report_leftover(object);
    if (pending)
        PyErr_SetRaisedException(pending);
}
