/* Which thread this is, what it is inside, and which threads are gone for good.
 *
 * A lock and a borrow name their thread by an id that is never used again, so that a new thread
 * cannot pass for one that has ended. Each thread touches only its own record. The two numbers of
 * the last fork change only in a child that has one thread. */
#include "support.h"

static POBJ_THREAD_LOCAL thread current;
static _Atomic uint64_t last_id;
static uint64_t last_id_at_fork, survivor_of_fork;
static unsigned long main_thread;

POBJ_APART thread *this_thread(void)
{
    thread *me = &current;
    if (POBJ_UNLIKELY(!me->id)) {
        me->id = atomic_fetch_add(&last_id, 1) + 1;
        me->is_main = PyThread_get_thread_ident() == main_thread;
    }
    return me;
}

bool fail_frame(frame *inside, PyObject *error)
{
    if (inside->error && (PyErr_GivenExceptionMatches(error, PyExc_Exception) ||
                          !PyErr_GivenExceptionMatches(inside->error, PyExc_Exception)))
        return false;
    if (inside->error)
        PyException_SetContext(error, inside->error);
    inside->error = error;
    return true;
}

bool thread_is_lost(uint64_t id)
{
    return (id <= last_id_at_fork && id != survivor_of_fork) || Py_IsFinalizing();
}

static void after_fork_in_child(void)
{
    last_id_at_fork = atomic_load(&last_id);
    survivor_of_fork = current.id;
    current.is_main = true;
    main_thread = PyThread_get_thread_ident();
}

int threads_setup(void)
{
    PyObject *module = PyImport_ImportModule("_thread");
    PyObject *ident = module ? PyObject_CallMethod(module, "_get_main_thread_ident", NULL) : NULL;
    if (ident)
        main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(module);
    if (ident && pobj_on_fork(NULL, NULL, after_fork_in_child) != 0)
        PyErr_NoMemory();
    return PyErr_Occurred() ? -1 : 0;
}
