/* The methods of RefList and RefSet. Each is one call of the core's list or set, which takes the
 * container's lock. Arguments are converted before it, and results wrapped after it, so threads may
 * share a container freely. */
#include "runtime.h"

static pobj_object *list_of(PyObject *self)
{
    return native_typed(self, &pobj_list_type, "RefList");
}

static PyObject *no_such_item(void)
{
    PyErr_SetString(PyExc_IndexError, "RefList index out of range");
    return NULL;
}

/* The native object of a value that is about to become an item. NULL with an exception. */
static pobj_object *new_item(pobj_object *container, PyObject *value, const char *what)
{
    pobj_object *item = container ? native_checked(value, what) : NULL;
    return item && !pobj_note_edge(container, item) ? (pobj_object *)PyErr_NoMemory() : item;
}

/* __init__(items=()). The format ends with the name of the class. */
static int fill(pobj_object *container, PyObject *args, PyObject *kwargs, const char *format,
                int (*assign)(pobj_object *, pobj_object *const *, size_t))
{
    static char *keywords[] = {"items", NULL};
    PyObject *iterable = NULL;
    if (!container || !PyArg_ParseTupleAndKeywords(args, kwargs, format, keywords, &iterable))
        return -1;
    PyObject *items = iterable ? PySequence_Tuple(iterable) : PyTuple_New(0);
    if (!items)
        return -1;
    size_t count = (size_t)PyTuple_GET_SIZE(items), done = 0;
    pobj_object **natives = pobj_alloc((count + 1) * sizeof *natives);
    while (natives && done < count &&
           (natives[done] =
                new_item(container, PyTuple_GET_ITEM(items, done), strchr(format, ':') + 1)))
        done++;
    if (!natives || (done == count && assign(container, natives, count) != POBJ_OK))
        PyErr_NoMemory();
    free(natives);
    Py_DECREF(items);
    return PyErr_Occurred() ? -1 : 0;
}

static int list_init(PyObject *self, PyObject *args, PyObject *kwargs)
{
    return fill(list_of(self), args, kwargs, "|O:RefList", pobj_list_assign);
}

static PyObject *list_append(PyObject *self, PyObject *value)
{
    pobj_object *list = list_of(self), *item = new_item(list, value, "RefList");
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
static PyObject *snapshot(pobj_object *container, pobj_object **(*read)(pobj_object *, size_t *))
{
    size_t count;
    if (!container)
        return NULL;
    pobj_object **items = read(container, &count);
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

static PyObject *list_snapshot(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return snapshot(list_of(self), pobj_list_items);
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
    pobj_object *item = value ? new_item(list, value, "RefList") : pobj_list_pop(list, index);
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

/* ---- RefSet ---- */

static pobj_object *set_of(PyObject *self) { return native_typed(self, &pobj_set_type, "RefSet"); }

static int set_init(PyObject *self, PyObject *args, PyObject *kwargs)
{
    return fill(set_of(self), args, kwargs, "|O:RefSet", pobj_set_assign);
}

static PyObject *set_add(PyObject *self, PyObject *value)
{
    pobj_object *set = set_of(self), *item = new_item(set, value, "RefSet");
    if (!item)
        return NULL;
    return pobj_set_add(set, item) < 0 ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

/* 1, 0, or -1 with an exception. What is not an Object is in no set. */
static int look_for(PyObject *self, PyObject *value, int (*call)(pobj_object *, pobj_object *))
{
    pobj_object *set = set_of(self);
    return !set ? -1 : is_wrapper(value) && call(set, native_of(value));
}

static int set_contains(PyObject *self, PyObject *value)
{
    return look_for(self, value, pobj_set_contains);
}

static PyObject *set_discard(PyObject *self, PyObject *value)
{
    return look_for(self, value, pobj_set_discard) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *set_remove(PyObject *self, PyObject *value)
{
    int found = look_for(self, value, pobj_set_discard);
    PyObject *error = found ? NULL : PyObject_CallOneArg(PyExc_KeyError, value);
    if (error)
        PyErr_SetRaisedException(error);
    return found > 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_clear(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return pobj_set_clear(set_of(self)) == POBJ_OK ? Py_NewRef(Py_None) : NULL;
}

static Py_ssize_t set_length(PyObject *self)
{
    pobj_object *set = set_of(self);
    return set ? pobj_set_size(set) : -1;
}

static PyObject *set_iterate(PyObject *self)
{
    PyObject *items = snapshot(set_of(self), pobj_set_snapshot);
    PyObject *iterator = items ? PyObject_GetIter(items) : NULL;
    Py_XDECREF(items);
    return iterator;
}

static PyMethodDef set_methods[] = {
    {"add", set_add, METH_O, "add($self, item, /)\n--\n\nAdd an Object, unless it is there."},
    {"discard", set_discard, METH_O,
     "discard($self, item, /)\n--\n\nRemove an item, if it is there."},
    {"remove", set_remove, METH_O,
     "remove($self, item, /)\n--\n\nRemove an item, or raise KeyError."},
    {"clear", set_clear, METH_NOARGS, "clear($self, /)\n--\n\nRemove every item."},
    {0},
};

static PySequenceMethods set_sequence = {.sq_length = set_length, .sq_contains = set_contains};

PyTypeObject SetBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve._runtime.SetBase",
    .tp_base = &Wrapper_Type,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_init = set_init,
    .tp_iter = set_iterate,
    .tp_methods = set_methods,
    .tp_as_sequence = &set_sequence,
};
