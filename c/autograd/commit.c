/* The end of a layer's call: its outputs get the context as their history, in one step.
 *
 * _outputs.py classifies each output, and this file carries that out. A single fresh tensor, with
 * no input written, needs no more decisions, and is committed without Python.
 *
 * Only the first of two racing commits stores the outputs' geometries, and it does so before any
 * tensor refers to the node. */
#include "calls.h"

/* The fields of _outputs.Output. */
typedef struct {
    graph_tensor *tensor;   /* what the caller gets */
    graph_tensor *replaces; /* what forward returned, if its saved records now stand for `tensor` */
    int input;              /* the input whose storage it shares, or -1 */
    int stopped, in_place, strands_input;
} output;

static int parse_output(PyObject *value, const graph_node *node, output *parsed)
{
    PyObject *tensor, *replaces;
    if (!PyTuple_Check(value))
        return PyErr_SetString(PyExc_TypeError, "an output is described by a tuple"), -1;
    if (!PyArg_ParseTuple(value, "OOippp", &tensor, &replaces, &parsed->input, &parsed->stopped,
                          &parsed->in_place, &parsed->strands_input) ||
        !(parsed->tensor = checked_tensor(tensor)))
        return -1;
    parsed->replaces = as_tensor(replaces);
    if (parsed->input >= 0 && (uint32_t)parsed->input >= node->input_count)
        parsed->input = -1;
    return 0;
}

/* Records the outputs' shapes, which can happen only once. */
static int set_outputs(graph_node *node, const output *outputs, uint32_t count)
{
    uint8_t room = 0;
    for (uint32_t i = 0; i < count; i++) {
        const pobj_geometry *geometry = geometry_of(outputs[i].tensor);
        room = geometry_room(geometry) > room ? geometry_room(geometry) : room;
        if (layout_of(geometry))
            pobj_mark_hosted(&node->head);
    }
    char *geometries = pobj_alloc(count * pobj_geometry_size(room) + 1);
    if (!geometries)
        return PyErr_NoMemory(), -1;
    pobj_object_lock(&node->head);
    bool first = !node->outputs;
    if (first) {
        node->outputs = geometries;
        node->output_room = room;
        for (uint32_t i = 0; i < count; i++)
            copy_geometry(output_geometry(node, i), geometry_of(outputs[i].tensor));
        POBJ_FORK_ORDER();
        node->output_count = count;
    }
    pobj_object_unlock(&node->head);
    if (first)
        return 0;
    free(geometries);
    return fail_as_used_twice(), -1;
}

static bool has_history(const layer_node *layer, uint32_t input)
{
    return pobj_type_of(target_of_input(&layer->node.inputs[input])) == node_type;
}

/* A write in forward to an input that has a history leaves that history behind. */
static void notice_writes(layer_node *layer, PyObject *inputs)
{
    for (uint32_t i = 0; i < layer->node.input_count && i < PyTuple_GET_SIZE(inputs); i++) {
        graph_tensor *tensor = as_tensor(PyTuple_GET_ITEM(inputs, i));
        if (!tensor || !has_history(layer, i))
            continue;
        pobj_object_lock(&tensor->head);
        layer_input input = layer->given[i];
        if (!input.storage) /* it may have been refilled */
            input.storage = (graph_storage *)pobj_edge_target(tensor->base.storage);
        if (was_written(&input))
            atomic_fetch_add(&input.storage->rewrites, 1);
        pobj_object_unlock(&tensor->head);
    }
}

static void give_history(graph_node *node, graph_tensor *tensor, uint32_t index,
                         graph_storage *source)
{
    pobj_retain(&node->head);
    pobj_object_lock(&tensor->head);
    pobj_field old = put_origin(tensor, (origin){&node->head, index});
    if (source &&
        !pobj_edge_target(tensor->base.storage)) /* its history is current, should it be refilled */
        tensor->rewrites = atomic_load(&source->rewrites);
    pobj_object_unlock(&tensor->head);
    pobj_edge_drop(old);
}

static void commit(layer_node *layer, const output *outputs, uint32_t count)
{
    graph_node *node = &layer->node;
    static const layer_input none;
    for (const output *each = outputs; each < outputs + count; each++) {
        const layer_input *input = each->input < 0 ? &none : &layer->given[each->input];
        if (each->replaces)
            replace_saved(node, each->replaces, each->tensor);
        if (each->strands_input && input->storage)
            atomic_fetch_add(&input->storage->rewrites, 1);
        if (each->strands_input && each->replaces) {
            pobj_object_lock(&each->replaces->head);
            each->replaces->stranded = true;
            pobj_object_unlock(&each->replaces->head);
        }
        uint32_t before = input->version; /* a write that the layer did make is counted already */
        if (each->in_place && input->storage)
            atomic_compare_exchange_strong(&input->storage->base.version, &before, before + 1);
    }
    for (uint32_t i = 0; i < count; i++)
        if (!outputs[i].stopped)
            give_history(node, outputs[i].tensor, i,
                         outputs[i].input < 0 ? NULL : layer->given[outputs[i].input].storage);
    weaken_saved_outputs(node);
    for (uint32_t i = 0; i < count; i++)
        if (outputs[i].in_place && outputs[i].input >= 0 && layer->given[outputs[i].input].storage)
            renew_saved(node, i, layer->given[outputs[i].input].storage);
}

PyObject *node_commit(PyObject *self, PyObject *const *args, Py_ssize_t given)
{
    layer_node *layer = check_count("_commit_outputs", given, 2) ? layer_of(self, args[0]) : NULL;
    if (!layer || !layer_of(self, args[1]))
        return NULL;
    uint32_t count = (uint32_t)PyTuple_GET_SIZE(args[0]);
    output *outputs = pobj_alloc((count + 1) * sizeof *outputs);
    int status = outputs ? 0 : (PyErr_NoMemory(), -1);
    for (uint32_t i = 0; status == 0 && i < count; i++)
        status = parse_output(PyTuple_GET_ITEM(args[0], i), &layer->node, &outputs[i]);
    if (status == 0 && (status = set_outputs(&layer->node, outputs, count)) == 0) {
        notice_writes(layer, args[1]);
        commit(layer, outputs, count);
    }
    free(outputs);
    return status < 0 ? NULL : Py_None;
}

/* The rule for a returned tensor that is an output as it stands: the call made it, with no history.
 */
static bool is_fresh(const graph_node *node, graph_tensor *tensor)
{
    if (!tensor || !geometry_of(tensor) || !moment_follows(tensor->made, node->made))
        return false;
    pobj_object_lock(&tensor->head);
    bool untracked = !tensor->requires_grad && !pobj_edge_target(tensor->grad_fn);
    pobj_object_unlock(&tensor->head);
    return untracked;
}

PyObject *node_is_fresh(PyObject *self, PyObject *value)
{
    graph_node *node = node_of(self);
    return node ? PyBool_FromLong(is_fresh(node, as_tensor(value))) : NULL;
}

PyObject *node_commit_plain(PyObject *self, PyObject *result)
{
    layer_node *layer = layer_of(self, NULL);
    if (!layer)
        return NULL;
    graph_node *node = &layer->node;
    output only = {.tensor = as_tensor(result), .input = -1};
    bool plain = is_fresh(node, only.tensor), recording = false;
    for (uint32_t i = 0; plain && i < node->input_count; i++) {
        recording |= target_of_input(&node->inputs[i]) != NULL;
        plain = layer->given[i].storage ? !was_written(&layer->given[i]) : !has_history(layer, i);
    }
    if (plain && recording) {
        if (set_outputs(node, &only, 1) < 0)
            return NULL;
        commit(layer, &only, 1);
    }
    return PyBool_FromLong(plain);
}
