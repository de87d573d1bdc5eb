/* A node of the graph: its edges, its saved tensors, and running an op's rules on them.
 *
 * A saved record keeps the tensor, its storage and its version together, so the data outlives
 * release_data() and a later write is noticed. Readers copy the records under the lock, because a
 * backward pass on another thread may free them. */
#include "autograd.h"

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
        Py_XDECREF(pobj_layout(output_geometry(node, i)));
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
    ((graph_node *)object)->made = pobj_unstable->now();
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

int check_version(graph_node *node, pobj_storage *storage, uint32_t saved_version)
{
    if (atomic_load(&storage->version) == saved_version)
        return 0;
    PyObject *args =
        Py_BuildValue("NNI", pobj_wrap(&node->head), pobj_wrap(&storage->head), saved_version);
    if (args)
        raise_policy(POLICY_CHANGED, &PyTuple_GET_ITEM(args, 0), 3);
    Py_XDECREF(args);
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

static PyObject *tensor_with_origin(pobj_storage *storage, const pobj_geometry *geometry,
                                    origin from)
{
    pobj_retain((pobj_object *)storage);
    pobj_tensor *tensor = new_tensor(storage, geometry);
    if (tensor) {
        pobj_retain(from.target);
        put_origin(tensor, from);
    }
    return finish_tensor(tensor);
}

PyObject *restore_saved(graph_node *node, const saved_tensor *record, bool refilling)
{
    pobj_storage *storage = (pobj_storage *)pobj_target(record->storage);
    if (storage && check_version(node, storage, record->version) < 0)
        return NULL;
    pobj_object *object = pobj_edge_open(pobj_edge_copy(record->tensor));
    if (!object) { /* an output that nobody holds */
        origin from = {&node->head, (uint32_t)record->output};
        if (from.index >= node->output_count)
            return PyErr_Format(PyExc_ReferenceError, "the saved tensor has been collected");
        return tensor_with_origin(storage, geometry_at(from), from);
    }
    if (storage && refilling)
        refill((pobj_tensor *)object, storage);
    PyObject *tensor = pobj_unstable->wrap_owned(object);
    if (!tensor || (storage && refilling))
        return tensor;

    snapshot shot;
    if (take_snapshot(tensor, WITH_ORIGIN | EVEN_IF_STALE, &shot) < 0 ||
        (!storage && shot.storage && check_version(node, shot.storage, record->version) < 0))
        Py_CLEAR(tensor);
    else if (storage && shot.storage != storage)
        Py_SETREF(tensor, tensor_with_origin(storage, shot.geometry, shot.from));
    drop_snapshot(&shot);
    return tensor;
}

/* ---- An op's rules ---- */

enum { MAX_SAVED = 65 }; /* an op's sources, and its result */

typedef struct {
    graph_node *node;
    saved_tensor *records;
    uint32_t count;
    PyObject *constants, *replacements;
    bool on_arrays;
} sources;

static PyObject *saved_value(const sources *from, uint32_t index)
{
    const saved_tensor *record = &from->records[index];
    if (from->replacements) {
        PyObject *tensor = PyTuple_GetItem(from->replacements, index);
        return tensor && from->on_arrays ? array_of_tensor(tensor) : Py_XNewRef(tensor);
    }
    pobj_storage *storage = (pobj_storage *)pobj_target(record->storage);
    if (!storage)
        return PyErr_Format(PyExc_RuntimeError, "the saved tensor is packed");
    if (check_version(from->node, storage, record->version) < 0)
        return NULL;
    pobj_tensor *tensor = (pobj_tensor *)pobj_target(record->tensor);
    const pobj_geometry *geometry =
        tensor ? atomic_load(&tensor->geometry) : output_geometry(from->node, 0);
    if (from->on_arrays)
        return array_of(storage, geometry);
    /* An alias, so that a release_data() on another thread cannot take it from the rule. */
    origin history = {tensor ? NULL : &from->node->head, 0};
    for (uint32_t i = 0; tensor && i < from->node->input_count; i++)
        if (from->node->inputs[i].position == (uint32_t)record->source)
            history = origin_of_input(&from->node->inputs[i]);
    return tensor_with_origin(storage, geometry, history);
}

static PyObject *source_value(const sources *from, int source, uint32_t position)
{
    if (source == SOURCE_POSITION)
        return PyLong_FromUnsignedLong(position);
    for (uint32_t i = 0; i < from->count; i++)
        if (from->records[i].source == source)
            return saved_value(from, i);
    return Py_NewRef(PyTuple_GET_ITEM(from->constants, source));
}

static PyObject *run_rule(const sources *from, uint32_t position, PyObject *gradient, bool is_last)
{
    const rule *derivative = rule_at(as_op(from->node)->op, position);
    PyObject *args[1 + MAX_SOURCES] = {gradient};
    int made = 0;
    for (; made < derivative->count; made++) {
        int source = derivative->sources[made];
        args[1 + made] = source == SOURCE_SPARE
                             ? Py_NewRef(is_last && is_exclusive(gradient) ? gradient : Py_None)
                             : source_value(from, source, position);
        if (!args[1 + made])
            break;
    }
    PyObject *result = made == derivative->count
                           ? PyObject_Vectorcall(derivative->function, args, 1 + (size_t)made, NULL)
                           : NULL;
    while (made)
        Py_DECREF(args[made--]);
    return result;
}

int run_rules(graph_node *node, PyObject *gradient, PyObject *saved, const uint32_t *edges,
              PyObject **grads)
{
    saved_tensor local[MAX_SAVED];
    sources from = {node, .replacements = saved, .on_arrays = PyArray_CheckExact(gradient)};
    if (!(from.records = copy_saved(node, local, MAX_SAVED, &from.count, &from.constants)))
        return -1;
    int status = 0;
    uint32_t end = node->input_count;
    while (end && edges[end - 1] == NO_VERTEX)
        end--;
    for (uint32_t i = 0; i < end && status == 0; i++)
        if (edges[i] != NO_VERTEX &&
            !(grads[i] = run_rule(&from, node->inputs[i].position, gradient, i + 1 == end)))
            status = -1;
    /* Again, for a write that began on another thread while the rules were reading. */
    for (uint32_t i = 0; i < from.count && status == 0; i++) {
        pobj_storage *storage = (pobj_storage *)pobj_target(local[i].storage);
        if (storage)
            status = check_version(node, storage, local[i].version);
    }
    drop_saved(local, from.count);
    Py_XDECREF(from.constants);
    return status;
}
