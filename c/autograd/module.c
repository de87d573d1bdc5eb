/* pyobjpreserve.tensor._native, which reaches the runtime as any other extension does. */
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
    static const char *const names[POLICY_COUNT] = {"conform",  "dispatch", "read",
                                                    "recorded", "changed",  "stale"};
    const char *name;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "sO", &name, &function))
        return NULL;
    for (int i = 0; i < POLICY_COUNT; i++) {
        if (strcmp(name, names[i]) == 0) {
            pobj_unstable->keep_forever(function);
            atomic_store(&policy[i], function);
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "no policy is named %s", name);
}

static PyObject *constant(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_unstable->keep_forever(value);
    return Py_NewRef(value);
}

static PyMethodDef policy_functions[] = {
    {"constant", constant, METH_O, NULL},
    {"install", install, METH_VARARGS, NULL},
    {0},
};

static int exec_module(PyObject *module)
{
    static bool ready; /* imports of this module do not overlap */
    if (!ready && (pobj_import_unstable() < 0 || PyArray_ImportNumPyAPI() < 0 ||
                   arrays_setup() < 0 || mode_setup() < 0 || node_setup() < 0))
        return -1;
    if (!ready)
        TensorBase_Type.tp_base = NodeBase_Type.tp_base = pobj_unstable->wrapper_type;
    Shape_Type.tp_base = &PyTuple_Type;
    ready = true;
    PyTypeObject *types[] = {&TensorBase_Type, &NodeBase_Type,   &Op_Type,
                             &Sweep_Type,      &GradSwitch_Type, &Shape_Type};
    PyMethodDef *groups[] = {policy_functions,  mode_functions,  tensor_functions,
                             storage_functions, write_functions, running_functions};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i]) < 0)
            return -1;
    for (size_t i = 0; i < sizeof groups / sizeof *groups; i++)
        if (PyModule_AddFunctions(module, groups[i]) < 0)
            return -1;
    return 0;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED},
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pyobjpreserve.tensor._native",
    .m_doc = "The native half of pyobjpreserve.tensor. Private.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
