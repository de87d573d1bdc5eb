/* Parsing the arguments of a fast call, where it is not the common case. It makes a tuple and a
 * dict of its own, so nothing races. */
#include "interpreter.h"

int parse_fast_call(PyObject *const *args, Py_ssize_t count, PyObject *names, const char *format,
                    char **keywords, ...)
{
    PyObject *tuple = PyTuple_New(count), *dict = tuple ? PyDict_New() : NULL;
    bool ok = dict;
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(args[i]));
    for (Py_ssize_t i = 0; ok && names && i < PyTuple_GET_SIZE(names); i++)
        ok = PyDict_SetItem(dict, PyTuple_GET_ITEM(names, i), args[count + i]) == 0;
    va_list results;
    va_start(results, keywords);
    ok = ok && PyArg_VaParseTupleAndKeywords(tuple, dict, format, keywords, results);
    va_end(results);
    Py_XDECREF(tuple); /* the results are borrowed from the caller's own references */
    Py_XDECREF(dict);
    return ok ? 0 : -1;
}
