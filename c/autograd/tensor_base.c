/* TensorBase, the part of Tensor that reads the native struct.
 *
 * The geometry is set once and read with no lock. Any thread may change the rest, so each method
 * takes the tensor's lock or works from a snapshot. */
#include "classes.h"

static PyObject *tensor_initialize(PyObject *self, PyObject *args)
{
    PyObject *value, *layout;
    if (!PyArg_ParseTuple(args, "OO", &value, &layout))
        return NULL;
    graph_tensor *tensor = (graph_tensor *)pobj_borrow_as(self, tensor_type);
    PyArrayObject *array = tensor ? as_array(Py_NewRef(value)) : NULL;
    if (!array)
        return NULL;
    graph_storage *storage = storage_adopt(array);
    pobj_geometry *geometry = pobj_alloc(pobj_geometry_size((size_t)PyArray_NDIM(array) + 1));
    bool first = false;
    if (storage && geometry) {
        geometry->tagged = false;
        describe_array(geometry, array, storage);
        pobj_object_lock(&tensor->head);
        if ((first = !geometry_of(tensor))) {
            if (layout != Py_None) {
                set_layout(geometry, Py_NewRef(layout));
                pobj_mark_hosted(&tensor->head);
            }
            tensor->own_geometry = true;
            atomic_store(&tensor->base.geometry, geometry);
            tensor->base.storage = pobj_edge_adopt(&storage->head);
        }
        pobj_object_unlock(&tensor->head);
    }
    Py_DECREF(array);
    if (first)
        Py_RETURN_NONE;
    pobj_release((pobj_object *)storage);
    free(geometry);
    if (!storage || !geometry)
        return PyErr_NoMemory();
    return PyErr_Format(PyExc_RuntimeError, "a Tensor is initialised only once; use copy_()");
}

static PyObject *tensor_array(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return report_read(self, READ_AS_VALUES) < 0 ? NULL : array_of_tensor(self);
}

static PyObject *tensor_peek_array(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return array_of_tensor(self);
}

static PyObject *tensor_is_sole_user(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    snapshot shot;
    if (take_snapshot(self, WITH_DATA, &shot) < 0)
        return NULL;
    /* The references are the tensor's, ours and perhaps a wrapper's. An exported array would hold
     * that wrapper, beside the pin and us. */
    uint64_t word = pobj_word(&shot.storage->head);
    PyObject *wrapper = word & POBJ_WRAPPED ? pobj_wrap(&shot.storage->head) : NULL;
    bool sole = (uint32_t)word == (wrapper ? 3 : 2) && (!wrapper || Py_REFCNT(wrapper) == 2) &&
                shot.storage->base.host_owned && is_exclusive(shot.storage->base.context);
    Py_XDECREF(wrapper);
    drop_snapshot(&shot);
    return PyBool_FromLong(sole);
}

static PyObject *tensor_storage(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    snapshot shot;
    if (report_read(self, READ_AS_VALUES) < 0 || take_snapshot(self, WITH_DATA, &shot) < 0)
        return NULL;
    return wrap_and_release(&shot.storage->head);
}

static PyObject *tensor_peek_storage(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    graph_tensor *tensor = checked_tensor(self);
    return tensor ? wrap_field(&tensor->head, &tensor->base.storage) : NULL;
}

static PyObject *tensor_release_data(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    graph_tensor *tensor = checked_tensor(self);
    if (!tensor)
        return NULL;
    pobj_field_store(&tensor->head, &tensor->base.storage, NULL);
    Py_RETURN_NONE;
}

static PyObject *tensor_refill(PyObject *self, PyObject *value)
{
    graph_tensor *tensor = checked_tensor(self);
    pobj_object *storage = tensor ? pobj_borrow_as(value, storage_type) : NULL;
    if (!storage)
        return NULL;
    const pobj_geometry *at = geometry_of(tensor);
    int64_t low, high;
    pobj_extent((size_t)PyDataType_ELSIZE(descr_of(at->dtype)), at->ndim, at->dims,
                at->dims + at->ndim, &low, &high);
    if (at->offset + (size_t)high > pobj_storage_size(storage))
        return PyErr_Format(PyExc_ValueError, "the storage is too small for this tensor");
    refill(tensor, (graph_storage *)storage);
    Py_RETURN_NONE;
}

static bool same_places(const pobj_geometry *a, const pobj_geometry *b)
{
    bool same = a->dtype == b->dtype && a->ndim == b->ndim && a->offset == b->offset;
    for (int i = 0; same && i < a->ndim; i++)
        same = a->dims[i] == b->dims[i] &&
               (a->dims[i] <= 1 || a->dims[a->ndim + i] == b->dims[a->ndim + i]);
    return same;
}

static PyObject *tensor_rebind(PyObject *self, PyObject *source)
{
    snapshot shot;
    graph_tensor *tensor = checked_tensor(self);
    if (!tensor || take_snapshot(source, WITH_DATA, &shot) < 0)
        return NULL;
    bool same = same_places(geometry_of(tensor), shot.geometry);
    pobj_field edge = pobj_edge_adopt(&shot.storage->head);
    if (same) {
        pobj_object_lock(&tensor->head);
        edge = pobj_edge_swap(&tensor->base.storage, edge);
        tensor->rewrites = atomic_load(&shot.storage->rewrites);
        tensor->accumulates = false;
        if (tensor->requires_grad && !pobj_edge_target(tensor->grad_fn))
            atomic_store(&shot.storage->of_parameter, true);
        pobj_object_unlock(&tensor->head);
    }
    pobj_edge_drop(edge);
    return PyBool_FromLong(same);
}

static PyObject *tensor_has_shape_of(PyObject *self, PyObject *value)
{
    graph_tensor *tensor = checked_tensor(self), *other = tensor ? checked_tensor(value) : NULL;
    int same = other ? same_shape(geometry_of(tensor), geometry_of(other)) : -1;
    return same < 0 ? NULL : PyBool_FromLong(same);
}

static PyObject *tensor_origin(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    snapshot shot;
    if (take_snapshot(self, WITH_ORIGIN | EVEN_IF_STALE, &shot) < 0)
        return NULL;
    PyObject *result = origin_to_python(shot.from);
    drop_snapshot(&shot);
    return result;
}

static PyObject *tensor_check_history(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    snapshot shot;
    if (take_snapshot(self, WITH_ORIGIN, &shot) < 0)
        return NULL;
    drop_snapshot(&shot);
    Py_RETURN_NONE;
}

static PyObject *tensor_alias(PyObject *self, PyObject *args)
{
    PyObject *history = Py_None, *layout = NULL;
    int is_view = 0;
    origin from;
    snapshot shot;
    if (!PyArg_ParseTuple(args, "|OpO", &history, &is_view, &layout) ||
        origin_from_python(history, &from) < 0 || report_read(self, READ_TRACEABLY) < 0 ||
        take_snapshot(self, 0, &shot) < 0)
        return NULL;
    geometry_buffer changed;
    if (layout) {
        memcpy(&changed, shot.geometry, pobj_geometry_size(shot.geometry->ndim));
        set_layout(&changed.geometry, layout == Py_None ? NULL : layout);
    }
    graph_tensor *alias = new_tensor(shot.storage, layout ? &changed.geometry : shot.geometry);
    if (!alias)
        return NULL;
    if (is_view)
        mark_view(alias, &shot, true);
    else
        alias->detached = alias->is_view = true;
    pobj_retain(from.target);
    put_origin(alias, from);
    return finish_tensor(alias);
}

static PyMethodDef tensor_methods[] = {
    {"_initialize", tensor_initialize, METH_VARARGS, NULL},
    {"_array", tensor_array, METH_NOARGS, NULL},
    {"_peek_array", tensor_peek_array, METH_NOARGS, NULL},
    {"_is_sole_user", tensor_is_sole_user, METH_NOARGS, NULL},
    {"_export", tensor_export, METH_O, NULL},
    {"_peek_storage", tensor_peek_storage, METH_NOARGS, NULL},
    {"_refill", tensor_refill, METH_O, NULL},
    {"_rebind", tensor_rebind, METH_O, NULL},
    {"_has_shape_of", tensor_has_shape_of, METH_O, NULL},
    {"_origin", tensor_origin, METH_NOARGS, NULL},
    {"_check_history", tensor_check_history, METH_NOARGS, NULL},
    {"_alias", tensor_alias, METH_VARARGS, NULL},
    {"storage", tensor_storage, METH_NOARGS,
     "storage($self, /)\n--\n\nThe Storage that this tensor shares with its aliases."},
    {"release_data", tensor_release_data, METH_NOARGS,
     "release_data($self, /)\n--\n\n"
     "Drop this tensor's hold on its storage. Shape, dtype, history and .grad stay."},
    {0},
};

enum {
    SHAPE,
    NDIM,
    DTYPE,
    LAYOUT,
    SERIAL,
    GRAD,
    GRAD_FN,
    VERSION,
    HAS_DATA,
    STOPPED,
    TRACKED,
    IS_LEAF,
    GUARDED,
    IS_VIEW,
    EARLY_VIEW,
    STORAGE_KEY
};

static PyObject *get_attribute(PyObject *self, void *closure)
{
    graph_tensor *tensor = checked_tensor(self);
    if (!tensor)
        return NULL;
    const pobj_geometry *geometry = geometry_of(tensor);
    switch ((intptr_t)closure) {
    case SHAPE:
        return public_shape_of(geometry);
    case NDIM:
        return PyLong_FromLong(geometry->ndim);
    case DTYPE:
        return Py_NewRef(descr_of(geometry->dtype & ~POBJ_SWAPPED));
    case LAYOUT:
        return Py_NewRef(layout_or_none(geometry));
    case SERIAL:
        return PyLong_FromUnsignedLongLong(tensor->made.serial);
    case GRAD:
        return wrap_field(&tensor->head, &tensor->grad);
    case GRAD_FN: {
        PyObject *node = wrap_field(&tensor->head, &tensor->grad_fn);
        if (node && as_tensor(node))
            Py_SETREF(node, Py_None);
        return node;
    }
    }
    pobj_object_lock(&tensor->head);
    graph_storage *storage = (graph_storage *)pobj_edge_target(tensor->base.storage);
    uint32_t version = storage ? atomic_load(&storage->base.version) : 0;
    bool tracked = tensor->requires_grad, guarded = tensor->guarded, is_view = tensor->is_view;
    bool is_leaf = pobj_type_of(pobj_edge_target(tensor->grad_fn)) != node_type;
    bool early = storage && atomic_load(&storage->of_parameter) && is_view && !guarded &&
                 !tensor->detached && !tracked;
    pobj_object_unlock(&tensor->head);
    switch ((intptr_t)closure) {
    case VERSION:
        return PyLong_FromUnsignedLong(version);
    case IS_VIEW:
        return PyBool_FromLong(is_view);
    case EARLY_VIEW:
        return PyBool_FromLong(early);
    case STORAGE_KEY:
        return PyLong_FromVoidPtr(storage);
    case HAS_DATA:
        return PyBool_FromLong(storage != NULL);
    case STOPPED:
        return PyBool_FromLong(!tracked);
    case TRACKED:
        return PyBool_FromLong(tracked);
    case IS_LEAF:
        return PyBool_FromLong(is_leaf);
    default:
        return PyBool_FromLong(guarded);
    }
}

static int set_attribute(PyObject *self, PyObject *value, void *closure)
{
    if ((intptr_t)closure == GRAD)
        return set_grad(self, value);
    graph_tensor *tensor = checked_tensor(self);
    if (!tensor)
        return -1;
    if (!value || !(PyBool_Check(value) || PyArray_IsScalar(value, Bool))) {
        PyErr_Format(PyExc_TypeError,
                     "stop_gradient and requires_grad must be True or False, not %T",
                     value ? value : Py_None);
        return -1;
    }
    bool tracked = PyObject_IsTrue(value) == ((intptr_t)closure == TRACKED);
    if (tracked && is_complex(geometry_of(tensor)->dtype)) {
        PyErr_SetString(PyExc_TypeError, "complex tensors cannot have gradients");
        return -1;
    }
    pobj_object_lock(&tensor->head);
    tensor->requires_grad = tracked;
    graph_storage *storage = (graph_storage *)pobj_edge_target(tensor->base.storage);
    if (storage && !tensor->is_view && !pobj_edge_target(tensor->grad_fn))
        atomic_store(&storage->of_parameter, tracked);
    pobj_object_unlock(&tensor->head);
    return 0;
}

#define READ_ONLY(name, which, doc) {name, get_attribute, NULL, doc, (void *)which}
#define WRITABLE(name, which, doc) {name, get_attribute, set_attribute, doc, (void *)which}

static PyGetSetDef tensor_getset[] = {
    READ_ONLY("shape", SHAPE, "The size of each axis, as a tuple."),
    READ_ONLY("ndim", NDIM, "The number of axes."),
    READ_ONLY("dtype", DTYPE, "The NumPy dtype, in native byte order."),
    READ_ONLY("grad_fn", GRAD_FN, "The node that made this tensor, or None for a leaf."),
    READ_ONLY("is_leaf", IS_LEAF, "Whether no recorded op made this tensor."),
    READ_ONLY("inplace_version", VERSION, "In-place writes to the storage so far; 0 if released."),
    READ_ONLY("has_data", HAS_DATA, "False after release_data()."),
    READ_ONLY("_layout", LAYOUT, NULL),
    READ_ONLY("_serial", SERIAL, NULL),
    READ_ONLY("_guarded", GUARDED, NULL),
    READ_ONLY("_is_view", IS_VIEW, NULL),
    READ_ONLY("_is_early_view", EARLY_VIEW, NULL),
    READ_ONLY("_storage_key", STORAGE_KEY, NULL),
    WRITABLE("grad", GRAD, "The gradient that backward has accumulated, or None."),
    WRITABLE("stop_gradient", STOPPED, "Whether gradients stop here."),
    WRITABLE("requires_grad", TRACKED, "The opposite of stop_gradient."),
    {0},
};

PyTypeObject TensorBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.TensorBase",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = tensor_methods,
    .tp_getset = tensor_getset,
    .tp_as_number = &tensor_operators,
    .tp_as_buffer = &tensor_buffer,
};

static PyObject *adopt(PyObject *Py_UNUSED(module), PyObject *value)
{
    PyArrayObject *array = as_array(Py_NewRef(value));
    PyObject *tensor = array ? finish_tensor(new_result(array, NULL, 0, true)) : NULL;
    Py_XDECREF(array);
    return tensor;
}

static PyObject *made_since(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *value;
    unsigned long long serial;
    long long time;
    if (!PyArg_ParseTuple(args, "O(KL)", &value, &serial, &time))
        return NULL;
    graph_node *node = (graph_node *)pobj_borrow_if(value, node_type);
    graph_tensor *tensor = node ? NULL : checked_tensor(value);
    if (!node && !tensor)
        return NULL;
    return PyBool_FromLong(
        moment_follows(node ? node->made : tensor->made, (moment){serial, time}));
}

static PyObject *now(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return moment_to_python(moment_now());
}

PyMethodDef tensor_functions[] = {
    {"adopt", adopt, METH_O, NULL},
    {"made_since", made_since, METH_VARARGS, NULL},
    {"now", now, METH_NOARGS, NULL},
    {0},
};
