/* The hooks by which C asks Python. The rules, and the wording of errors, live there.
 *
 * The table is filled while pyobjpreserve.tensor is imported, and its functions are kept for good,
 * so a caller that races with install() finds either one alive. */
#include "base.h"

static _Atomic(PyObject *) policy[POLICY_COUNT];

PyObject *call_policy(int which, PyObject *const *args, size_t count)
{
    PyObject *function = atomic_load(&policy[which]);
    if (!function)
        return PyErr_Format(PyExc_RuntimeError, "pyobjpreserve.tensor is not fully imported");
    return PyObject_Vectorcall(function, args, count, NULL);
}

void raise_policy(int which, PyObject *const *args, size_t count)
{
    PyObject *error = call_policy(which, args, count);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

bool check_count(const char *name, Py_ssize_t given, Py_ssize_t expected)
{
    if (given != expected)
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", name, expected, given);
    return given == expected;
}

static PyObject *install(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char *const names[POLICY_COUNT] = {"conform",  "dispatch",    "read",
                                                    "recorded", "changed",     "stale",
                                                    "operate",  "leaf_extras", "layer_extras"};
    const char *name;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "sO", &name, &function))
        return NULL;
    for (int i = 0; i < POLICY_COUNT; i++) {
        if (strcmp(name, names[i]) == 0) {
            pobj_keep_forever(function);
            atomic_store(&policy[i], function);
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "no policy is named %s", name);
}

static PyObject *constant(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_keep_forever(value);
    return Py_NewRef(value);
}

PyMethodDef policy_functions[] = {
    {"constant", constant, METH_O, NULL},
    {"install", install, METH_VARARGS, NULL},
    {0},
};
