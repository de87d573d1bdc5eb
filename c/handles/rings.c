/* The steps of the search for rings, which _handles/_order.py makes.
 *
 * A ring is a cycle of idle handles that wait for each other, and for nothing else. Its members are
 * marked as unreached, and an owner with that mark no longer keeps what it owns. The members of
 * each cycle that remains get one number, and then no longer hold each other.
 *
 * Any threads may search at once, and free members meanwhile. A mark is never taken back, and each
 * thread looks for the remaining cycles only after it has set the marks itself. */
#include "relations.h"

static handle *checked(PyObject *wrapper)
{
    return is_handle(wrapper)
               ? as_handle(wrapper)
               : (handle *)PyErr_Format(PyExc_TypeError, "a ring is made of handles");
}

/* Up to so many of its holders, and of those that it owns, with None for any that are being
 * dropped. None in place of the list unless it is an idle handle. */
static PyObject *waits_for(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *wrapper;
    Py_ssize_t most = PY_SSIZE_T_MAX;
    if (!PyArg_ParseTuple(args, "O|n", &wrapper, &most))
        return NULL;
    if (!is_handle(wrapper) || !is_idle(atomic_load(&as_handle(wrapper)->state)))
        Py_RETURN_NONE;
    handle *self = as_handle(wrapper);
    wrapper_list list = {0};
    bool has_dropped = find_holders(self, (size_t)most, true, &list);
    size_t holders = list.count;
    find_owned(self, (size_t)most, &list);
    size_t owned = atomic_load(&self->owned_count);
    if (has_dropped || list.count - holders < Py_MIN((size_t)most, owned))
        list_add(&list, Py_None);
    return list_export(&list);
}

/* Makes a handle the first of those that its owner lists. */
static PyObject *put_first(PyObject *Py_UNUSED(module), PyObject *wrapper)
{
    handle *self = checked(wrapper);
    if (!self)
        return NULL;
    handle *owner = atomic_load(&self->state) & HANDLE_READY ? owner_of(self) : NULL;
    if (owner) {
        pobj_lock_take(&owner->head.lock);
        if (!(atomic_load(&self->state) & HANDLE_FREED)) { /* so it is still in the list */
            leave_siblings(self);
            join_siblings(self, owner);
        }
        pobj_lock_drop(&owner->head.lock);
    }
    Py_RETURN_NONE;
}

/* Returns whether it is still idle, and so has been marked. */
static PyObject *mark_if_idle(PyObject *wrapper, uint64_t mark)
{
    handle *self = checked(wrapper);
    if (!self)
        return NULL;
    uint64_t state = atomic_load(&self->state);
    while (is_idle(state))
        if (atomic_compare_exchange_weak(&self->state, &state, state | mark))
            Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}

static PyObject *mark_unreached(PyObject *Py_UNUSED(module), PyObject *wrapper)
{
    return mark_if_idle(wrapper, HANDLE_UNREACHED);
}

static PyObject *mark_searched(PyObject *Py_UNUSED(module), PyObject *wrapper)
{
    return mark_if_idle(wrapper, HANDLE_SEARCHED);
}

/* Gives a tuple of handles one number, unless they have one. */
static PyObject *join_ring(PyObject *Py_UNUSED(module), PyObject *members)
{
    static pobj_lock lock;
    static uint64_t last_ring;
    Py_ssize_t count = PyTuple_Check(members) ? PyTuple_GET_SIZE(members) : 0;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!checked(PyTuple_GET_ITEM(members, i)))
            return NULL;
    bool is_new = false;
    pobj_lock_take(&lock);
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t ring = atomic_load(&as_handle(PyTuple_GET_ITEM(members, i))->ring);
        is_new |= !ring || ring != atomic_load(&as_handle(PyTuple_GET_ITEM(members, 0))->ring);
    }
    last_ring += is_new;
    for (Py_ssize_t i = 0; is_new && i < count; i++)
        atomic_store(&as_handle(PyTuple_GET_ITEM(members, i))->ring, last_ring);
    pobj_lock_drop(&lock);
    Py_RETURN_NONE;
}

PyMethodDef ring_functions[] = {
    {"waits_for", waits_for, METH_VARARGS, NULL},
    {"put_first", put_first, METH_O, NULL},
    {"mark_unreached", mark_unreached, METH_O, NULL},
    {"mark_searched", mark_searched, METH_O, NULL},
    {"join_ring", join_ring, METH_O, NULL},
    {0},
};
