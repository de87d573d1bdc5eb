/* Reading a tensor's data and history in one step, and making new tensors.
 *
 * A recorded in-place write gives its own tensor a new history, but not the other tensors on that
 * storage. Each tensor therefore remembers how many such writes its history covers, and one that
 * has fallen behind is "stale": differentiating through it is an error. */
#include "autograd.h"

pobj_tensor *checked_tensor(PyObject *value)
{
    pobj_tensor *tensor = as_tensor(value);
    if (!tensor)
        PyErr_Format(PyExc_TypeError, "expected a Tensor, not %T", value);
    else if (!atomic_load(&tensor->geometry))
        PyErr_Format(PyExc_RuntimeError, "this %T is not initialised: call Tensor.__init__()",
                     value);
    else
        return tensor;
    return NULL;
}

/* A writer that fork() left behind, or a daemon thread that the exit has stopped, never ends. */
static bool is_live(uint32_t writer)
{
    return writer && writer == atomic_load(pobj_unstable->fork_epoch) && !Py_IsFinalizing();
}

uint32_t settled_version(pobj_storage *storage)
{
    uint32_t version = atomic_load(&storage->version); /* first: a writer locks, then counts */
    return version - is_live(atomic_load(&storage->writer));
}

bool try_write(pobj_storage *storage)
{
    uint32_t epoch = atomic_load(pobj_unstable->fork_epoch), seen = atomic_load(&storage->writer);
    return !is_live(seen) && atomic_compare_exchange_strong(&storage->writer, &seen, epoch);
}

static POBJ_COLD int refuse_released(PyObject *tensor, snapshot *shot)
{
    drop_snapshot(shot);
    PyObject *name = PyObject_GetAttrString(tensor, "name");
    if (name)
        PyErr_Format(PyExc_RuntimeError, "the data of tensor %S was released by release_data()",
                     name);
    Py_XDECREF(name);
    return -1;
}

int take_snapshot(PyObject *value, int wants, snapshot *shot)
{
    pobj_tensor *tensor = checked_tensor(value);
    *shot = (snapshot){.tensor = tensor};
    if (!tensor)
        return -1;
    shot->geometry = atomic_load(&tensor->geometry);

    pobj_object_lock(&tensor->head);
    pobj_field data = tensor->storage;
    POBJ_PAUSE("snapshot: read");
    pobj_storage *storage = shot->storage = (pobj_storage *)pobj_target(pobj_edge_copy(data));
    bool has_history = pobj_target(tensor->grad_fn), tracked = tensor->requires_grad;
    if ((wants & WITH_ORIGIN) && tracked && has_history)
        shot->from = (origin){pobj_target(pobj_edge_copy(tensor->grad_fn)), tensor->output_index};
    if (storage) { /* here, and in this order, so that the version is no newer than the history */
        shot->version = settled_version(storage);
        shot->rewrites = atomic_load(&storage->rewrites);
    }
    /* A leaf has no history to fall behind, and a stopped tensor that is cut off wants none. */
    bool exempt = tracked ? !has_history : has_history || tensor->detached;
    shot->stale = storage && !exempt && tensor->rewrites != shot->rewrites;
    bool stranded = tensor->stranded && !tracked;
    shot->detached = tensor->detached;
    shot->guarded = tensor->guarded || (tracked && !has_history);
    pobj_object_unlock(&tensor->head);

    if ((wants & WITH_ORIGIN) && tracked && !has_history)
        pobj_retain(shot->from.target = &tensor->head);
    if (!storage && (wants & WITH_DATA))
        return refuse_released(value, shot);
    if (shot->stale && (wants & (WITH_ORIGIN | EVEN_IF_STALE)) == WITH_ORIGIN &&
        (!stranded || !(wants & EVEN_IF_STRANDED))) {
        drop_snapshot(shot);
        raise_policy(POLICY_STALE, &value, 1);
        return -1;
    }
    return 0;
}

void drop_snapshot(snapshot *shot)
{
    if (shot->storage)
        pobj_release(&shot->storage->head);
    if (shot->from.target)
        pobj_release(shot->from.target);
    shot->storage = NULL;
    shot->from.target = NULL;
}

PyObject *array_of_tensor(PyObject *value)
{
    snapshot shot;
    if (take_snapshot(value, WITH_DATA, &shot) < 0)
        return NULL;
    PyObject *array = array_of(shot.storage, shot.geometry);
    drop_snapshot(&shot);
    return array;
}

static pobj_tensor *tensor_on(pobj_storage *storage, int room)
{
    pobj_tensor *tensor = pobj_unstable->tensor_allocate(room);
    if (!tensor) {
        pobj_release((pobj_object *)storage);
        return (pobj_tensor *)PyErr_NoMemory();
    }
    tensor->storage = pobj_edge_of((pobj_object *)storage);
    tensor->rewrites = storage ? atomic_load(&storage->rewrites) : 0;
    return tensor;
}

pobj_tensor *new_tensor(pobj_storage *storage, const pobj_geometry *geometry)
{
    pobj_tensor *tensor = tensor_on(storage, pobj_geometry_room(geometry));
    if (tensor)
        copy_geometry(atomic_load(&tensor->geometry), geometry);
    return tensor;
}

void mark_view(pobj_tensor *tensor, const snapshot *source, bool grad)
{
    tensor->rewrites = source->rewrites;
    tensor->is_view = true;
    /* Not for !grad: a layer's view of a constant can go stale. */
    tensor->detached = source->detached;
    tensor->guarded = source->guarded || source->detached || !grad;
}

pobj_tensor *new_result(PyArrayObject *array, const snapshot *operands, size_t count, bool grad)
{
    const snapshot *source = NULL;
    for (size_t i = 0; i < count && !source; i++)
        if (operands[i].storage && storage_contains(operands[i].storage, array))
            source = &operands[i];
    pobj_storage *storage = source ? source->storage : storage_adopt(array);
    if (source)
        pobj_retain(&storage->head);
    pobj_tensor *tensor = storage ? tensor_on(storage, PyArray_NDIM(array)) : NULL;
    if (!tensor)
        return NULL;
    describe_array(atomic_load(&tensor->geometry), array, storage);
    if (source)
        mark_view(tensor, source, grad);
    return tensor;
}

PyObject *finish_tensor(pobj_tensor *tensor)
{
    if (!tensor)
        return NULL;
    if (pobj_layout(atomic_load(&tensor->geometry)))
        pobj_unstable->mark_hosted(&tensor->head);
    return pobj_unstable->wrap_newborn(&tensor->head);
}

pobj_field put_origin(pobj_tensor *tensor, origin from)
{
    pobj_storage *storage = (pobj_storage *)pobj_target(tensor->storage);
    if (storage)
        tensor->rewrites = atomic_load(&storage->rewrites);
    tensor->output_index = from.index & (MAX_OUTPUTS - 1);
    tensor->requires_grad = from.target;
    tensor->stranded = false;
    if (from.target)
        tensor->detached = tensor->accumulates = false;
    return pobj_edge_swap(&tensor->grad_fn, pobj_edge_of(from.target));
}

PyObject *origin_to_python(origin from)
{
    return from.target ? Py_BuildValue("NI", pobj_wrap(from.target), from.index) : Py_None;
}

int origin_from_python(PyObject *value, origin *from)
{
    *from = (origin){0};
    if (value == Py_None)
        return 0;
    PyObject *wrapper;
    if (PyTuple_Check(value) &&
        PyArg_ParseTuple(value, "O!I", pobj_unstable->wrapper_type, &wrapper, &from->index)) {
        pobj_object *target = from->target = pobj_native_of(wrapper);
        pobj_object_lock(target); /* a layer gets its outputs under it */
        bool exists = pobj_exact_type(target) == node_type
                          ? from->index < ((graph_node *)target)->output_count
                          : pobj_exact_type(target) == pobj_unstable->tensor_type && !from->index &&
                                geometry_at(*from);
        pobj_object_unlock(target);
        if (exists)
            return 0;
    }
    PyErr_SetString(PyExc_TypeError, "expected a leaf or a node, and the index of an output");
    return -1;
}

const pobj_geometry *geometry_at(origin from)
{
    if (pobj_exact_type(from.target) == node_type)
        return output_geometry((graph_node *)from.target, from.index);
    return atomic_load(&((pobj_tensor *)from.target)->geometry);
}

void refill(pobj_tensor *tensor, pobj_storage *storage)
{
    pobj_field_compare_exchange(&tensor->head, &tensor->storage, NULL, &storage->head);
}
