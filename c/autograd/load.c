/* Fills pyobjpreserve.tensor._native. NumPy is imported only now, not with the runtime. */
#define POBJ_IMPORTS_NUMPY
#include "autograd.h"

static _Atomic(PyObject *) policy[POLICY_COUNT];

PyObject *call_policy(int which, PyObject *const *args, size_t count)
{
    PyObject *function = atomic_load(&policy[which]);
    if (!function)
        return PyErr_Format(PyExc_RuntimeError, "pyobjpreserve.tensor is not fully imported");
    return PyObject_Vectorcall(function, args, count, NULL);
}

bool check_count(const char *name, Py_ssize_t given, Py_ssize_t expected)
{
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", name, expected, given);
    return given == expected;
}

static PyObject *install(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char *const names[POLICY_COUNT] = {"conform", "dispatch", "read", "recorded"};
    const char *name;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "sO", &name, &function))
        return NULL;
    for (int i = 0; i < POLICY_COUNT; i++) {
        if (strcmp(name, names[i]) == 0) {
            refcount_keep_forever(function);
            atomic_store(&policy[i], function);
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "no policy is named %s", name);
}

static PyObject *constant(PyObject *Py_UNUSED(module), PyObject *value)
{
    refcount_keep_forever(value);
    return Py_NewRef(value);
}

static PyMethodDef load_functions[] = {
    {"constant", constant, METH_O, NULL},
    {"install", install, METH_VARARGS, NULL},
    {0},
};

PyObject *load_autograd(PyObject *Py_UNUSED(self), PyObject *module)
{
    static bool ready; /* the import lock of the calling module guards it */
    if (!PyModule_Check(module))
        return PyErr_Format(PyExc_TypeError, "load_autograd() needs a module");
    if (!ready && (PyArray_ImportNumPyAPI() < 0 || arrays_setup() < 0 || mode_setup() < 0))
        return NULL;
    if (!ready)
        pobj_type_enlist(&node_type);
    ready = true;
    PyTypeObject *types[] = {&TensorBase_Type, &NodeBase_Type, &Op_Type, &Sweep_Type};
    PyMethodDef *groups[] = {load_functions, mode_functions, tensor_functions, write_functions};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i]) < 0)
            return NULL;
    for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
        if (PyModule_AddFunctions(module, groups[i]) < 0)
            return NULL;
    Py_RETURN_NONE;
}
