/* Our side of the native benchmarks, through the capsule as any extension would be. */
#include <Python.h>
#include <pyobjpreserve.h>

typedef pobj_object *handle;
#define RETAIN pobj_retain
#define RELEASE pobj_release
#include "loops.h"

static PyObject *retain_release(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *wrapper;
    long count;
    handle object = PyArg_ParseTuple(args, "Ol", &wrapper, &count) ? pobj_unwrap(wrapper) : NULL;
    if (!object)
        return NULL;
    pobj_release(object); /* borrow the wrapper's, so that each pair crosses 1<->2 */
    return PyFloat_FromDouble(time_retain_release(object, count));
}

static PyObject *foreign_release(PyObject *Py_UNUSED(module), PyObject *list)
{
    Py_ssize_t count = PyList_Size(list);
    handle *objects = count > 0 ? calloc((size_t)count, sizeof *objects) : NULL;
    for (Py_ssize_t i = 0; objects && i < count; i++)
        objects[i] = pobj_unwrap(PyList_GET_ITEM(list, i));
    double seconds =
        objects && PyList_Clear(list) == 0 ? time_foreign_release(objects, (size_t)count) : -1;
    free(objects);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(seconds);
}

/* Four atomic additions: what a crossing pair cannot do without. */
static PyObject *four_atomics(PyObject *Py_UNUSED(module), PyObject *arg)
{
    static _Atomic long first, second;
    long count = PyLong_AsLong(arg);
    double start = now();
    for (long i = 0; i < count; i++)
        first++, second++, first--, second--;
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble((now() - start) / (double)count);
}

static PyMethodDef functions[] = {
    {"retain_release", retain_release, METH_VARARGS, NULL},
    {"foreign_release", foreign_release, METH_O, NULL},
    {"four_atomics", four_atomics, METH_O, NULL},
    {0},
};

static int exec_module(PyObject *Py_UNUSED(module)) { return pobj_import(); }

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ours", .m_methods = functions,
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit_ours(void) { return PyModuleDef_Init(&definition); }
