/* The steps that change a tensor which other threads may be using: writing in place, and setting or
 * adding to .grad.
 *
 * None of them waits. Each takes a value that was computed from an earlier look, and fails if the
 * tensor has changed since; the caller then computes again. */
#include "passes.h"

static PyObject *version_for_write(PyObject *Py_UNUSED(module), PyObject *value)
{
    snapshot shot;
    if (take_snapshot(value, WITH_DATA, &shot) < 0)
        return NULL;
    bool readonly = shot.storage->base.readonly;
    drop_snapshot(&shot);
    if (readonly)
        return PyErr_Format(PyExc_ValueError, "this tensor shares a read-only array: clone() it");
    return PyLong_FromUnsignedLong(shot.version);
}

static PyObject *write_in_place(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value, *index, *values, *heir;
    unsigned int version;
    snapshot shot, history = {0};
    if (!PyArg_ParseTuple(args, "OIOO!O", &value, &version, &index, &PyArray_Type, &values,
                          &heir) ||
        take_snapshot(value, WITH_DATA, &shot) < 0)
        return NULL;
    PyObject *array = NULL, *result = NULL;
    if ((heir != Py_None && take_snapshot(heir, WITH_ORIGIN | EVEN_IF_STALE, &history) < 0) ||
        !(array = array_of(shot.storage, shot.geometry)))
        goto done;
    if (!begin_write(shot.storage, version)) {
        result = Py_False;
        goto done;
    }
    result = PyObject_SetItem(array, index, values) < 0 ? NULL : Py_True;
    if (result && heir != Py_None) {
        pobj_object_lock(&shot.tensor->head);
        uint32_t rewrites = atomic_fetch_add(&shot.storage->rewrites, 1) + 1;
        history.from.target = pobj_edge_target(put_origin(shot.tensor, history.from));
        shot.tensor->rewrites = rewrites; /* also if it was released meanwhile */
        pobj_object_unlock(&shot.tensor->head);
    }
    end_write(shot.storage);
done:
    Py_XDECREF(array);
    drop_snapshot(&history);
    drop_snapshot(&shot);
    return result;
}

/* ---- .grad ----
 *
 * A .grad that backward made stays the same object as later passes add to it: its storage is
 * replaced by one with the sum, so no reader sees half of one. Whoever takes it from its owner, or
 * wants to build on its value, first ends that by clearing `accumulates`. */

static void set_accumulates(pobj_object *object, bool value)
{
    if (!object)
        return;
    pobj_object_lock(object);
    ((graph_tensor *)object)->accumulates = value;
    pobj_object_unlock(object);
}

static int check_grad_shape(graph_tensor *owner, graph_tensor *grad)
{
    PyObject *expected = shape_of(geometry_of(owner));
    PyObject *found = expected ? shape_of(geometry_of(grad)) : NULL;
    int same = found ? PyObject_RichCompareBool(expected, found, Py_EQ) : -1;
    if (same == 0)
        PyErr_Format(PyExc_ValueError, ".grad must have the tensor's shape %R, not %R", expected,
                     found);
    Py_XDECREF(expected);
    Py_XDECREF(found);
    return same > 0 ? 0 : -1;
}

int set_grad(PyObject *self, PyObject *value)
{
    graph_tensor *tensor = checked_tensor(self), *grad = NULL;
    if (!tensor)
        return -1;
    if (value && value != Py_None &&
        (!(grad = checked_tensor(value)) || check_grad_shape(tensor, grad) < 0))
        return -1;
    set_accumulates((pobj_object *)grad, false); /* the user may share it between tensors */
    pobj_field edge = pobj_edge_new((pobj_object *)grad, POBJ_STRONG_EDGE);
    pobj_object_lock(&tensor->head);
    pobj_object *old = pobj_edge_target(pobj_edge_swap(&tensor->grad, edge));
    pobj_object_unlock(&tensor->head);
    set_accumulates(old, false);
    pobj_release(old);
    return 0;
}

/* False if the owner's .grad is no longer `old`. Only a plain gradient takes later additions. */
static bool swap_grad(graph_tensor *owner, graph_tensor *old, graph_tensor *grad)
{
    set_accumulates(&grad->head, !layout_of(geometry_of(owner)));
    pobj_field edge = pobj_edge_new(&grad->head, POBJ_STRONG_EDGE);
    POBJ_PAUSE("grad: about to swap");
    pobj_object_lock(&owner->head);
    bool unchanged = pobj_edge_target(owner->grad) == (pobj_object *)old;
    if (unchanged)
        edge = pobj_edge_swap(&owner->grad, edge);
    pobj_object_unlock(&owner->head);
    pobj_edge_drop(edge);
    return unchanged;
}

static PyObject *replace_grad(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    graph_tensor *owner, *old, *grad;
    if (!check_count("replace_grad", count, 3) || !(owner = checked_tensor(args[0])) ||
        !(old = checked_tensor(args[1])) || !(grad = checked_tensor(args[2])))
        return NULL;
    return PyBool_FromLong(swap_grad(owner, old, grad));
}

/* 1 if the sum is in place, 0 to try again, 2 if this gradient takes no more, -1 on error. */
static int try_adding(snapshot *shot, PyObject *addend)
{
    PyObject *old = array_of(shot->storage, shot->geometry);
    PyArrayObject *sum = old ? as_array(PyNumber_Add(old, addend)) : NULL;
    if (!sum) {
        Py_XDECREF(old);
        return -1;
    }
    bool fits = array_fits(sum, shot->geometry) && PyArray_IS_C_CONTIGUOUS(sum) &&
                PyArray_IS_C_CONTIGUOUS((PyArrayObject *)old) && !shot->geometry->offset;
    graph_storage *fresh = fits ? storage_adopt(sum) : NULL;
    Py_DECREF(sum);
    Py_DECREF(old);
    if (!fresh)
        return fits ? -1 : 2;
    atomic_store(&fresh->base.version, shot->version + 1);

    graph_tensor *grad = shot->tensor;
    pobj_field edge = pobj_edge_adopt(&fresh->head);
    pobj_object_lock(&grad->head);
    int outcome = !grad->accumulates
                      ? 2
                      : pobj_edge_target(grad->base.storage) == &shot->storage->head &&
                            begin_write(shot->storage, shot->version);
    if (outcome == 1) {
        edge = pobj_edge_swap(&grad->base.storage, edge);
        grad->rewrites = 0;
        end_write(shot->storage);
    }
    pobj_object_unlock(&grad->head);
    pobj_edge_drop(edge);
    return outcome;
}

/* 1 if the sum is in place; 0 if this gradient takes no more, after which its value stays; or -1.
 */
static int add_into(PyObject *old, PyObject *addend)
{
    graph_tensor *grad = as_tensor(old);
    int outcome = addend ? 0 : 2;
    while (outcome == 0) {
        snapshot shot;
        pobj_object_lock(&grad->head);
        bool accumulates = grad->accumulates && !grad->requires_grad;
        pobj_object_unlock(&grad->head);
        if (!accumulates)
            break;
        if (take_snapshot(old, WITH_DATA, &shot) < 0)
            return -1;
        outcome = try_adding(&shot, addend);
        drop_snapshot(&shot);
        if (outcome == 0) { /* a writer may be waiting to attach again */
            Py_BEGIN_ALLOW_THREADS
            Py_END_ALLOW_THREADS
        }
    }
    if (outcome != 1)
        set_accumulates(&grad->head, false);
    return outcome < 0 ? -1 : outcome == 1;
}

static PyObject *add_to_grad(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    graph_tensor *owner, *grad;
    if (!check_count("add_to_grad", count, 2) || !(owner = checked_tensor(args[0])) ||
        !(grad = checked_tensor(args[1])))
        return NULL;
    PyObject *old;
    while ((old = wrap_field(&owner->head, &owner->grad)) == Py_None)
        if (swap_grad(owner, NULL, grad))
            Py_RETURN_NONE;
    if (!old)
        return NULL;
    bool plain = !layout_of(geometry_of(owner));
    PyObject *addend =
        plain && report_read(args[1], READ_AS_VALUES) == 0 ? array_of_tensor(args[1]) : NULL;
    int added = plain && !addend ? -1 : add_into(old, addend);
    Py_XDECREF(addend);
    if (added)
        Py_SETREF(old, added < 0 ? NULL : Py_None);
    return old;
}

PyMethodDef write_functions[] = {
    {"version_for_write", version_for_write, METH_O, NULL},
    {"write_in_place", write_in_place, METH_VARARGS, NULL},
    {"replace_grad", AS_METHOD(replace_grad), METH_FASTCALL, NULL},
    {"add_to_grad", AS_METHOD(add_to_grad), METH_FASTCALL, NULL},
    {0},
};
