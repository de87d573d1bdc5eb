/* The probe module: runs the operations of operations.c on each kind of thread. */
#include <Python.h>

#include "probe.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { STACK_BYTES = 256 << 10 };

typedef struct {
    const operation *operation;
    argument arguments[MAX_ARGUMENTS];
    pthread_t thread;
    _Atomic bool stop;
    _Atomic intptr_t rounds;
    intptr_t total;
} job;

/* The arguments are an index into `operations`, then integers. */
static bool parse(PyObject *args, job *work)
{
    int index;
    argument *x = work->arguments;
    if (!PyArg_ParseTuple(args, "i|nnnn", &index, &x[0], &x[1], &x[2], &x[3]))
        return false;
    work->operation = &operations[index];
    return true;
}

static void *repeat(void *arg)
{
    job *work = arg;
    do {
        work->total += work->operation->run(work->arguments);
        if (++work->rounds % 64 == 0)
            sched_yield(); /* there may be more threads than cores */
    } while (!work->stop);
    return NULL;
}

static void spawn(job *work)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, STACK_BYTES) ||
        pthread_create(&work->thread, &attributes, repeat, work))
        Py_FatalError("the probe could not start a thread");
    pthread_attr_destroy(&attributes);
}

static void join(job *work)
{
    Py_BEGIN_ALLOW_THREADS
    pthread_join(work->thread, NULL);
    Py_END_ALLOW_THREADS
}

static PyObject *attached(PyObject *Py_UNUSED(module), PyObject *args)
{
    job work = {0};
    if (!parse(args, &work))
        return NULL;
    return PyLong_FromSsize_t(work.operation->run(work.arguments));
}

static PyObject *detached(PyObject *Py_UNUSED(module), PyObject *args)
{
    job work = {0};
    if (!parse(args, &work))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    work.total = work.operation->run(work.arguments);
    Py_END_ALLOW_THREADS
    return PyLong_FromSsize_t(work.total);
}

static PyObject *foreign(PyObject *Py_UNUSED(module), PyObject *args)
{
    job work = {.stop = true};
    if (!parse(args, &work))
        return NULL;
    spawn(&work);
    join(&work);
    return PyLong_FromSsize_t(work.total);
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    job *work = calloc(1, sizeof *work);
    if (!work)
        return PyErr_NoMemory();
    if (!parse(args, work)) {
        free(work);
        return NULL;
    }
    spawn(work);
    Py_BEGIN_ALLOW_THREADS
    while (!work->rounds)
        sched_yield();
    Py_END_ALLOW_THREADS
    return PyLong_FromVoidPtr(work);
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *handle)
{
    job *work = PyLong_AsVoidPtr(handle);
    if (!work)
        return NULL;
    work->stop = true;
    join(work);
    PyObject *tally = Py_BuildValue("nn", (Py_ssize_t)work->rounds, (Py_ssize_t)work->total);
    free(work);
    return tally;
}

/* ---- A tripwire runs an operation on a pthread while the collector has the world stopped. ---- */

typedef struct {
    PyObject_HEAD
    job work;
    bool armed;
} Tripwire;

static PyObject *tripwire_arm(PyObject *self, PyObject *args)
{
    Tripwire *wire = (Tripwire *)self;
    wire->work = (job){.stop = true};
    if (!parse(args, &wire->work))
        return NULL;
    wire->armed = true;
    Py_RETURN_NONE;
}

/* Joins without detaching, so an operation that needs the interpreter never ends. */
static int tripwire_traverse(PyObject *self, visitproc Py_UNUSED(visit), void *Py_UNUSED(arg))
{
    Tripwire *wire = (Tripwire *)self;
    if (wire->armed) {
        wire->armed = false;
        spawn(&wire->work);
        pthread_join(wire->work.thread, NULL);
    }
    return 0;
}

static PyObject *tripwire_result(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    job *work = &((Tripwire *)self)->work;
    return work->rounds ? PyLong_FromSsize_t(work->total) : Py_NewRef(Py_None);
}

static void tripwire_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    PyObject_GC_Del(self);
}

static PyTypeObject Tripwire_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "probe.Tripwire",
    .tp_basicsize = sizeof(Tripwire),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_traverse = tripwire_traverse,
    .tp_dealloc = tripwire_dealloc,
    .tp_methods = (PyMethodDef[]){{"arm", tripwire_arm, METH_VARARGS, NULL},
                                  {"result", tripwire_result, METH_NOARGS, NULL},
                                  {0}},
};

/* ---- The module ---- */

static PyObject *unwrap(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_object *object = pobj_unwrap(value);
    return object ? PyLong_FromVoidPtr(object) : NULL;
}

static PyObject *wrap(PyObject *Py_UNUSED(module), PyObject *address)
{
    pobj_object *object = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : pobj_wrap(object);
}

static int exec_module(PyObject *module)
{
    if (pobj_import() < 0 || PyModule_AddType(module, &Tripwire_Type) < 0)
        return -1;
    if (!declare_node() || !declare_tenant()) {
        PyErr_SetString(PyExc_ImportError, "could not declare the probe's types");
        return -1;
    }
    PyObject *indexes = PyDict_New();
    for (long i = 0; indexes && operations[i].name; i++) {
        PyObject *index = PyLong_FromLong(i);
        if (!index || PyDict_SetItemString(indexes, operations[i].name, index) < 0)
            Py_CLEAR(indexes);
        Py_XDECREF(index);
    }
    return PyModule_Add(module, "operations", indexes);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "probe",
    .m_methods = (PyMethodDef[]){{"attached", attached, METH_VARARGS, NULL},
                                 {"detached", detached, METH_VARARGS, NULL},
                                 {"foreign", foreign, METH_VARARGS, NULL},
                                 {"start", start, METH_VARARGS, NULL},
                                 {"stop", stop, METH_O, NULL},
                                 {"unwrap", unwrap, METH_O, NULL},
                                 {"wrap", wrap, METH_O, NULL},
                                 {0}},
    .m_slots =
        (PyModuleDef_Slot[]){{Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}},
};

PyMODINIT_FUNC PyInit_probe(void) { return PyModuleDef_Init(&definition); }
