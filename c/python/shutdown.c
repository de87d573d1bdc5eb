/* The collections at exit.
 *
 * A module's globals are in a cycle with any instance of a class that it defines. CPython frees
 * them in two collections that call no callbacks, so one native edge would keep them all: no
 * __del__ would run and no open file be flushed. The first comes just after it resets builtins and
 * the second just after it empties sys, so a capsule in each runs a mirrored one beforehand.
 *
 * Only the finalizing thread runs here. */
#include "collector.h"

static PyObject *gc_callbacks; /* the list that the collector reads */

void collect_at_exit(void)
{
    if (!Py_IsFinalizing() || !pobj_live_count())
        return;
    PyObject *pending = PyErr_GetRaisedException();
    /* Other callbacks do not expect a call once their modules are gone. */
    PyObject *ours = Py_BuildValue("[N]", PyCFunction_New(&collection_callback, NULL));
    if (ours && PyList_SetSlice(gc_callbacks, 0, PY_SSIZE_T_MAX, ours) == 0) {
        int was_enabled = PyGC_Enable();
        PyGC_Collect();
        if (!was_enabled)
            PyGC_Disable();
    }
    Py_XDECREF(ours);
    PyErr_SetRaisedException(pending);
}

static void collect_when_dropped(PyObject *Py_UNUSED(capsule)) { collect_at_exit(); }

static int plant_collection(const char *name)
{
    PyObject *module = PyImport_ImportModule(name);
    PyObject *capsule = module ? PyCapsule_New(gc_callbacks, NULL, collect_when_dropped) : NULL;
    int status = capsule ? PyModule_Add(module, "__pyobjpreserve_exit__", capsule) : -1;
    Py_XDECREF(module);
    return status;
}

static PyObject *before_exit(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(ignored))
{
    if (plant_collection("builtins") < 0 || plant_collection("sys") < 0)
        return NULL;
    Py_RETURN_NONE;
}

int shutdown_setup(void)
{
    static PyMethodDef hook = {"pyobjpreserve_before_exit", before_exit, METH_NOARGS, NULL};
    Py_XSETREF(gc_callbacks, import_attribute("gc", "callbacks"));
    return gc_callbacks ? register_callback("atexit", NULL, "register", &hook) : -1;
}
