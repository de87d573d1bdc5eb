/* pyobjpreserve.tensor._native: sets up each floor, once for the process, and exports its names.
 * Imports of this module do not overlap, so nothing races. */
#include "classes.h"

static int setup(void)
{
    const pobj_unstable_table *runtime = pobj_import_unstable();
    if (!runtime || mode_setup() < 0 || annex_setup(runtime) < 0 || arrays_setup() < 0 ||
        ufuncs_setup() < 0 || node_setup() < 0 || sweep_setup() < 0)
        return -1;
    TensorBase_Type.tp_base = NodeBase_Type.tp_base = pobj_wrapper_base();
    Shape_Type.tp_base = &PyTuple_Type;
    return 0;
}

static int exec_module(PyObject *module)
{
    static bool ready;
    if (!ready && setup() < 0)
        return -1;
    ready = true;
    PyTypeObject *types[] = {&TensorBase_Type, &NodeBase_Type,   &Op_Type,
                             &Sweep_Type,      &GradSwitch_Type, &Shape_Type};
    PyMethodDef *groups[] = {policy_functions,   mode_functions,  tensor_functions,
                             storage_functions,  write_functions, running_functions,
                             operator_functions, sweep_functions};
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
