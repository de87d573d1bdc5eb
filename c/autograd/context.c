/* The part of Node that reads the native struct, and the first step by which a layer's context
 * becomes a node: linking its inputs. The second is in commit.c. */
#include "autograd.h"

graph_node *node_of(PyObject *self) { return (graph_node *)pobj_borrow_as(self, node_type); }

layer_node *layer_of(PyObject *self, PyObject *values)
{
    graph_node *node = node_of(self);
    if (node && (node->is_op ||
                 (values && (!PyTuple_Check(values) || PyTuple_GET_SIZE(values) >= MAX_OUTPUTS))))
        return (layer_node *)PyErr_Format(
            PyExc_ValueError, "a layer takes a tuple of fewer than %d tensors", MAX_OUTPUTS);
    return (layer_node *)node;
}

PyObject *fail_as_used_twice(void)
{
    return PyErr_Format(PyExc_RuntimeError, "a layer's context serves one call of apply()");
}

/* Whether Python must prepare this argument: a distributed tensor, or one of the containers. */
static bool needs_unpacking(PyObject *value, PyObject *containers)
{
    pobj_tensor *tensor = as_tensor(value);
    if (tensor)
        return atomic_load(&tensor->geometry) && pobj_layout(atomic_load(&tensor->geometry));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(containers); i++) {
        PyObject *kind = PyTuple_GET_ITEM(containers, i);
        if (PyType_Check(kind) && PyObject_TypeCheck(value, (PyTypeObject *)kind))
            return true;
    }
    return false;
}

static PyObject *node_link(PyObject *self, PyObject *const *args, Py_ssize_t arguments)
{
    mode_flags mode;
    layer_node *layer = check_count("_link", arguments, 2) ? layer_of(self, args[0]) : NULL;
    if (!layer || read_mode(&mode) < 0)
        return NULL;
    graph_node *node = &layer->node;
    PyObject *const *values = &PyTuple_GET_ITEM(args[0], 0);
    size_t size = (size_t)PyTuple_GET_SIZE(args[0]);
    bool only_if_plain = PyTuple_Check(args[1]);
    if (only_if_plain) {
        for (size_t i = 0; i < size; i++)
            if (needs_unpacking(values[i], args[1]))
                Py_RETURN_NONE;
        if (mode.watched)
            Py_RETURN_NONE;
    }
    uint32_t tensors = 0, count = 0;
    for (size_t i = 0; i < size; i++)
        tensors += as_tensor(values[i]) != NULL;
    input_edge *inputs = pobj_alloc(tensors * (sizeof *inputs + sizeof(layer_input)) + 1);
    if (!inputs)
        return PyErr_NoMemory();
    layer_input *given = (layer_input *)(inputs + tensors);
    bool tracked = false, ok = true;
    for (size_t i = 0; i < size && ok; i++) {
        snapshot shot;
        if (!as_tensor(values[i]) ||
            !(ok = take_snapshot(values[i], mode.grad ? WITH_ORIGIN | EVEN_IF_STRANDED : 0,
                                 &shot) == 0))
            continue;
        given[count] = (layer_input){mode.grad ? shot.storage : NULL, shot.version, shot.stale};
        pobj_weak_retain((pobj_object *)given[count].storage);
        inputs[count] = (input_edge){pobj_edge_of(shot.from.target), shot.from.index, count};
        count++;
        tracked |= shot.from.target != NULL;
        pobj_release((pobj_object *)shot.storage);
    }
    pobj_object_lock(&node->head);
    bool linked = ok && !node->inputs && !node->outputs;
    if (linked) {
        /* Python may have recorded nodes for the inputs; see first_wanted. */
        if (!only_if_plain)
            node->made = pobj_unstable->now();
        layer->given = given;
        node->inputs = inputs;
        POBJ_FORK_ORDER();
        node->input_count = count;
    }
    pobj_object_unlock(&node->head);
    if (linked)
        return PyBool_FromLong(tracked);
    while (count--) {
        pobj_edge_drop(inputs[count].target);
        pobj_weak_release((pobj_object *)given[count].storage);
    }
    free(inputs);
    return ok ? fail_as_used_twice() : NULL;
}

/* The rule for what a layer's backward may give an input that needs a gradient: None, or a tensor
 * of its shape; or one with no axes, for an input of shape (1,). -1 with an exception. */
static int gradient_fits(PyObject *value, origin to)
{
    pobj_tensor *tensor = as_tensor(value);
    const pobj_geometry *given = tensor ? atomic_load(&tensor->geometry) : NULL;
    const pobj_geometry *wanted = geometry_at(to);
    if (!given)
        return value == Py_None;
    if (!given->ndim && !pobj_layout(wanted) && wanted->ndim == 1 && wanted->dims[0] == 1)
        return true;
    return same_shape(given, wanted);
}

static uint32_t input_count_of(graph_node *node)
{
    pobj_object_lock(&node->head);
    uint32_t count = node->input_count;
    pobj_object_unlock(&node->head);
    return count;
}

static PyObject *node_fits(PyObject *self, PyObject *args)
{
    unsigned input;
    PyObject *value;
    graph_node *node = PyArg_ParseTuple(args, "IO", &input, &value) ? node_of(self) : NULL;
    if (!node)
        return NULL;
    if (input >= input_count_of(node) || !pobj_target(node->inputs[input].target))
        return PyErr_Format(PyExc_IndexError, "input %u needs no gradient", input);
    int fits = gradient_fits(value, origin_of_input(&node->inputs[input]));
    return fits < 0 ? NULL : PyBool_FromLong(fits);
}

/* What backward returned, as a list, if there is a gradient that fits for each input. Otherwise
 * None: Python knows the other forms, and words the errors. */
static PyObject *node_accept(PyObject *self, PyObject *returned)
{
    graph_node *node = node_of(self);
    if (!node)
        return NULL;
    bool several = PyTuple_CheckExact(returned);
    PyObject *const *values = several ? &PyTuple_GET_ITEM(returned, 0) : &returned;
    Py_ssize_t count = several ? PyTuple_GET_SIZE(returned) : 1;
    int fits = count == input_count_of(node);
    for (Py_ssize_t i = 0; fits > 0 && i < count; i++) {
        origin to = origin_of_input(&node->inputs[i]);
        fits = to.target ? gradient_fits(values[i], to) : values[i] == Py_None;
    }
    PyObject *list = fits < 0 ? NULL : fits ? PyList_New(count) : Py_None;
    for (Py_ssize_t i = 0; fits && list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(values[i]));
    return list;
}

enum { INPUT_ORIGINS, INPUT_SHAPES, INPUT_WRITES, INPUT_STALENESS, INPUT_POSITIONS, OUTPUT_FORMS };

static PyObject *describe_one(graph_node *node, intptr_t what, uint32_t i)
{
    if (what == OUTPUT_FORMS) {
        const pobj_geometry *geometry = output_geometry(node, i);
        return Py_BuildValue("NOO", shape_of(geometry), descr_of(geometry->dtype & ~POBJ_SWAPPED),
                             layout_or_none(geometry));
    }
    origin from = origin_of_input(&node->inputs[i]);
    const layer_input *given = node->is_op ? NULL : &((layer_node *)node)->given[i];
    if (what == INPUT_WRITES)
        return given && given->storage ? PyBool_FromLong(was_written(given)) : Py_None;
    if (what == INPUT_STALENESS)
        return PyBool_FromLong(given && given->stale);
    if (what == INPUT_POSITIONS)
        return PyLong_FromUnsignedLong(node->inputs[i].position);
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
    return node ? Py_NewRef(node->is_op ? (PyObject *)as_op(node)->op : Py_None) : NULL;
}

static PyObject *node_places(PyObject *self, void *Py_UNUSED(closure))
{
    graph_node *node = node_of(self);
    return node ? PyLong_FromUnsignedLong(node->is_op ? as_op(node)->operand_count
                                                      : node->input_count)
                : NULL;
}

static PyObject *node_made(PyObject *self, void *Py_UNUSED(closure))
{
    graph_node *node = node_of(self);
    return node ? moment_to_python(node->made) : NULL;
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
    {"_commit_outputs", AS_METHOD(node_commit), METH_FASTCALL, NULL},
    {"_commit_plain", node_commit_plain, METH_O, NULL},
    {"_restore_saved", node_restore, METH_O, NULL},
    {"_accept_plain", node_accept, METH_O, NULL},
    {"_gradient_fits", node_fits, METH_VARARGS, NULL},
    {"_is_fresh", node_is_fresh, METH_O, NULL},
    {"_unsave", node_unsave, METH_O, NULL},
    {0},
};

static PyGetSetDef node_getset[] = {
    {"_node_op", node_op, NULL, NULL, NULL},
    {"_input_places", node_places, NULL, NULL, NULL},
    {"_node_made", node_made, NULL, NULL, NULL},
    {"_edge_origins", node_describe, NULL, NULL, (void *)INPUT_ORIGINS},
    {"_edge_shapes", node_describe, NULL, NULL, (void *)INPUT_SHAPES},
    {"_edge_writes", node_describe, NULL, NULL, (void *)INPUT_WRITES},
    {"_edge_staleness", node_describe, NULL, NULL, (void *)INPUT_STALENESS},
    {"_edge_positions", node_describe, NULL, NULL, (void *)INPUT_POSITIONS},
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
