/* Running an op's derivative rules on what its node saved.
 *
 * The rules get arrays, or tensors if the pass is itself recorded or distributed. They work on a
 * copy of the saved records, which another pass may free. A write that races with them is noticed,
 * because the versions are checked both before and after. */
#include "calls.h"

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
    graph_storage *storage = (graph_storage *)pobj_edge_target(record->storage);
    if (!storage)
        return PyErr_Format(PyExc_RuntimeError, "the saved tensor is packed");
    if (check_version(from->node, storage, record->version) < 0)
        return NULL;
    graph_tensor *tensor = (graph_tensor *)pobj_edge_target(record->tensor);
    const pobj_geometry *geometry = tensor ? geometry_of(tensor) : output_geometry(from->node, 0);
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
        graph_storage *storage = (graph_storage *)pobj_edge_target(local[i].storage);
        if (storage)
            status = check_version(node, storage, local[i].version);
    }
    drop_saved(local, from.count);
    Py_XDECREF(from.constants);
    return status;
}
