/* A module on the version-locked header. */
#include <Python.h>
#include <pyobjpreserve_unstable.h>

static int exec_module(PyObject *Py_UNUSED(module)) { return pobj_import_unstable() ? 0 : -1; }

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module}, {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "unstable_module",
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit_unstable_module(void) { return PyModuleDef_Init(&definition); }
