/* Which layers are running: the innermost on this thread, and whether any is on any thread. */
#include "autograd.h"

enum { COUNTERS = 64 };

/* Apart, so that threads which run layers do not write to one place. */
static struct {
    _Alignas(128) _Atomic int calls;
} counters[COUNTERS];

static POBJ_THREAD_LOCAL struct running {
    PyObject *layer; /* borrowed from the call */
    _Atomic int *calls;
} running;

static PyObject *call_layer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    static _Atomic unsigned threads;
    if (count < 3)
        return PyErr_Format(PyExc_TypeError, "call_layer() needs a layer, a mode and a function");
    struct running *own = &running;
    if (POBJ_UNLIKELY(!own->calls))
        own->calls = &counters[atomic_fetch_add(&threads, 1) % COUNTERS].calls;
    PyObject *outer = own->layer;
    own->layer = args[0];
    atomic_fetch_add(own->calls, 1);
    PyObject *result =
        args[1] == Py_None
            ? PyObject_Vectorcall(args[2], args + 3, (size_t)count - 3, keywords)
            : call_in_mode(args[1] == Py_True, args[2], args + 3, (size_t)count - 3, keywords);
    atomic_fetch_sub(own->calls, 1);
    own->layer = outer;
    return result;
}

static PyObject *running_layer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return Py_NewRef(running.layer ? running.layer : Py_None);
}

static PyObject *any_layer_runs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    bool found = running.layer;
    for (size_t i = 0; !found && i < COUNTERS; i++)
        found = atomic_load(&counters[i].calls) > 0;
    return PyBool_FromLong(found);
}

static PyObject *forget_running_layers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    for (size_t i = 0; i < COUNTERS; i++)
        atomic_store(&counters[i].calls, 0);
    Py_RETURN_NONE;
}

PyMethodDef running_functions[] = {
    {"call_layer", AS_METHOD(call_layer), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"running_layer", running_layer, METH_NOARGS, NULL},
    {"any_layer_runs", any_layer_runs, METH_NOARGS, NULL},
    {"forget_running_layers", forget_running_layers, METH_NOARGS, NULL},
    {0},
};
