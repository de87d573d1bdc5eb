/* Holding on to wrappers that are found under a spin lock, and clearing a dropped one's weakrefs.
 *
 * Nothing may be dropped there, since that can run any code. So room is made first, a reference is
 * taken only if it fits, and the list is dropped once the lock is released. A list belongs to one
 * thread. */
#include "support.h"

python_helpers helpers;

PyObject *hold(pobj_object *object)
{
    pobj_lock_take(&object->lock); /* holds up pobj_disown, so the wrapper's memory stays */
    PyObject *wrapper =
        atomic_load(&object->word) & POBJ_WRAPPED ? atomic_load(&object->wrapper) : NULL;
    bool alive = wrapper && refcount_try_incref(wrapper);
    pobj_lock_drop(&object->lock);
    return alive ? wrapper : NULL;
}

static bool make_room(wrapper_list *list)
{
    bool fits =
        pobj_reserve((void **)&list->items, &list->capacity, list->count, 1, sizeof(void *));
    list->out_of_memory |= !fits;
    return fits;
}

bool list_hold(wrapper_list *list, pobj_object *object)
{
    PyObject *wrapper = make_room(list) ? hold(object) : NULL;
    if (wrapper)
        list->items[list->count++] = wrapper;
    return wrapper;
}

bool list_add(wrapper_list *list, PyObject *wrapper)
{
    if (!make_room(list))
        return false;
    list->items[list->count++] = Py_NewRef(wrapper);
    return true;
}

void list_drop(wrapper_list *list)
{
    if (!list->items)
        return;
    while (list->count)
        Py_DECREF(list->items[--list->count]);
    free(list->items);
    *list = (wrapper_list){0};
}

PyObject *list_copy(const wrapper_list *list)
{
    PyObject *result = list->out_of_memory ? PyErr_NoMemory() : PyList_New(0);
    for (size_t i = 0; result && i < list->count; i++)
        if (PyList_Append(result, list->items[i]) < 0)
            Py_CLEAR(result);
    return result;
}

PyObject *list_export(wrapper_list *list)
{
    PyObject *result = list_copy(list);
    list_drop(list);
    return result;
}

/* ---- Weak references to a handle that is dropped ---- */

static PyObject *get_weakrefs;

/* If memory runs out, the callbacks are lost, as they are in CPython. */
PyObject *clear_weakrefs(PyObject *wrapper, const void *except)
{
    if (!_Py_atomic_load_ptr(PyObject_GET_WEAKREFS_LISTPTR(wrapper)))
        return NULL;
    PyObject *pending = PyErr_GetRaisedException();
    PyObject *cleared = PyObject_CallOneArg(get_weakrefs, wrapper);
    PyUnstable_Object_ClearWeakRefsNoCallbacks(wrapper);
    for (Py_ssize_t i = 0; cleared && i < PyList_GET_SIZE(cleared); i++)
        if (PyList_GET_ITEM(cleared, i) == except)
            PyList_SetSlice(cleared, i, i + 1, NULL);
    PyErr_SetRaisedException(pending);
    return cleared;
}

void run_weakref_callbacks(PyObject *cleared)
{
    PyObject *pending = PyErr_GetRaisedException();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(cleared); i++) {
        PyWeakReference *each = (PyWeakReference *)PyList_GET_ITEM(cleared, i);
        PyObject *callback = each->wr_callback;
        if (!callback)
            continue;
        each->wr_callback = NULL;
        PyObject *result = PyObject_CallOneArg(callback, (PyObject *)each);
        if (!result)
            PyErr_WriteUnraisable(callback);
        Py_XDECREF(result);
        Py_DECREF(callback);
    }
    Py_DECREF(cleared);
    PyErr_SetRaisedException(pending);
}

int wrappers_setup(void)
{
    return (get_weakrefs = import_attribute("_weakref", "getweakrefs")) ? 0 : -1;
}
