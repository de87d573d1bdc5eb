/* The part of Node that reads the native struct, and the steps by which a layer's context becomes
 * a node: link the inputs and attach the outputs. */
#include "autograd.h"

graph_node *node_of(PyObject *self) { return (graph_node *)pobj_borrow_as(self, node_type); }

graph_node *layer_of(PyObject *self, PyObject *values)
{
    graph_node *node = node_of(self);
    if (node && (node->op || !PyTuple_Check(values) || PyTuple_GET_SIZE(values) >= MAX_OUTPUTS))
        return (graph_node *)PyErr_Format(
            PyExc_ValueError, "a layer takes a tuple of fewer than %d tensors", MAX_OUTPUTS);
    return node;
}

static PyObject *used_twice(void)
{
    return PyErr_Format(PyExc_RuntimeError, "a layer's context serves one call of apply()");
}

/* A tensor's own value, or a container whose tensors Python must look for. */
static bool needs_unpacking(PyObject *value)
{
    pobj_tensor *tensor = as_tensor(value);
    if (tensor)
        return atomic_load(&tensor->geometry) && pobj_layout(atomic_load(&tensor->geometry));
    return PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value);
}

static PyObject *node_link(PyObject *self, PyObject *const *args, Py_ssize_t given)
{
    mode_flags mode;
    graph_node *node = check_count("_link", given, 2) ? layer_of(self, args[0]) : NULL;
    if (!node || read_mode(&mode) < 0)
        return NULL;
    PyObject *const *values = &PyTuple_GET_ITEM(args[0], 0);
    size_t size = (size_t)PyTuple_GET_SIZE(args[0]);
    if (args[1] == Py_True) { /* only the plain case */
        for (size_t i = 0; i < size; i++)
            if (needs_unpacking(values[i]))
                Py_RETURN_NONE;
        if (mode.watched)
            Py_RETURN_NONE;
    }
    uint32_t tensors = 0, count = 0;
    for (size_t i = 0; i < size; i++)
        tensors += as_tensor(values[i]) != NULL;
    input_edge *inputs = pobj_alloc(tensors * (sizeof *inputs + sizeof(pobj_storage *)) + 1);
    if (!inputs)
        return PyErr_NoMemory();
    pobj_storage **storages = input_storages(inputs, tensors);
    bool tracked = false, ok = true;
    for (size_t i = 0; i < size && ok; i++) {
        snapshot shot;
        if (!as_tensor(values[i]) ||
            !(ok = take_snapshot(values[i], mode.grad ? WITH_ORIGIN : 0, &shot) == 0))
            continue;
        pobj_weak_retain((pobj_object *)(storages[count] = mode.grad ? shot.storage : NULL));
        inputs[count++] =
            (input_edge){pobj_edge_of(shot.from.target), shot.from.index, shot.version};
        tracked |= shot.from.target != NULL;
        pobj_release((pobj_object *)shot.storage);
    }
    pobj_object_lock(&node->head);
    bool linked = ok && !node->inputs && !node->outputs;
    if (linked) {
        if (args[1] !=
            Py_True) /* Python may have recorded nodes for the inputs; see first_wanted */
            node->serial = pobj_unstable->next_serial();
        node->inputs = inputs;
        POBJ_FORK_ORDER();
        node->input_count = count;
    }
    pobj_object_unlock(&node->head);
    if (linked)
        return PyBool_FromLong(tracked);
    while (count--) {
        pobj_edge_drop(inputs[count].target);
        pobj_weak_release((pobj_object *)storages[count]);
    }
    free(inputs);
    return ok ? used_twice() : NULL;
}

static bool is_fresh(graph_node *node, pobj_tensor *tensor)
{
    if (!tensor || !atomic_load(&tensor->geometry) ||
        !pobj_serial_follows(tensor->serial, node->serial))
        return false;
    pobj_object_lock(&tensor->head);
    bool untracked = !tensor->requires_grad && !pobj_target(tensor->grad_fn);
    pobj_object_unlock(&tensor->head);
    return untracked;
}

static PyObject *node_made(PyObject *self, PyObject *value)
{
    graph_node *node = node_of(self);
    return node ? PyBool_FromLong(is_fresh(node, as_tensor(value))) : NULL;
}

static pobj_storage *storage_of_input(graph_node *node, uint32_t i)
{
    return input_storages(node->inputs, node->input_count)[i];
}

/* The same with the version that it had, or NULL unless position is that of a layer's input. */
static pobj_storage *storage_at(graph_node *node, PyObject *position, uint32_t *version)
{
    int overflow;
    long i = PyLong_CheckExact(position) ? PyLong_AsLongAndOverflow(position, &overflow) : -1;
    pobj_object_lock(&node->head);
    bool exists = !node->op && i >= 0 && i < (long)node->input_count;
    pobj_object_unlock(&node->head);
    *version = exists ? node->inputs[i].position : 0;
    return exists ? storage_of_input(node, (uint32_t)i) : NULL;
}

/* A write in forward to an input that has a history leaves that history behind. */
static void notice_writes(graph_node *node, PyObject *arguments)
{
    uint32_t next = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments) && next < node->input_count; i++) {
        pobj_tensor *tensor = as_tensor(PyTuple_GET_ITEM(arguments, i));
        const input_edge *edge = tensor ? &node->inputs[next++] : NULL;
        if (!edge || pobj_type_of(pobj_target(edge->target)) != node_type)
            continue;
        pobj_object_lock(&tensor->head);
        pobj_storage *storage = storage_of_input(node, next - 1);
        if (!storage) /* it may have been refilled */
            storage = (pobj_storage *)pobj_target(tensor->storage);
        if (storage && atomic_load(&storage->version) != edge->position)
            atomic_fetch_add(&storage->rewrites, 1);
        pobj_object_unlock(&tensor->head);
    }
}

static PyObject *node_attach(PyObject *self, PyObject *const *args, Py_ssize_t given)
{
    graph_node *node = check_count("_attach", given, 4) ? layer_of(self, args[0]) : NULL;
    if (!node || !layer_of(self, args[1]) || !layer_of(self, args[2]) || !layer_of(self, args[3]))
        return NULL;
    notice_writes(node, args[3]);
    PyObject *const *values = &PyTuple_GET_ITEM(args[0], 0), *stopped = args[1], *sources = args[2];
    uint32_t count = (uint32_t)PyTuple_GET_SIZE(args[0]);
    uint8_t room = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!checked_tensor(values[i]))
            return NULL;
        const pobj_geometry *geometry = atomic_load(&as_tensor(values[i])->geometry);
        room = pobj_geometry_room(geometry) > room ? pobj_geometry_room(geometry) : room;
        if (pobj_layout(geometry))
            pobj_unstable->mark_hosted(&node->head);
    }
    char *outputs = pobj_alloc(count * pobj_geometry_size(room) + 1);
    if (!outputs)
        return PyErr_NoMemory();
    pobj_object_lock(&node->head);
    bool first = !node->outputs;
    if (first) {
        node->outputs = outputs;
        node->output_room = room;
        for (uint32_t i = 0; i < count; i++)
            copy_geometry(output_geometry(node, i), atomic_load(&as_tensor(values[i])->geometry));
        POBJ_FORK_ORDER();
        node->output_count = count;
    }
    pobj_object_unlock(&node->head);
    if (!first) {
        free(outputs);
        return used_twice();
    }
    for (uint32_t i = 0; i < count; i++) {
        if (i < PyTuple_GET_SIZE(stopped) && PyTuple_GET_ITEM(stopped, i) == Py_True)
            continue;
        pobj_tensor *tensor = as_tensor(values[i]);
        uint32_t version;
        pobj_storage *source = i < PyTuple_GET_SIZE(sources)
                                   ? storage_at(node, PyTuple_GET_ITEM(sources, i), &version)
                                   : NULL;
        pobj_retain(&node->head);
        pobj_object_lock(&tensor->head);
        pobj_field old = put_origin(tensor, (origin){&node->head, i});
        if (source &&
            !pobj_target(tensor->storage)) /* its history is current, should it be refilled */
            tensor->rewrites = atomic_load(&source->rewrites);
        pobj_object_unlock(&tensor->head);
        pobj_edge_drop(old);
    }
    weaken_saved_outputs(node);
    Py_RETURN_NONE;
}

static PyObject *node_count_write(PyObject *self, PyObject *position)
{
    uint32_t before;
    graph_node *node = node_of(self);
    pobj_storage *storage = node ? storage_at(node, position, &before) : NULL;
    if (storage) /* fails if the layer did write, which is then counted already */
        atomic_compare_exchange_strong(&storage->version, &before, before + 1);
    return node ? Py_None : NULL;
}

static bool same_plain_shape(const pobj_geometry *a, const pobj_geometry *b)
{
    return a && !pobj_layout(a) && !pobj_layout(b) && a->ndim == b->ndim &&
           memcmp(a->dims, b->dims, a->ndim * sizeof *a->dims) == 0;
}

/* What backward returned, as a list, if it is None or a tensor of the right shape for each input.
 * Otherwise None: Python knows the other forms, and the errors. */
static PyObject *node_accept(PyObject *self, PyObject *returned)
{
    graph_node *node = node_of(self);
    if (!node)
        return NULL;
    bool several = PyTuple_CheckExact(returned);
    PyObject *const *values = several ? &PyTuple_GET_ITEM(returned, 0) : &returned;
    Py_ssize_t count = several ? PyTuple_GET_SIZE(returned) : 1;
    pobj_object_lock(&node->head);
    bool fits = count == node->input_count;
    pobj_object_unlock(&node->head);
    for (Py_ssize_t i = 0; fits && i < count; i++) {
        origin from = origin_of_input(&node->inputs[i]);
        pobj_tensor *grad = as_tensor(values[i]);
        fits = values[i] == Py_None ||
               (grad && from.target &&
                same_plain_shape(atomic_load(&grad->geometry), geometry_at(from)));
    }
    PyObject *list = fits ? PyList_New(count) : Py_None;
    for (Py_ssize_t i = 0; fits && list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(values[i]));
    return list;
}

enum { INPUT_ORIGINS, INPUT_SHAPES, INPUT_WRITES, OUTPUT_FORMS };

static PyObject *describe_one(graph_node *node, intptr_t what, uint32_t i)
{
    if (what == OUTPUT_FORMS) {
        const pobj_geometry *geometry = output_geometry(node, i);
        return Py_BuildValue("NOO", shape_of(geometry), descr_of(geometry->dtype & ~POBJ_SWAPPED),
                             layout_or_none(geometry));
    }
    origin from = origin_of_input(&node->inputs[i]);
    if (what == INPUT_WRITES) {
        pobj_storage *storage = node->op ? NULL : storage_of_input(node, i);
        return storage ? PyBool_FromLong(atomic_load(&storage->version) != node->inputs[i].position)
                       : Py_None;
    }
    if (what == INPUT_ORIGINS)
        return origin_to_python(from);
    return from.target ? shape_of(geometry_at(from)) : Py_None;
}

static PyObject *node_describe(PyObject *self, void *closure)
{
    graph_node *node = node_of(self);
    if (!node)
        return NULL;
    pobj_object_lock(&node->head);
    uint32_t count = (intptr_t)closure == OUTPUT_FORMS ? node->output_count : node->input_count;
    pobj_object_unlock(&node->head);
    PyObject *result = PyTuple_New(count);
    for (uint32_t i = 0; result && i < count; i++) {
        PyObject *item = describe_one(node, (intptr_t)closure, i);
        if (item)
            PyTuple_SET_ITEM(result, i, item);
        else
            Py_CLEAR(result);
    }
    return result;
}

static PyObject *node_op(PyObject *self, void *Py_UNUSED(closure))
{
    graph_node *node = node_of(self);
    return node ? Py_NewRef(node->op ? (PyObject *)node->op : Py_None) : NULL;
}

static PyObject *node_serial(PyObject *self, void *Py_UNUSED(closure))
{
    graph_node *node = node_of(self);
    return node ? PyLong_FromUnsignedLongLong(node->serial) : NULL;
}

static PyObject *get_option(PyObject *self, void *bit)
{
    graph_node *node = node_of(self);
    return node ? PyBool_FromLong(atomic_load(&node->options) & (uintptr_t)bit) : NULL;
}

static int set_option(PyObject *self, PyObject *value, void *bit)
{
    graph_node *node = node_of(self);
    if (node && value == Py_True)
        atomic_fetch_or(&node->options, (uint8_t)(uintptr_t)bit);
    else if (node)
        atomic_fetch_and(&node->options, (uint8_t)~(uintptr_t)bit);
    return node ? 0 : -1;
}

static PyMethodDef node_methods[] = {
    {"_link_inputs", AS_METHOD(node_link), METH_FASTCALL, NULL},
    {"_save_flat", node_save, METH_O, NULL},
    {"_made_here", node_made, METH_O, NULL},
    {"_attach_outputs", AS_METHOD(node_attach), METH_FASTCALL, NULL},
    {"_count_write", node_count_write, METH_O, NULL},
    {"_restore_saved", node_restore, METH_O, NULL},
    {"_accept_plain", node_accept, METH_O, NULL},
    {"_replace_saved", node_replace, METH_O, NULL},
    {"_renew_saved", node_renew, METH_O, NULL},
    {"_unsave", node_unsave, METH_O, NULL},
    {0},
};

static PyGetSetDef node_getset[] = {
    {"_node_op", node_op, NULL, NULL, NULL},
    {"_node_serial", node_serial, NULL, NULL, NULL},
    {"_edge_origins", node_describe, NULL, NULL, (void *)INPUT_ORIGINS},
    {"_edge_shapes", node_describe, NULL, NULL, (void *)INPUT_SHAPES},
    {"_edge_writes", node_describe, NULL, NULL, (void *)INPUT_WRITES},
    {"_output_forms", node_describe, NULL, NULL, (void *)OUTPUT_FORMS},
    {"_keeps_grad_dtype", get_option, set_option, NULL, (void *)NODE_KEEPS_DTYPE},
    {"_never_spent", get_option, set_option, NULL, (void *)NODE_REUSABLE},
    {0},
};

PyTypeObject NodeBase_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pyobjpreserve.tensor._native.NodeBase",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = node_methods,
    .tp_getset = node_getset,
};
