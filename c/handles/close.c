/* Closing a handle and all that it owns.
 *
 * Any threads may close overlapping parts of a tree at once. Whoever sets HANDLE_CLOSED has the use
 * that stood for being open, and goes on to what that handle owns. A handle that joins an owner
 * meanwhile is caught by this walk or closes itself (take.c). */
#include "freeing.h"

static PyObject *close_name, *plain_close;

PyObject *refuse_use(handle *self, const char *role)
{
    return PyErr_Format(
        PyExc_ValueError,
        atomic_load(&self->state) & HANDLE_READY
            ? "%s %s is closed"
            : "%s %s has no pointer: its __init__ must call super().__init__(pointer)",
        role, Py_TYPE(wrapper_of(self))->tp_name);
}

bool mark_closed(handle *self, bool explicitly)
{
    if (atomic_fetch_or(&self->state, HANDLE_CLOSED) & HANDLE_CLOSED)
        return false;
    if (explicitly) /* Relaxed: ending the use publishes it. */
        atomic_store_explicit(&self->closed_epoch, atomic_load(&pobj_fork_epoch),
                              memory_order_relaxed);
    return true;
}

/* All are marked before any is freed, since a `free` can take long or call back. One that is missed
 * because it is dying, or because memory ran out, holds off its owner until it goes. */
static void close_all_owned(handle *self, closing *how)
{
    wrapper_list owned = {0}, marked = {0};
    this_thread()->unlisted++;
    find_owned(self, SIZE_MAX, &owned);
    for (size_t i = 0; i < owned.count; i++) {
        handle *each = as_handle(owned.items[i]);
        if (!is_open(each) || !list_add(&marked, owned.items[i]))
            continue;
        if (mark_closed(each, how))
            find_owned(each, SIZE_MAX, &owned);
        else
            Py_DECREF(marked.items[--marked.count]);
    }
    if (how && (owned.out_of_memory || marked.out_of_memory)) {
        PyErr_NoMemory();
        report_error(how, PyErr_GetRaisedException(), wrapper_of(self));
    }
    for (size_t i = marked.count; i--;)
        end_use(as_handle(marked.items[i]), how);
    list_drop(&marked);
    list_drop(&owned);
    this_thread()->unlisted--;
}

void close_quietly(handle *self, closing *how)
{
    if (!mark_closed(self, how))
        return;
    if (atomic_load(&self->owned_count))
        close_all_owned(self, how);
    end_use(self, how);
}

/* The plain method is called too where there is another lock to take. */
static bool needs_own_close(handle *each, handle *closed)
{
    PyObject *method = _PyType_LookupRef(Py_TYPE(wrapper_of(each)), close_name);
    bool needs = method != plain_close || (each->tree != closed->tree && tree_is_used(each->tree));
    Py_XDECREF(method);
    return needs && is_on_its_thread(each, this_thread());
}

void call_close_methods(handle *self, closing *how)
{
    wrapper_list owned = {0};
    find_owned(self, SIZE_MAX, &owned);
    for (size_t i = 0; i < owned.count; i++) {
        handle *each = as_handle(owned.items[i]);
        if (!is_open(each))
            continue;
        if (!needs_own_close(each, self)) {
            find_owned(each, SIZE_MAX, &owned);
        } else if (!(atomic_fetch_or(&each->state, HANDLE_ASKED) & HANDLE_ASKED)) {
            PyObject *result = PyObject_CallMethodNoArgs(owned.items[i], close_name);
            if (!result)
                report_error(how, PyErr_GetRaisedException(), owned.items[i]);
            Py_XDECREF(result);
        }
    }
    list_drop(&owned);
}

void close_owned(handle *self, closing *how)
{
    call_close_methods(self, how);
    close_all_owned(self, how);
}

int raise_errors(closing *how)
{
    PyObject *errors = how->errors;
    if (!errors || !PyList_GET_SIZE(errors)) {
        Py_XDECREF(errors);
        return raise_postponed(this_thread());
    }
    PyObject *error = PyList_GET_SIZE(errors) == 1
                          ? Py_NewRef(PyList_GET_ITEM(errors, 0))
                          : PyObject_CallFunction(PyExc_BaseExceptionGroup, "sO",
                                                  "several handles failed to close", errors);
    Py_DECREF(errors);
    if (error)
        PyErr_SetRaisedException(error);
    return -1;
}

int close_setup(PyTypeObject *base)
{
    close_name = PyUnicode_InternFromString("close");
    plain_close = close_name ? _PyType_LookupRef(base, close_name) : NULL;
    return plain_close ? 0 : -1;
}
