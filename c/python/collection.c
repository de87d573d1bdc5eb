/* When to mirror how much, and keeping the threads that make objects from outrunning their freeing.
 *
 * gc.collect() mirrors everything. An automatic collection mirrors only the objects that gained
 * edges since the last one, and takes in the rest once they have doubled, or now and then. */
#include "runtime.h"

enum {
    SMALL_HEAP = 4096,        /* objects with edges: so few that leaving some out saves nothing */
    MOST_YOUNG_IN_A_ROW = 32, /* where each collection looks at the whole of Python's heap */
    MUCH_GARBAGE = 50000,     /* in one collection: the next one slows the other threads down */
    MUCH_BACKLOG = 10000,
    OBJECTS_BETWEEN_NAPS = 128,
    NAP_MICROSECONDS = 100,
    RELEASES_PER_OBJECT = 16,
};
#define OVERDUE_SECONDS 0.01

_Atomic bool collector_needs_help;
static _Atomic bool busy;                  /* in the callback, which Python code could also call */
static _Atomic bool full_is_wanted;        /* of a collector that never makes one by itself */
static _Atomic uintptr_t outrun_collector; /* its thread, while others should wait for it */

static struct {
    bool whole; /* the mirror that stands, or stood last */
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

static int pace_when_pending(void *Py_UNUSED(arg))
{
    pace();
    return 0;
}

static void end(void)
{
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
    bool wanted = incremental && old_have_doubled();
    if (!atomic_exchange(&full_is_wanted, wanted) && wanted)
        Py_AddPendingCall(pace_when_pending, NULL);
}

static PyObject *on_collection(PyObject *Py_UNUSED(self), PyObject *args)
{
    PyObject *phase, *info;
    if (!PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &info))
        return NULL;
    if (atomic_exchange(&busy, true))
        Py_RETURN_NONE;
    if (PyUnicode_EqualToUTF8(phase, "start")) {
        mirror_end(); /* in case the last "stop" never came */
        if (past.garbage > MUCH_GARBAGE) {
            atomic_store(&outrun_collector, pobj_thread_id());
            atomic_store(&collector_needs_help, true);
        }
        pobj_deferred_run(gate_is_open);
        begin(is_full_collection(info));
        verdicts_open();
    } else {
        end();
        atomic_store(&outrun_collector, 0);
        atomic_store(&collector_needs_help, atomic_load(&full_is_wanted));
    }
    atomic_store(&busy, false);
    Py_RETURN_NONE;
}

PyMethodDef collection_callback = {"pyobjpreserve_mirror", on_collection, METH_VARARGS, NULL};

/* ---- Pacing ---- */

static POBJ_THREAD_LOCAL unsigned made, releases_left;
static POBJ_THREAD_LOCAL bool helping;

static bool backlog_is_overdue(void)
{
    return atomic_load(&pobj_backlog) && pobj_backlog_age() > OVERDUE_SECONDS;
}

/* A nap, and not a wait: a finalizer in the collection may itself be waiting for this thread. */
void pace_passively(void)
{
    uintptr_t collector = atomic_load(&outrun_collector);
    bool behind =
        (collector && collector != pobj_thread_id()) || atomic_load(&pobj_backlog) > MUCH_BACKLOG;
    if (behind && !helping && ++made % OBJECTS_BETWEEN_NAPS == 0) {
        Py_BEGIN_ALLOW_THREADS
        pobj_sleep(NAP_MICROSECONDS *
                   (uint32_t)(1 + atomic_load(&pobj_backlog) / MUCH_BACKLOG % 100));
        Py_END_ALLOW_THREADS
    }
}

static bool has_a_share_left(void) { return releases_left-- && gate_is_open(); }

POBJ_COLD void pace_actively(void)
{
    if (helping)
        return;
    pace_passively();
    helping = true;
    if (backlog_is_overdue()) {
        releases_left = RELEASES_PER_OBJECT;
        pobj_deferred_run(has_a_share_left);
    }
    if (atomic_load(&full_is_wanted))
        PyGC_Collect();
    helping = false;
}

static void after_fork_in_child(void)
{
    atomic_store(&outrun_collector, 0);
    atomic_store(&collector_needs_help, atomic_load(&full_is_wanted));
}

int collection_setup(void)
{
#ifndef Py_GIL_DISABLED
    PyObject *gc = PyImport_ImportModule("gc");
    get_freeze_count = gc ? PyObject_GetAttrString(gc, "get_freeze_count") : NULL;
    get_objects = get_freeze_count ? PyObject_GetAttrString(gc, "get_objects") : NULL;
    Py_XDECREF(gc);
    if (!get_objects)
        return -1;
#endif
    if (pobj_on_fork(NULL, NULL, after_fork_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    return register_callback("gc", "callbacks", "append", &collection_callback);
}
