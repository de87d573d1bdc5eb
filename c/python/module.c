/* pyobjpreserve._runtime: the process's one copy of the library. It stands above every floor, sets
 * each up once, and exports its names. Imports of it do not overlap, so nothing races. */
#include "../handles/declared.h"

static PyObject *counts(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_object *object = native_checked(value, "counts()");
    if (!object)
        return NULL;
    uint64_t word = mirror_free_word(object);
    return Py_BuildValue("IIO", POBJ_STRONG(word), POBJ_WEAK(word) - 1,
                         word & POBJ_WRAPPED ? Py_True : Py_False);
}

static PyObject *live_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromSize_t(pobj_live_count());
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *value)
{
    pobj_object *object = native_checked(value, "this call");
    return object ? PyLong_FromVoidPtr(object) : NULL;
}

static PyMethodDef functions[] = {
    {"counts", counts, METH_O, NULL},
    {"live_count", live_count, METH_NOARGS,
     "live_count()\n--\n\nThe native objects not yet destroyed, in the whole process."},
    {"address_of", address_of, METH_O, NULL},
    {0},
};

static int check_interpreter(void)
{
    const char *problem = NULL;
    if (PyInterpreterState_Get() != PyInterpreterState_Main())
        problem = "pyobjpreserve cannot be imported in a subinterpreter: its objects and its drain "
                  "thread belong to the whole process";
    else if (Py_Version < 0x030D0200)
        problem = "pyobjpreserve needs Python 3.13.2 or later: free-threaded 3.13.0 and 3.13.1 "
                  "abort when a __del__ races with the collector";
    else if (!gate_is_open())
        problem = "pyobjpreserve cannot be imported again once the interpreter has begun to exit";
    if (problem)
        PyErr_SetString(PyExc_ImportError, problem);
    return problem ? -1 : 0;
}

/* Once for the process, however often the module is imported. Imports of it do not overlap. */
static int setup(void)
{
    static int (*const steps[])(void) = {refcount_setup, classes_setup,    drain_setup,
                                         gate_setup,     verdicts_setup,   mirror_setup,
                                         handles_setup,  collection_setup, shutdown_setup};
    static size_t done;
    for (; done < sizeof steps / sizeof *steps; done++)
        if (steps[done]() < 0)
            return -1;
    return 0;
}

static int exec_module(PyObject *module)
{
    PyTypeObject *types[] = {
        &Wrapper_Type,  &NativeType_Type, &Field_Type,  &WeakField_Type, &Ref_Type,   &WeakRef_Type,
        &ListBase_Type, &SetBase_Type,    &Member_Type, &Box_Type,       &Lease_Type,
    };
    PyMethodDef *groups[] = {functions,        class_functions, drain_functions,
                             census_functions, site_functions,  pointer_functions};
    if (check_interpreter() < 0 || setup() < 0 || handles_export(module) < 0 ||
        add_to_module(module, types, Py_ARRAY_LENGTH(types), groups, Py_ARRAY_LENGTH(groups)) < 0)
        return -1;
    if (PyModule_Add(module, "prompt_free", PyBool_FromLong(refcount_merges())) < 0)
        return -1;
    return add_capsules(module);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED},
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pyobjpreserve._runtime",
    .m_doc = "The native half of pyobjpreserve. Private.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__runtime(void) { return PyModuleDef_Init(&definition); }
