/* Plumbing for setting up the extension module, which happens on one thread. */
#include "interpreter.h"

PyObject *import_attribute(const char *module, const char *name)
{
    PyObject *imported = PyImport_ImportModule(module);
    PyObject *value = imported ? PyObject_GetAttrString(imported, name) : NULL;
    Py_XDECREF(imported);
    return value;
}

int add_to_module(PyObject *module, PyTypeObject **types, size_t type_count, PyMethodDef **groups,
                  size_t group_count)
{
    for (size_t i = 0; i < type_count; i++)
        if (PyModule_AddType(module, types[i]) < 0)
            return -1;
    for (size_t i = 0; i < group_count; i++)
        if (PyModule_AddFunctions(module, groups[i]) < 0)
            return -1;
    return 0;
}
