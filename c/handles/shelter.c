/* Running a free so that nothing can cut it short, and no Ctrl-C is lost in it.
 *
 * A free cannot be tried twice. But Python code fails at its first instruction near the recursion
 * limit, and a signal handler can raise at almost any other. So a shelter lends some depth, and
 * puts a recorder in place of each Python signal handler while Python code runs. The handlers run
 * at its end. What they raise is postponed to a pending call, since a drop cannot raise.
 *
 * Only the main thread runs signal handlers and pending calls, and only it touches the variables
 * here. A second Ctrl-C after a second gets through, so that a free that hangs can be ended. */
#include "support.h"

#include <signal.h>

enum { SPARE_DEPTH = 50, SIGNALS = NSIG < 32 ? NSIG : 32 };
#define PATIENCE_SECONDS 1.0

static PyObject *get_handler, *set_handler, *recorder;
static PyObject *handlers[SIGNALS]; /* those that the recorder stands for, or last did */
static uint32_t replaced, recorded; /* sets of signals */
static double first_recorded;
static bool holding_back, is_scheduled;
static PyObject *postponed;

int raise_postponed(thread *me)
{
    if (me->shelters || !me->is_main || !postponed)
        return 0;
    PyErr_SetRaisedException(postponed);
    postponed = NULL;
    return -1;
}

static int raise_when_pending(void *Py_UNUSED(arg))
{
    is_scheduled = false;
    return raise_postponed(this_thread());
}

/* Takes over the pending exception. Of two, the first is raised. */
static void postpone_pending(void)
{
    PyObject *error = PyErr_GetRaisedException();
    if (postponed)
        Py_DECREF(error);
    else
        postponed = error;
}

bool postpone_interrupt(PyObject *error)
{
    if (PyErr_GivenExceptionMatches(error, PyExc_Exception) || !this_thread()->is_main)
        return false;
    PyErr_SetRaisedException(error);
    postpone_pending();
    return true;
}

static PyObject *record(PyObject *Py_UNUSED(self), PyObject *args)
{
    int number;
    PyObject *where;
    if (!PyArg_ParseTuple(args, "iO", &number, &where))
        return NULL;
    if (number < 1 || number >= SIGNALS || !this_thread()->is_main || !handlers[number])
        Py_RETURN_NONE;
    bool insists = number == SIGINT && (recorded & 1u << SIGINT) &&
                   pobj_clock() - first_recorded > PATIENCE_SECONDS;
    if (insists || !(replaced & 1u << number))
        return PyObject_Call(handlers[number], args, NULL);
    if (!recorded)
        first_recorded = pobj_clock();
    recorded |= 1u << number;
    Py_RETURN_NONE;
}

/* Returns the old handler, or NULL. Setting one first runs those that are pending, which may raise.
 * It also changes how the system delivers the signal, which a library may have chosen. */
static PyObject *swap_handler(int number, PyObject *handler)
{
    PyObject *old = NULL;
    save_signal_action(number);
    for (int tries = 0; tries < SIGNALS && !old; tries++)
        if (!(old = PyObject_CallFunction(set_handler, "iO", number, handler)))
            postpone_pending();
    restore_signal_action(number);
    return old;
}

POBJ_APART void shelter_from_signals(void)
{
    if (!this_thread()->is_main || holding_back || Py_IsFinalizing())
        return;
    holding_back = true;
    for (int number = 1; number < SIGNALS; number++) {
        PyObject *key = PyLong_FromLong(number), *handler = PyObject_CallOneArg(get_handler, key);
        if (!handler)
            PyErr_Clear();
        if (handler == recorder && handlers[number]) { /* as a fork can leave it */
            replaced |= 1u << number;
        } else if (handler && PyCallable_Check(handler)) {
            replaced |= 1u << number;
            Py_XSETREF(handlers[number], Py_NewRef(handler));
            Py_XDECREF(swap_handler(number, recorder));
        }
        Py_XDECREF(handler);
        Py_DECREF(key);
    }
}

static POBJ_COLD void let_signals_through(void)
{
    for (int number = 1; number < SIGNALS; number++) {
        if (!(replaced & 1u << number))
            continue;
        PyObject *current = PyObject_CallFunction(get_handler, "i", number);
        PyErr_Clear();
        if (!current || current == recorder) /* else the free has chosen another */
            Py_XDECREF(swap_handler(number, handlers[number]));
        Py_XDECREF(current);
    }
    uint32_t due = recorded;
    replaced = recorded = 0;
    holding_back = false;
    for (int number = 1; due && number < SIGNALS; number++) {
        if (!(due & 1u << number))
            continue;
        PyObject *handler = Py_NewRef(handlers[number]), *where = (PyObject *)PyEval_GetFrame();
        PyObject *result = PyObject_CallFunction(handler, "iO", number, where ? where : Py_None);
        if (!result)
            postpone_pending();
        Py_XDECREF(result);
        Py_DECREF(handler);
    }
}

static void lend_recursion_depth(PyThreadState *state, int depth)
{
    state->py_recursion_remaining += depth;
#if PY_VERSION_HEX < 0x030E0000
    state->c_recursion_remaining += depth;
#endif
}

PyObject *shelter_begin(thread *me)
{
    PyThreadState *state = PyThreadState_Get();
    PyObject *pending = state->current_exception ? PyErr_GetRaisedException() : NULL;
    if (!me->shelters++) {
        lend_recursion_depth(state, SPARE_DEPTH);
        if (me->is_main && PyErr_CheckSignals() < 0)
            postpone_pending();
    }
    return pending;
}

void shelter_end(thread *me, PyObject *pending)
{
    if (me->shelters == 1) {
        while (me->is_main && holding_back)
            let_signals_through();
        lend_recursion_depth(PyThreadState_Get(), -SPARE_DEPTH);
        if (me->is_main && postponed && !is_scheduled)
            is_scheduled = Py_AddPendingCall(raise_when_pending, NULL) == 0;
    }
    me->shelters--;
    if (pending)
        PyErr_SetRaisedException(pending);
}

/* The shelter of a main thread that is lost never ends. */
static void after_fork_in_child(void)
{
    if (this_thread()->shelters)
        return;
    replaced = recorded = 0;
    holding_back = false;
    postponed = NULL;
}

int shelter_setup(void)
{
    static PyMethodDef definition = {"pyobjpreserve_hold_back", record, METH_VARARGS, NULL};
    if (pobj_on_fork(NULL, NULL, after_fork_in_child) != 0)
        return PyErr_NoMemory(), -1;
    return (get_handler = import_attribute("_signal", "getsignal")) &&
                   (set_handler = import_attribute("_signal", "signal")) &&
                   (recorder = PyCFunction_New(&definition, NULL))
               ? 0
               : -1;
}
