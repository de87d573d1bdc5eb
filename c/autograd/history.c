/* Reading a tensor's data and history in one step, and making new tensors.
 *
 * A recorded in-place write gives its own tensor a new history, but not the other tensors on that
 * storage. Each tensor therefore remembers how many such writes its history covers, and one that
 * has fallen behind is "stale": differentiating through it is an error.
 *
 * Any thread may write to a tensor, release its data or change its flags. So readers work from a
 * snapshot, which is taken under the tensor's lock. */
#include "tensors.h"

graph_tensor *checked_tensor(PyObject *value)
{
    graph_tensor *tensor = as_tensor(value);
    if (!tensor)
        PyErr_Format(PyExc_TypeError, "expected a Tensor, not %T", value);
    else if (!geometry_of(tensor))
        PyErr_Format(PyExc_RuntimeError, "this %T is not initialised: call Tensor.__init__()",
                     value);
    else
        return tensor;
    return NULL;
}

static uint16_t writer_mark(void) { return (uint16_t)(pobj_fork_number() % UINT16_MAX + 1); }

/* A writer that fork() left behind, or a daemon thread that the exit has stopped, never ends. */
static bool is_live(uint16_t writer)
{
    return POBJ_UNLIKELY(writer) && writer == writer_mark() && !Py_IsFinalizing();
}

uint32_t settled_version(graph_storage *storage)
{
    uint32_t version = atomic_load(&storage->base.version); /* first: a writer locks, then counts */
    return version - is_live(atomic_load(&storage->writer));
}

bool begin_write(graph_storage *storage, uint32_t version)
{
    uint16_t seen = atomic_load(&storage->writer);
    if (is_live(seen) || !atomic_compare_exchange_strong(&storage->writer, &seen, writer_mark()))
        return false;
    if (atomic_compare_exchange_strong(&storage->base.version, &version, version + 1))
        return true;
    end_write(storage);
    return false;
}

void end_write(graph_storage *storage)
{
    POBJ_ASSERT(atomic_load_explicit(&storage->writer, memory_order_relaxed));
    /* Pairs with the swap in begin_write. */
    atomic_store_explicit(&storage->writer, 0, memory_order_release);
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
    graph_tensor *tensor = checked_tensor(value);
    *shot = (snapshot){.tensor = tensor};
    if (!tensor)
        return -1;
    shot->geometry = geometry_of(tensor);

    pobj_object_lock(&tensor->head);
    pobj_field data = tensor->base.storage;
    POBJ_PAUSE("snapshot: read");
    graph_storage *storage = shot->storage =
        (graph_storage *)pobj_edge_target(pobj_edge_copy(data));
    bool has_history = pobj_edge_target(tensor->grad_fn), tracked = tensor->requires_grad;
    if ((wants & WITH_ORIGIN) && tracked && has_history)
        shot->from =
            (origin){pobj_edge_target(pobj_edge_copy(tensor->grad_fn)), tensor->output_index};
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

static graph_tensor *tensor_on(graph_storage *storage, int room)
{
    graph_tensor *tensor =
        (graph_tensor *)pobj_allocate(tensor_type, pobj_geometry_size((size_t)room));
    if (!tensor) {
        pobj_release((pobj_object *)storage);
        return (graph_tensor *)PyErr_NoMemory();
    }
    atomic_init(&tensor->base.geometry, (pobj_geometry *)(tensor + 1));
    tensor->made = moment_now();
    tensor->base.storage = pobj_edge_adopt((pobj_object *)storage);
    tensor->rewrites = storage ? atomic_load(&storage->rewrites) : 0;
    return tensor;
}

graph_tensor *new_tensor(graph_storage *storage, const pobj_geometry *geometry)
{
    graph_tensor *tensor = tensor_on(storage, geometry_room(geometry));
    if (tensor)
        copy_geometry(geometry_of(tensor), geometry);
    return tensor;
}

void mark_view(graph_tensor *tensor, const snapshot *source, bool grad)
{
    tensor->rewrites = source->rewrites;
    tensor->is_view = true;
    /* Not for !grad: a layer's view of a constant can go stale. */
    tensor->detached = source->detached;
    tensor->guarded = source->guarded || source->detached || !grad;
}

graph_tensor *new_result(PyArrayObject *array, const snapshot *operands, size_t count, bool grad)
{
    const snapshot *source = NULL;
    for (size_t i = 0; i < count && !source; i++)
        if (operands[i].storage && storage_contains(operands[i].storage, array))
            source = &operands[i];
    graph_storage *storage = source ? source->storage : storage_adopt(array);
    if (source)
        pobj_retain(&storage->head);
    graph_tensor *tensor = storage ? tensor_on(storage, PyArray_NDIM(array)) : NULL;
    if (!tensor)
        return NULL;
    describe_array(geometry_of(tensor), array, storage);
    if (source)
        mark_view(tensor, source, grad);
    return tensor;
}

PyObject *finish_tensor(graph_tensor *tensor)
{
    if (!tensor)
        return NULL;
    if (layout_of(geometry_of(tensor)))
        pobj_mark_hosted(&tensor->head);
    return pobj_wrap_new(&tensor->head);
}

pobj_field put_origin(graph_tensor *tensor, origin from)
{
    graph_storage *storage = (graph_storage *)pobj_edge_target(tensor->base.storage);
    if (storage)
        tensor->rewrites = atomic_load(&storage->rewrites);
    tensor->output_index = from.index & (MAX_OUTPUTS - 1);
    tensor->requires_grad = from.target;
    tensor->stranded = false;
    if (from.target)
        tensor->detached = tensor->accumulates = false;
    return pobj_edge_swap(&tensor->grad_fn, pobj_edge_adopt(from.target));
}

void refill(graph_tensor *tensor, graph_storage *storage)
{
    pobj_field_compare_exchange(&tensor->head, &tensor->base.storage, NULL, &storage->head);
}
