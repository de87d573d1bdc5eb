/* NodeBase, the part of Node that reads the native struct.
 *
 * A layer's inputs and outputs are each set once, perhaps on another thread. So their count is read
 * under the lock, and the entries below it then need none. */
#include "classes.h"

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
