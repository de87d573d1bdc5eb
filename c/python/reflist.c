/* The methods of RefList. Each is one call of the core's list. */
#include "runtime.h"

static pobj_object *list_of(PyObject *self) { return native_typed(self, &pobj_list_type, "RefList"); }

static PyObject *no_such_item(void)
{
    PyErr_SetString(PyExc_IndexError, "RefList index out of range");
    return NULL;
}

static int list_init(PyObject *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"items", NULL};
    PyObject *iterable = NULL;
    pobj_object *list = list_of(self);
    if (!list || !PyArg_ParseTupleAndKeywords(args, kwargs, "|O:RefList", keywords, &iterable))
        return -1;
    PyObject *items = iterable ? PySequence_Tuple(iterable) : PyTuple_New(0);
    if (!items)
        return -1;
    size_t count = (size_t)PyTuple_GET_SIZE(items), done = 0;
    pobj_object **natives = pobj_alloc((count + 1) * sizeof *natives);
    while (natives && done < count &&
           (natives[done] = native_checked(PyTuple_GET_ITEM(items, done), "RefList")))
        done++;
    if (!natives || (done == count && pobj_list_assign(list, natives, count) != POBJ_OK))
        PyErr_NoMemory();
    free(natives);
    Py_DECREF(items);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *list_append(PyObject *self, PyObject *value)
{
    pobj_object *list = list_of(self), *item = list ? native_checked(value, "RefList") : NULL;
    if (!item)
        return NULL;
    return pobj_list_append(list, item) == POBJ_OK ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *list_pop(PyObject *self, PyObject *args)
{
    Py_ssize_t index = -1;
    pobj_object *list = list_of(self);
    if (!list || !PyArg_ParseTuple(args, "|n:pop", &index))
        return NULL;
    pobj_object *item = pobj_list_pop(list, index);
    return item ? wrap_owned(item) : no_such_item();
}

static PyObject *list_clear(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    pobj_object *list = list_of(self);
    if (!list)
        return NULL;
    pobj_list_clear(list);
    Py_RETURN_NONE;
}

static Py_ssize_t list_length(PyObject *self)
{
    pobj_object *list = list_of(self);
    return list ? pobj_list_size(list) : -1;
}

/* The items at one moment, as a Python list. */
static PyObject *list_snapshot(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    size_t count;
    pobj_object *list = list_of(self);
    if (!list)
        return NULL;
    pobj_object **items = pobj_list_items(list, &count);
    if (!items)
        return PyErr_NoMemory();
    PyObject *result = PyList_New(0);
    for (size_t i = 0; i < count; i++) {
        PyObject *item = result ? pobj_wrap(items[i]) : NULL;
        if (!item || PyList_Append(result, item) < 0)
            Py_CLEAR(result);
        Py_XDECREF(item);
        pobj_release(items[i]);
    }
    free(items);
    return result;
}

static PyObject *list_subscript(PyObject *self, PyObject *key)
{
    if (PySlice_Check(key)) {
        PyObject *items = list_snapshot(self, NULL);
        PyObject *slice = items ? PyObject_GetItem(items, key) : NULL;
        Py_XDECREF(items);
        return slice;
    }
    Py_ssize_t index = PyNumber_AsSsize_t(key, PyExc_IndexError);
    pobj_object *list = PyErr_Occurred() ? NULL : list_of(self);
    if (!list)
        return NULL;
    pobj_object *item = pobj_list_get(list, index);
    return item ? wrap_owned(item) : no_such_item();
}

static int list_assign(PyObject *self, PyObject *key, PyObject *value)
{
    Py_ssize_t index = PyNumber_AsSsize_t(key, PyExc_IndexError);
    pobj_object *list = PyErr_Occurred() ? NULL : list_of(self);
    if (!list)
        return -1;
    pobj_object *item = value ? native_checked(value, "RefList") : pobj_list_pop(list, index);
    if (value && !item)
        return -1;
    bool found = value ? pobj_list_set(list, index, item) == POBJ_OK : item != NULL;
    if (!value)
        pobj_release(item);
    return found ? 0 : (no_such_item(), -1);
}

static PyMethodDef list_methods[] = {
    {"append", list_append, METH_O, "append($self, item, /)\n--\n\nAdd an Object at the end."},
    {"pop", list_pop, METH_VARARGS, "pop($self, index=-1, /)\n--\n\nRemove and return an item."},
    {"clear", list_clear, METH_NOARGS, "clear($self, /)\n--\n\nRemove every item."},
    {"_snapshot", list_snapshot, METH_NOARGS, NULL},
    {0},
};

static PyMappingMethods list_mapping = {list_length, list_subscript, list_assign};

PyTypeObject ListBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.ListBase",
    .tp_base = &Wrapper_Type,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_init = list_init,
    .tp_methods = list_methods,
    .tp_as_mapping = &list_mapping,
};
