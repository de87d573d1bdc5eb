/* What happens around each of CPython's collections, and how much of the heap it mirrors.
 *
 * gc.collect() mirrors everything. An automatic collection mirrors only the objects that gained
 * edges since the last one, and takes in the rest once they have doubled, or now and then.
 *
 * CPython runs one collection at a time, and `busy` keeps out anyone else who calls the callback.
 */
#include "collector.h"

enum {
    SMALL_HEAP = 4096,        /* objects with edges: so few that leaving some out saves nothing */
    MOST_YOUNG_IN_A_ROW = 32, /* where each collection looks at the whole of Python's heap */
    MUCH_GARBAGE = 50000,     /* in one collection: the next one slows the other threads down */
};

void (*collection_began)(void), (*collection_is_ending)(void);

_Atomic uint64_t mirroring_thread;

static _Atomic bool busy; /* in the callback, which Python code could also call */

static struct {
    bool whole;        /* the mirror that stands, or stood last */
    bool is_whole_due; /* and CPython will not begin one by itself */
    unsigned young_in_a_row;
    size_t garbage, survivors; /* of the last collection */
    size_t survivors_of_whole;
} past;

static bool old_have_doubled(void)
{
    return past.survivors >= 2 * past.survivors_of_whole + SMALL_HEAP;
}

static bool is_full_collection(PyObject *info)
{
    PyObject *generation;
    if (PyDict_GetItemStringRef(info, "generation", &generation) < 0)
        PyErr_Clear(); /* out of memory */
    int overflow;
    bool full = generation && PyLong_Check(generation) &&
                PyLong_AsLongAndOverflow(generation, &overflow) == 2;
    Py_XDECREF(generation);
    return full;
}

#ifdef Py_GIL_DISABLED

static void begin(bool full)
{
    past.whole = full || past.survivors < SMALL_HEAP || old_have_doubled() ||
                 past.young_in_a_row >= MOST_YOUNG_IN_A_ROW;
    mirror_begin(!past.whole, NULL);
}

#else

static PyObject *get_freeze_count, *get_objects;

/* With the GIL, an object does not show that it is frozen. So if any is, ask for the others. */
static void begin(bool full)
{
    PyObject *frozen = full ? PyObject_CallNoArgs(get_freeze_count) : NULL;
    PyObject *others = frozen && PyObject_IsTrue(frozen) ? PyObject_CallNoArgs(get_objects) : NULL;
    PyErr_Clear(); /* the registry does as well */
    past.whole = full;
    mirror_begin(!full, others);
    Py_XDECREF(others);
    Py_XDECREF(frozen);
}

#endif

static int collect_if_due(void *Py_UNUSED(arg))
{
    if (past.is_whole_due)
        PyGC_Collect();
    return 0;
}

/* The main thread is asked first, since a collection elsewhere would make its gc.collect() return
 * at once. If it has not answered by the next time, it is blocked, and the drain thread steps in.
 */
static void ask_for_whole(bool is_due)
{
    if (is_due && !past.is_whole_due)
        Py_AddPendingCall(collect_if_due, NULL);
    drain_collect_soon(is_due && past.is_whole_due);
    past.is_whole_due = is_due;
}

static void end(void)
{
    collection_is_ending();
    verdicts_close();
    past.garbage = mirror_end();
    past.survivors = pobj_linked_count();
    past.young_in_a_row = past.whole ? 0 : past.young_in_a_row + 1;
    if (past.whole)
        past.survivors_of_whole = past.survivors;
#ifndef Py_GIL_DISABLED
    /* These collect the old a part at a time, and no mirror could follow that cheaply. */
    bool incremental = Py_Version >= 0x030E0000 && Py_Version < 0x030E0500;
#else
    bool incremental = false;
#endif
    ask_for_whole(incremental && old_have_doubled());
}

static PyObject *on_collection(PyObject *Py_UNUSED(self), PyObject *args)
{
    PyObject *phase, *info;
    if (!PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &info))
        return NULL;
    if (atomic_exchange(&busy, true))
        Py_RETURN_NONE;
    if (PyUnicode_EqualToUTF8(phase, "start")) {
        atomic_store(&mirroring_thread, pobj_thread_id());
        collection_is_ending(); /* in case the last "stop" never came */
        mirror_end();
        if (past.garbage > MUCH_GARBAGE)
            atomic_store(&outrun_collector, pobj_thread_id());
        pobj_deferred_run(gate_is_open);
        begin(is_full_collection(info));
        verdicts_open();
        collection_began();
    } else {
        end();
        atomic_store(&outrun_collector, 0);
        atomic_store(&mirroring_thread, 0);
    }
    atomic_store(&busy, false);
    Py_RETURN_NONE;
}

PyMethodDef collection_callback = {"pyobjpreserve_mirror", on_collection, METH_VARARGS, NULL};

static void after_fork_in_child(void)
{
    atomic_store(&outrun_collector, 0);
    atomic_store(&mirroring_thread, 0);
}

int collection_setup(void)
{
#ifndef Py_GIL_DISABLED
    if (!(get_freeze_count = import_attribute("gc", "get_freeze_count")) ||
        !(get_objects = import_attribute("gc", "get_objects")))
        return -1;
#endif
    if (pobj_on_fork(NULL, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return register_callback("gc", "callbacks", "append", &collection_callback);
}
