/* A node of the graph: its edges, its saved records, and the claim by which one pass spends it.
 *
 * A saved record keeps the tensor, its storage and its version together, so the data outlives
 * release_data() and a later write is noticed. Readers copy the records under the lock, because a
 * backward pass on another thread may free them. Of the passes that race to spend a node, the one
 * that claims it runs it, and the others get an error. */
#include "graph.h"

static void visit_node(pobj_object *object, pobj_visitor visitor, void *arg)
{
    graph_node *node = (graph_node *)object;
    for (uint32_t i = 0; i < node->input_count; i++)
        visitor(&node->inputs[i].target, "inputs", i, arg);
    for (uint32_t i = 0; i < node->saved_count; i++) {
        visitor(&node->saved[i].tensor, "saved", i, arg);
        visitor(&node->saved[i].storage, "saved_storage", i, arg);
    }
}

static void dispose_node(pobj_object *object)
{
    graph_node *node = (graph_node *)object;
    for (uint32_t i = 0; i < node->output_count; i++)
        Py_XDECREF(layout_of(output_geometry(node, i)));
    if (node->is_op) {
        Py_XDECREF(as_op(node)->constants);
        return;
    }
    for (uint32_t i = 0; i < node->input_count; i++)
        pobj_weak_release((pobj_object *)((layer_node *)node)->given[i].storage);
    free(node->inputs);
    free(node->saved);
    free(node->outputs);
}

static int number_node(pobj_object *object)
{
    ((graph_node *)object)->made = moment_now();
    return 0;
}

const pobj_type *node_type;

int node_setup(void)
{
    const pobj_slot slots[] = {POBJ_MODULE("pyobjpreserve.tensor"), POBJ_INIT(number_node),
                               POBJ_VISIT(visit_node), POBJ_DISPOSE(dispose_node), POBJ_SLOTS_END};
    const char *why;
    if (!(node_type = pobj_type_define("pyobjpreserve.Node", sizeof(layer_node), slots, &why)))
        PyErr_Format(PyExc_ImportError, "cannot define the type of graph nodes: %s", why);
    return node_type ? 0 : -1;
}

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

static POBJ_COLD int fail_as_spent(graph_node *node)
{
    PyObject *wrapper = pobj_wrap(&node->head);
    PyObject *name = wrapper ? PyObject_CallMethod(wrapper, "_node_name", NULL) : NULL;
    if (name)
        PyErr_Format(PyExc_RuntimeError,
                     "backward has already run through %S and freed what it saved: pass "
                     "retain_graph=True to the earlier call to run it again",
                     name);
    Py_XDECREF(name);
    Py_XDECREF(wrapper);
    return -1;
}

static bool is_spent_by_running(graph_node *node, bool retain)
{
    return !retain && !(atomic_load(&node->options) & NODE_REUSABLE);
}

int claim_node(graph_node *node, bool retain)
{
    pobj_object_lock(&node->head);
    bool available = node->state == NODE_READY;
    if (available && is_spent_by_running(node, retain))
        node->state = NODE_RUNNING;
    pobj_object_unlock(&node->head);
    return available ? 0 : fail_as_spent(node);
}

void settle_node(graph_node *node, bool retain, bool succeeded)
{
    if (!is_spent_by_running(node, retain))
        return;
    pobj_object_lock(&node->head);
    POBJ_ASSERT(node->state != NODE_SPENT);
    node->state = succeeded ? NODE_SPENT : NODE_READY;
    uint32_t count = succeeded ? node->saved_count : 0;
    PyObject *constants = succeeded && node->is_op ? as_op(node)->constants : NULL;
    saved_tensor *records = node->saved; /* ours now: nothing saves to a spent node */
    if (succeeded)
        node->saved_count = 0;
    if (constants)
        as_op(node)->constants = NULL;
    touch_saved(records, count);
    pobj_object_unlock(&node->head);
    drop_saved(records, count);
    Py_XDECREF(constants);
}

void touch_saved(saved_tensor *records, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        pobj_edge_swap(&records[i].tensor, records[i].tensor);
        pobj_edge_swap(&records[i].storage, records[i].storage);
    }
}

saved_tensor *copy_saved(graph_node *node, saved_tensor *local, size_t room, uint32_t *count,
                         PyObject **constants)
{
    pobj_object_lock(&node->head);
    bool spent = node->state == NODE_SPENT;
    *count = node->saved_count;
    saved_tensor *copy = spent ? NULL : *count <= room ? local : pobj_alloc(*count * sizeof *copy);
    for (uint32_t i = 0; copy && i < *count; i++) {
        copy[i] = node->saved[i];
        pobj_edge_copy(copy[i].tensor);
        pobj_edge_copy(copy[i].storage);
    }
    if (constants)
        *constants = copy ? Py_XNewRef(as_op(node)->constants) : NULL;
    pobj_object_unlock(&node->head);
    if (spent)
        fail_as_spent(node);
    else if (!copy)
        PyErr_NoMemory();
    return copy;
}

void drop_saved(saved_tensor *records, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        pobj_edge_drop(records[i].tensor);
        pobj_edge_drop(records[i].storage);
    }
}
